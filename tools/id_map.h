/* A hash map from any 64-bit id to an index. A zeroed one is empty. */
#ifndef KINTSU_TOOLS_ID_MAP_H
#define KINTSU_TOOLS_ID_MAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct id_map {
    struct id_slot *slots;
    size_t capacity, count;
};

/* Leaves `index` alone if there is no such id. */
bool id_map_get(const struct id_map *map, uint64_t id, uint32_t *index);

/* Replaces an earlier index. False if the host has no memory. */
bool id_map_put(struct id_map *map, uint64_t id, uint32_t index);

void id_map_destroy(struct id_map *map);

/* SplitMix64's finaliser: each bit of the result depends on every bit of `value`. */
static inline uint64_t mix_bits(uint64_t value) {
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

uint64_t mix_bytes(const void *bytes, size_t size);

#endif
