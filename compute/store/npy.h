/* Writing the header of a NumPy file. */
#ifndef KINTSU_COMPUTE_NPY_H
#define KINTSU_COMPUTE_NPY_H

#include <stdint.h>

#define NPY_MAGIC "\x93NUMPY"
#define NPY_HEADER_BYTES 256

struct npy_header {
    char bytes[NPY_HEADER_BYTES];
};

/* `type` is as Python would write it, with its quotes. There are one to three axes. */
struct npy_header npy_header(const char *type, const uint64_t *shape, int axes);

#endif
