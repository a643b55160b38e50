/* Small arithmetic. */
#ifndef KINTSU_COMPUTE_NUMBERS_H
#define KINTSU_COMPUTE_NUMBERS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define KIBIBYTE (UINT64_C(1) << 10)
#define MEBIBYTE (UINT64_C(1) << 20)

static inline uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t most(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t value, uint64_t unit) {
    return value / unit + (value % unit != 0);
}

/* For fingerprints and checksums, which guard against accidents only. */
static inline uint64_t hash_number(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size) {
    for (size_t done = 0; done < size; done += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + done, size - done >= 8 ? 8 : size - done);
        hash = hash_number(hash, word);
    }
    return hash_number(hash, size);
}

#endif
