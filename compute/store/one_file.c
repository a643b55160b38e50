/* The stores that are one file of rows and one of JSON: kintsu's own, and bergson's. */
#include "elements.h"
#include "formats.h"

#include <inttypes.h>
#include <string.h>

#define OWN_VERSION 1

static kintsu_status copy_text(const char *text, char **copy) {
    *copy = text ? strdup(text) : NULL;
    return !text || *copy ? KINTSU_OK : FAIL_NO_HOST_MEMORY();
}

kintsu_status own_store_open(struct store *store, json_object *about) {
    struct path where = path_in(store->name, "store.json");
    const char *format = json_text(about, "format");
    json_object *layers = json_member(about, "layers", json_type_array);
    if (!format || strcmp(format, "kintsu-gradients") != 0)
        return FAIL(KINTSU_ERR_DATA, "%s does not describe a store of kintsu's", where.text);
    uint64_t version;
    CHECK(json_count(about, "version", where.text, &version));
    if (version > OWN_VERSION)
        return FAIL(KINTSU_ERR_DATA, "%s is of version %" PRIu64 ", which takes a newer kintsu",
                    where.text, version);
    uint64_t rows;
    uint64_t width;
    kintsu_dtype dtype;
    CHECK(json_count(about, "rows", where.text, &rows));
    CHECK(dtype_parse(json_text(about, "dtype"), where.text, &dtype));
    CHECK(copy_text(json_text(about, "projector"), &store->projector));
    CHECK(store_make_layers(store, layers ? json_object_array_length(layers) : 0));
    for (size_t i = 0; i < store->layer_count; i++) {
        json_object *layer = json_object_array_get_idx(layers, i);
        CHECK(json_count(layer, "width", where.text, &store->layers[i].width));
        CHECK(copy_text(json_text(layer, "name"), &store->layers[i].name));
    }
    CHECK(store_sum_layers(store, &width));
    CHECK(npy_open(store, path_in(store->name, "gradients.npy").text, true));
    if (store->rows == rows && store->width == width && store->dtype == dtype) return KINTSU_OK;
    return FAIL(KINTSU_ERR_DATA,
                "%s describes %" PRIu64 " rows of %" PRIu64 " %s, but gradients.npy has %" PRIu64
                " rows of %" PRIu64 " %s",
                where.text, rows, width, dtype_name(dtype), store->rows, store->width,
                dtype_name(store->dtype));
}

/* Old stores give a field's format for each module, such as "(256,)<f4". */
static const char *bergson_type(json_object *about) {
    const char *type = json_text(about, "base_dtype");
    json_object *formats =
        json_member(json_member(about, "dtype", json_type_object), "formats", json_type_array);
    if (!type && formats) type = json_object_get_string(json_object_array_get_idx(formats, 0));
    return type && strchr(type, ')') ? strchr(type, ')') + 1 : type;
}

kintsu_status bergson_open(struct store *store, json_object *about) {
    struct path where = path_in(store->name, "info.json");
    json_object *sizes = json_member(about, "grad_sizes", json_type_object);
    if (!sizes) return FAIL(KINTSU_ERR_DATA, "%s has no grad_sizes, as bergson's does", where.text);
    CHECK(json_count(about, "num_grads", where.text, &store->rows));
    CHECK(dtype_parse(bergson_type(about), where.text, &store->dtype));
    CHECK(store_make_layers(store, (size_t)json_object_object_length(sizes)));
    struct layer *layer = store->layers;
    json_object_iter entry;
    json_object_object_foreachC(sizes, entry) {
        CHECK(json_count(entry.val, NULL, where.text, &layer->width));
        CHECK(copy_text(entry.key, &layer++->name));
    }
    CHECK(store_sum_layers(store, &store->width));
    return store_set_file(store, path_in(store->name, "gradients.bin").text, 0);
}
