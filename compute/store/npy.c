/* NumPy's .npy: a magic string, a version, a length, and a Python dict of that length. */
#include "npy.h"

#include "elements.h"
#include "formats.h"
#include "numbers.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_HEADER_BYTES 10000 /* As in NumPy. */
#define MAX_TRANSPOSED_BYTES (2048 * MEBIBYTE)

struct npy_header npy_header(const char *type, const uint64_t *shape, int axes) {
    struct npy_header header = {NPY_MAGIC "\1\0\366"};
    _Static_assert(NPY_HEADER_BYTES == 10 + 0366, "the length in the line above");
    char *at = header.bytes + 10;
    at += sprintf(at, "{'descr': %s, 'fortran_order': False, 'shape': (", type);
    for (int i = 0; i < axes; i++)
        at += sprintf(at, "%" PRIu64 ", ", shape[i]);
    at += sprintf(at, "), }");
    memset(at, ' ', (size_t)(header.bytes + NPY_HEADER_BYTES - at));
    header.bytes[NPY_HEADER_BYTES - 1] = '\n';
    return header;
}

/* What follows the key and its colon, or "". */
static const char *value_of(const char *dict, const char *key) {
    const char *at = strstr(dict, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " ") : "";
}

/* One axis is one row. */
static kintsu_status parse_shape(struct store *store, const char *path, const char *at) {
    uint64_t shape[2] = {1, 1};
    int axes = 0;
    if (*at == '(') at += 1 + strspn(at + 1, " ");
    for (char *end; isdigit((unsigned char)*at); axes++) {
        shape[0] = shape[1];
        shape[1] = strtoull(at, &end, 10);
        at = end + strspn(end, "L, ");
    }
    if (*at != ')') return FAIL(KINTSU_ERR_DATA, "%s has a damaged header", path);
    if (axes < 1 || axes > 2)
        return FAIL(KINTSU_ERR_DATA, "%s has %d axes, and not a row for each sample", path, axes);
    store->rows = shape[0];
    store->width = shape[1];
    return KINTSU_OK;
}

static kintsu_status parse_type(struct store *store, const char *path, const char *at,
                                bool raw_bfloat16) {
    char type[16] = "a record";
    if (*at == '\'' || *at == '"')
        (void)snprintf(type, sizeof type, "%.*s", (int)strcspn(at + 1, "'\""), at + 1);
    bool is_bfloat16 = strcmp(type, "|V2") == 0 || (raw_bfloat16 && strcmp(type, "<u2") == 0);
    return dtype_parse(is_bfloat16 ? "bfloat16" : type, path, &store->dtype);
}

/* np.save keeps the order of a transposed array. Its rows are no use on disk, so it is loaded. */
static kintsu_status transpose(struct store *store, FILE *file, const char *path) {
    size_t size = dtype_bytes(store->dtype);
    if (store->rows * store->width * size > MAX_TRANSPOSED_BYTES)
        return FAIL(KINTSU_ERR_DATA,
                    "%s is in Fortran order, and over 2 GiB: save np.ascontiguousarray of it",
                    path);
    char *data = malloc(store->rows * store->width * size);
    if (!data) return FAIL_NO_HOST_MEMORY();
    store->data = data;
    store->owns_data = true;
    for (uint64_t column = 0; column < store->width; column++)
        for (uint64_t row = 0; row < store->rows; row++)
            if (fread(data + (row * store->width + column) * size, size, 1, file) != 1)
                return FAIL(KINTSU_ERR_FILE, "cannot read %s: %m", path);
    return KINTSU_OK;
}

static kintsu_status read_header(struct store *store, FILE *file, const char *path,
                                 bool raw_bfloat16) {
    unsigned char start[12] = "";
    char dict[MAX_HEADER_BYTES + 1] = "";
    size_t got = fread(start, 1, sizeof start, file);
    if (memcmp(start, "PK\3\4", 4) == 0)
        return FAIL(KINTSU_ERR_DATA,
                    "%s is a zip archive, as torch.save and np.savez write: save it with np.save",
                    path);
    if (memcmp(start, NPY_MAGIC, 6) != 0)
        return FAIL(KINTSU_ERR_DATA, "%s is %s. For a store, give its folder", path,
                    got ? "no .npy file" : "empty");
    size_t prefix = start[6] == 1 ? 10 : 12;
    size_t length = 0;
    for (size_t i = prefix; i > 8; i--)
        length = length << 8 | start[i - 1];
    if (start[6] < 1 || start[6] > 3 || length > MAX_HEADER_BYTES ||
        fseek(file, (long)prefix, SEEK_SET) != 0 || fread(dict, 1, length, file) != length)
        return FAIL(KINTSU_ERR_DATA, "%s has a damaged header", path);
    CHECK(parse_shape(store, path, value_of(dict, "shape")));
    CHECK(parse_type(store, path, value_of(dict, "descr"), raw_bfloat16));
    const char *order = value_of(dict, "fortran_order");
    if (*order != 'T' && *order != 'F')
        return FAIL(KINTSU_ERR_DATA, "%s has a damaged header", path);
    CHECK(store_set_file(store, path, prefix + length));
    return *order == 'T' && store->rows > 1 ? transpose(store, file, path) : KINTSU_OK;
}

kintsu_status npy_open(struct store *store, const char *path, bool raw_bfloat16) {
    FILE *file = fopen(path, "rbe");
    if (!file) return FAIL(KINTSU_ERR_FILE, "cannot open %s: %m", path);
    kintsu_status status = read_header(store, file, path, raw_bfloat16);
    (void)fclose(file);
    return status;
}
