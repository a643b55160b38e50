#include "id_map.h"

#include <stdlib.h>
#include <string.h>

struct id_slot {
    uint64_t id;
    uint32_t index;
    bool used;
};

/* The slot that holds `id`, or the empty one where it would go. */
static struct id_slot *find(const struct id_map *map, uint64_t id) {
    size_t mask = map->capacity - 1;
    size_t at = mix_bits(id) & mask;
    while (map->slots[at].used && map->slots[at].id != id)
        at = (at + 1) & mask;
    return &map->slots[at];
}

static bool grow(struct id_map *map) {
    struct id_map larger = {.capacity = map->capacity ? 2 * map->capacity : 64,
                            .count = map->count};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots) return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].used) *find(&larger, map->slots[i].id) = map->slots[i];
    free(map->slots);
    *map = larger;
    return true;
}

bool id_map_get(const struct id_map *map, uint64_t id, uint32_t *index) {
    if (map->count == 0) return false;
    const struct id_slot *slot = find(map, id);
    if (slot->used) *index = slot->index;
    return slot->used;
}

bool id_map_put(struct id_map *map, uint64_t id, uint32_t index) {
    if (map->count >= map->capacity / 4 * 3 && !grow(map)) return false;
    struct id_slot *slot = find(map, id);
    if (!slot->used) map->count++;
    *slot = (struct id_slot){.id = id, .index = index, .used = true};
    return true;
}

void id_map_destroy(struct id_map *map) {
    free(map->slots);
    *map = (struct id_map){0};
}

uint64_t mix_bytes(const void *bytes, size_t size) {
    uint64_t hash = size;
    uint64_t word;
    const char *at = bytes;
    for (; size >= sizeof word; at += sizeof word, size -= sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = mix_bits(hash + word);
    }
    word = 0;
    memcpy(&word, at, size);
    return mix_bits(hash + word);
}
