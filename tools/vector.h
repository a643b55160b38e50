/* Growable arrays, indexed by 32 bits. A zeroed one is empty. */
#ifndef KINTSU_TOOLS_VECTOR_H
#define KINTSU_TOOLS_VECTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VECTOR(type)                                                                               \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        uint32_t count, capacity;                                                                  \
    }

/* Makes room for `more` items, which is not zeroed. False if there is no memory for that. */
#define VECTOR_RESERVE(vector, more)                                                               \
    ((more) <= (vector).capacity - (vector).count ||                                               \
     vector_grow(&(vector).items, &(vector).capacity, (uint64_t)(vector).count + (more),           \
                 sizeof *(vector).items))

/* Evaluates `vector` several times. */
#define VECTOR_PUSH(vector, ...)                                                                   \
    (VECTOR_RESERVE(vector, 1U) && ((vector).items[(vector).count++] = (__VA_ARGS__), true))

/* How many items come before the first of which `is_before`, a test of `*item`, is false. It must
 * be false of all after that one too. */
#define VECTOR_COUNT_BEFORE(vector, is_before)                                                     \
    __extension__({                                                                                \
        uint32_t low = 0;                                                                          \
        for (uint32_t high = (vector).count; low < high;) {                                        \
            uint32_t middle = low + (high - low) / 2;                                              \
            const __typeof__(*(vector).items) *item = &(vector).items[middle];                     \
            if (is_before)                                                                         \
                low = middle + 1;                                                                  \
            else                                                                                   \
                high = middle;                                                                     \
        }                                                                                          \
        low;                                                                                       \
    })

#define VECTOR_FREE(vector) vector_free((vector).items, (vector).capacity * sizeof *(vector).items)

void vector_free(void *items, size_t bytes);
bool vector_grow(void *items_address, uint32_t *capacity, uint64_t needed, size_t item_bytes);

#endif
