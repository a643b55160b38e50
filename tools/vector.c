#include "vector.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* From here up, a vector is a mapping of its own, which grows without being copied. realloc would
 * copy it, and so hold gigabytes twice. */
#define MAPPED_BYTES ((size_t)8 << 20)

static void *resize(void *items, size_t bytes, size_t larger) {
    if (larger < MAPPED_BYTES) return realloc(items, larger);
    void *mapped = bytes >= MAPPED_BYTES ? mremap(items, bytes, larger, MREMAP_MAYMOVE)
                                         : mmap(NULL, larger, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    if (bytes < MAPPED_BYTES) {
        if (items) memcpy(mapped, items, bytes);
        free(items);
    }
    return mapped;
}

bool vector_grow(void *items_address, uint32_t *capacity, uint64_t needed, size_t item_bytes) {
    if (needed >= UINT32_MAX) return false;
    uint64_t larger = needed + needed / 2 + 16;
    if (larger >= UINT32_MAX) larger = UINT32_MAX - 1;
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = resize(items, *capacity * item_bytes, larger * item_bytes);
    if (!items) return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = (uint32_t)larger;
    return true;
}

void vector_free(void *items, size_t bytes) {
    if (bytes < MAPPED_BYTES)
        free(items);
    else
        (void)munmap(items, bytes);
}
