#include "formats.h"
#include "numbers.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define JSON_MAX_BYTES (256 * MEBIBYTE)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

kintsu_status json_load(const char *path, json_object **object) {
    struct stat status;
    if (stat(path, &status) != 0) return FAIL(KINTSU_ERR_FILE, "cannot open %s: %m", path);
    if (!S_ISREG(status.st_mode) || (uint64_t)status.st_size > JSON_MAX_BYTES)
        return FAIL(KINTSU_ERR_DATA, "%s is no ordinary file of up to 256 MiB", path);
    FILE *file = fopen(path, "rbe");
    if (!file) return FAIL(KINTSU_ERR_FILE, "cannot open %s: %m", path);
    char *text = calloc((size_t)status.st_size + 1, 1);
    bool read = text && fread(text, 1, (size_t)status.st_size, file) == (size_t)status.st_size;
    (void)fclose(file);
    enum json_tokener_error error = json_tokener_success;
    size_t mark = read && strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    *object = read ? json_tokener_parse_verbose(text + mark, &error) : NULL;
    free(text);
    if (json_object_is_type(*object, json_type_object)) return KINTSU_OK;
    json_object_put(*object);
    if (!read) return FAIL(KINTSU_ERR_FILE, "cannot read %s: %m", path);
    return FAIL(KINTSU_ERR_DATA, "%s is damaged: %s", path,
                error ? json_tokener_error_desc(error) : "it holds no JSON object");
}

json_object *json_member(json_object *object, const char *key, json_type type) {
    json_object *value = NULL;
    return json_object_object_get_ex(object, key, &value) && json_object_is_type(value, type)
               ? value
               : NULL;
}

const char *json_text(json_object *object, const char *key) {
    return json_object_get_string(json_member(object, key, json_type_string));
}

kintsu_status json_count(json_object *object, const char *key, const char *where, uint64_t *count) {
    json_object *value = key ? json_member(object, key, json_type_int) : object;
    *count = (uint64_t)json_object_get_int64(value);
    if (json_object_is_type(value, json_type_int) && *count <= STORE_MAX_ELEMENTS) return KINTSU_OK;
    return FAIL(KINTSU_ERR_DATA, "%s: %s is missing, or is no count", where, key ? key : "a width");
}
