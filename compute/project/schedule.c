/* A run is all the terms that one tile has for one slot. It goes to one thread, so no two threads
 * meet in a slot. Shared memory's banks limit the kernel, so a run goes to the lane that has the
 * number of its slot's bank, and there to the warp whose other reads it disturbs least. */
#include "schedule.h"

#include <stdlib.h>
#include <string.h>

#define BANKS 32
#define WARPS (SCATTER_THREADS / BANKS)
#define CAPACITY (SCATTER_THREADS * SCATTER_CODES)

/* The rest is left for the unevenness of random tables. */
#define USUAL_TERMS (CAPACITY / 16 * 15)

/* The warps that are tried for a run. More would take longer and hardly spare a conflict. */
#define CHOICES 4

/* Each part reads all the values, and a tile grows with the parts. */
#define MAX_PARTS 4

_Static_assert(MAX_PARTS *USUAL_TERMS + SCATTER_TILE_UNIT <= SCATTER_MAX_TILE,
               "no tile is too long");

/* Terms and runs are numbered from one, and zero ends a list of them. */
struct term {
    uint32_t code;
    uint16_t next;
};

struct run {
    uint16_t slot, length, first_term, next;
};

struct dealer {
    const kintsu_projector_config *config;
    const struct schedule *schedule;
    uint16_t run_of_slot[1U << (32 - CODE_SLOT_SHIFT)];
    uint16_t next_replica[CAPACITY]; /* Of each column. */
    struct term terms[CAPACITY + 1];
    struct run runs[CAPACITY + 1];
    uint8_t dealt[SCATTER_THREADS];
    uint8_t next_warp[BANKS];
    /* How many lanes read from each bank, if a value has 32 bits and if it has 16. */
    uint8_t readers[WARPS][SCATTER_CODES][2][BANKS];
};

static uint32_t slot_of(struct dealer *dealer, uint32_t column) {
    const struct schedule *schedule = dealer->schedule;
    if (schedule->replicas == 1) return column;
    uint32_t replica = dealer->next_replica[column];
    dealer->next_replica[column] = (uint16_t)(replica + 1 == schedule->replicas ? 0 : replica + 1);
    return replica * schedule->part_width + column;
}

/* Sorts the runs into lists by their length, unless there are too many terms or one is too long. */
static bool find_runs(struct dealer *dealer, uint64_t start, uint32_t length, uint32_t part,
                      uint16_t by_length[SCATTER_CODES + 1]) {
    const kintsu_projector_config *config = dealer->config;
    uint32_t width = dealer->schedule->part_width;
    uint16_t terms = 0;
    uint16_t runs = 0;
    bool fits = true;
    uint64_t entry = start * config->copies;
    for (uint32_t place = 0; place < length && fits; place++) {
        for (uint64_t copy = 0; copy < config->copies && fits; copy++, entry++) {
            uint32_t column = (uint32_t)config->buckets[entry] - part * width;
            if (column >= width) continue;
            fits = terms < CAPACITY;
            if (!fits) break;
            uint32_t slot = slot_of(dealer, column);
            uint16_t *known = &dealer->run_of_slot[slot];
            if (!*known) dealer->runs[ *known = ++runs] = (struct run){.slot = (uint16_t)slot};
            struct run *run = &dealer->runs[*known];
            dealer->terms[++terms] =
                (struct term){slot << CODE_SLOT_SHIFT | place * 4 |
                                  (config->signs[entry] < 0 ? CODE_NEGATIVE : 0),
                              run->first_term};
            run->first_term = terms;
            fits = ++run->length <= SCATTER_CODES;
        }
    }
    for (uint16_t i = runs; i; i--) {
        struct run *run = &dealer->runs[i];
        dealer->run_of_slot[run->slot] = 0;
        if (!fits) continue;
        run->next = by_length[run->length];
        by_length[run->length] = i;
    }
    return fits;
}

static bool has_room(const struct dealer *dealer, uint32_t thread, const struct run *run) {
    return dealer->dealt[thread] + run->length <= SCATTER_CODES;
}

static uint32_t disturbance(const struct dealer *dealer, uint32_t thread, const struct run *run) {
    uint32_t sum = 0;
    uint32_t step = dealer->dealt[thread];
    for (uint16_t i = run->first_term; i; i = dealer->terms[i].next, step++) {
        uint32_t place = CODE_PLACE(dealer->terms[i].code);
        uint32_t wide = dealer->readers[thread / BANKS][step][0][place % BANKS];
        uint32_t narrow = dealer->readers[thread / BANKS][step][1][place / 2 % BANKS];
        sum += wide * wide * wide + narrow * narrow * narrow;
    }
    return sum;
}

static void give(struct dealer *dealer, uint32_t thread, const struct run *run, uint32_t *codes) {
    for (uint16_t i = run->first_term; i; i = dealer->terms[i].next) {
        const struct term *term = &dealer->terms[i];
        uint32_t step = dealer->dealt[thread]++;
        uint32_t place = CODE_PLACE(term->code);
        dealer->readers[thread / BANKS][step][0][place % BANKS]++;
        dealer->readers[thread / BANKS][step][1][place / 2 % BANKS]++;
        codes[(step / 4 * SCATTER_THREADS + thread) * 4 + step % 4] = term->code;
    }
}

static bool give_to_own_lane(struct dealer *dealer, const struct run *run, uint32_t *codes) {
    uint32_t lane = run->slot % BANKS;
    uint32_t best = 0;
    uint32_t least = UINT32_MAX;
    for (uint32_t i = 0, tried = 0; i < WARPS && tried < CHOICES && least; i++) {
        uint32_t thread = (dealer->next_warp[lane] + i) % WARPS * BANKS + lane;
        if (!has_room(dealer, thread, run)) continue;
        uint32_t cost = disturbance(dealer, thread, run);
        tried++;
        if (cost >= least) continue;
        least = cost;
        best = thread;
    }
    if (least == UINT32_MAX) return false;
    dealer->next_warp[lane] = (uint8_t)(best / BANKS + 1);
    give(dealer, best, run, codes);
    return true;
}

/* The longest runs go first, and those that find their lane full go last. */
static bool deal_part(struct dealer *dealer, uint64_t start, uint32_t length, uint32_t part,
                      uint32_t *codes) {
    uint16_t by_length[SCATTER_CODES + 1] = {0};
    uint16_t left_over[CAPACITY];
    uint32_t left = 0;
    if (!find_runs(dealer, start, length, part, by_length)) return false;
    uint32_t spare = dealer->schedule->replicas * dealer->schedule->part_width;
    for (uint32_t i = 0; i < CAPACITY; i++)
        codes[i] = (spare + (i / 4 - spare) % SCATTER_THREADS) << CODE_SLOT_SHIFT;
    memset(dealer->dealt, 0, sizeof dealer->dealt);
    memset(dealer->readers, 0, sizeof dealer->readers);
    for (uint32_t terms = SCATTER_CODES; terms; terms--)
        for (uint16_t i = by_length[terms]; i; i = dealer->runs[i].next)
            if (!give_to_own_lane(dealer, &dealer->runs[i], codes)) left_over[left++] = i;
    for (uint32_t i = 0; i < left; i++) {
        const struct run *run = &dealer->runs[left_over[i]];
        uint32_t thread = 0;
        while (thread < SCATTER_THREADS && !has_room(dealer, thread, run))
            thread++;
        if (thread == SCATTER_THREADS) return false;
        give(dealer, thread, run, codes);
    }
    return true;
}

/* Gives the tile's length, which is shortened until its terms fit, or else zero. */
static uint32_t deal_tile(struct dealer *dealer, uint64_t start, uint32_t *codes) {
    const struct schedule *schedule = dealer->schedule;
    uint32_t length = (uint32_t)min_u64(schedule->tile_length, dealer->config->inputs - start);
    for (uint32_t part = 0; length && part < schedule->parts;) {
        if (deal_part(dealer, start, length, part, codes + (size_t)part * CAPACITY)) {
            part++;
        } else {
            length = (uint32_t)round_down(length / 4 * 3, SCATTER_TILE_UNIT);
            part = 0;
        }
    }
    return length;
}

static bool choose_shape(const kintsu_projector_config *config, uint32_t shared_bytes,
                         struct schedule *schedule) {
    for (uint32_t parts = 1; parts <= MAX_PARTS; parts++) {
        uint64_t width = divide_up(config->width, parts);
        if (width + SCATTER_THREADS > 1U << (32 - CODE_SLOT_SHIFT)) continue;
        /* A narrow result has several slots for each column, which keeps the runs short. */
        *schedule =
            (struct schedule){.parts = parts,
                              .part_width = (uint32_t)width,
                              .replicas = (uint32_t)max_u64((CAPACITY + width / 2) / width, 1),
                              .tile_length = (uint32_t)round_down(
                                  parts * USUAL_TERMS / config->copies, SCATTER_TILE_UNIT)};
        if (scatter_shared_bytes(schedule, 1, 2, sizeof(float)) <= shared_bytes)
            return schedule->tile_length;
    }
    return false;
}

kintsu_status schedule_make(const kintsu_projector_config *config, uint32_t shared_bytes,
                            struct layout *layout) {
    struct schedule schedule;
    if (!choose_shape(config, shared_bytes, &schedule)) return KINTSU_OK;
    uint64_t most_tiles = 2 * divide_up(config->inputs, schedule.tile_length);
    uint64_t tile_bytes = schedule.parts * SCATTER_TILE_CODE_BYTES;
    uint64_t codes = round_up((most_tiles + 1) * sizeof(uint64_t), KIBIBYTE);
    char *memory = calloc(codes + most_tiles * tile_bytes, 1);
    struct dealer *dealer = calloc(1, sizeof *dealer);
    if (!memory || !dealer) {
        free(memory);
        free(dealer);
        return FAIL_NO_HOST_MEMORY();
    }
    dealer->config = config;
    dealer->schedule = &schedule;
    uint64_t *starts = (uint64_t *)memory;
    uint64_t done = 0;
    for (uint32_t length = 1; length && done < config->inputs && schedule.tiles < most_tiles;) {
        length =
            deal_tile(dealer, done, (uint32_t *)(memory + codes + schedule.tiles * tile_bytes));
        starts[++schedule.tiles] = done += length;
    }
    free(dealer);
    if (done == config->inputs)
        *layout =
            (struct layout){memory, codes + schedule.tiles * tile_bytes, schedule, .codes = codes};
    else
        free(memory);
    return KINTSU_OK;
}
