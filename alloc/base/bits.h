/* Small arithmetic on addresses, sizes and sets of devices. */
#ifndef KINTSU_BASE_BITS_H
#define KINTSU_BASE_BITS_H

#include <stdint.h>

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Without optimisation, a copy in each caller would only confuse debuggers and gcov. */
#ifdef __OPTIMIZE__
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE static inline
#endif

/* `unit` is a power of two. */
static inline uint64_t round_down(uint64_t value, uint64_t unit) {
    return value & ~(unit - 1);
}

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return round_down(value + unit - 1, unit);
}

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* a - b, or zero if b is larger. */
static inline uint64_t excess(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t gap_between(uint64_t a, uint64_t b) {
    return a > b ? a - b : b - a;
}

static inline uint64_t percent_of(uint64_t value, uint64_t percent) {
    return value / 100 * percent;
}

static inline uint64_t bit(int index) {
    return UINT64_C(1) << index;
}

/* Both need a nonzero value. */
static inline int lowest_bit(uint64_t value) {
    return __builtin_ctzll(value);
}

static inline int highest_bit(uint64_t value) {
    return 63 - __builtin_clzll(value);
}

/* The host never dereferences a device address. */
static inline void *as_pointer(uint64_t addr) {
    return (void *)(uintptr_t)addr; /* NOLINT(performance-no-int-to-ptr) */
}

/* Calls `end` with the address of a copy of `value`, on every way out of the enclosing scope. */
#define AT_SCOPE_END(end, value)                                                                   \
    __attribute__((cleanup(end), unused)) __typeof__(value) end##_at_scope_end = (value)

#endif
