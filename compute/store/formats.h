/* The layouts on disk. Each fills a store whose name is its path. */
#ifndef KINTSU_COMPUTE_FORMATS_H
#define KINTSU_COMPUTE_FORMATS_H

#include "store.h"

#include <json-c/json.h>
#include <limits.h>

/* With `raw_bfloat16`, unsigned 16-bit integers are taken for that. */
kintsu_status npy_open(struct store *store, const char *path, bool raw_bfloat16);

/* These take what their folder's own JSON file holds. */
kintsu_status own_store_open(struct store *store, json_object *about);
kintsu_status dattri_open(struct store *store, json_object *about);
kintsu_status bergson_open(struct store *store, json_object *about);

/* ---- For those ---- */

struct path {
    char text[PATH_MAX + 256];
};

struct path path_in(const char *folder, const char *name);

/* The caller puts the object. */
kintsu_status json_load(const char *path, json_object **object);

/* NULL unless `object` has that key, with a value of that type. */
json_object *json_member(json_object *object, const char *key, json_type type);
const char *json_text(json_object *object, const char *key);

/* `where` names the file. With a NULL key, `object` is the number. */
kintsu_status json_count(json_object *object, const char *key, const char *where, uint64_t *count);

/* "float32" and the like, or NumPy's "<f4". */
kintsu_status dtype_parse(const char *text, const char *where, kintsu_dtype *dtype);

kintsu_status store_check_shape(const struct store *store, uint64_t rows);

/* Checks that the file has that many rows after `offset` and nothing more, and adds it. The store's
 * type and width are set, and `files` has room. */
kintsu_status store_add_file(struct store *store, const char *path, uint64_t offset, uint64_t rows);

/* The same for a store's only file, with all its rows. */
kintsu_status store_set_file(struct store *store, const char *path, uint64_t offset);

#endif
