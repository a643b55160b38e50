#include "churn.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define MIN_BYTES 512
#define HEADROOM 1.5        /* Times the most that the sequence has live. */
#define WARM_UP_TURNOVERS 4 /* Of the live blocks, so that the heap has aged. */
#define PASS_LIMIT_NS 150000000
#define WARM_UP_LIMIT_NS 600000000
#define PAIRS_BETWEEN_CLOCKS 250

const struct churn_shape churn_base = {
    "pairs", "1024 live blocks of 512 B to 32 MiB", 1, 1024, 32 << 20, 200000};
const struct churn_shape churn_threads = {
    "threads",
    "8 threads, each with its own stream and 1024 live blocks of 512 B to 32 MiB",
    CHURN_MAX_THREADS,
    1024,
    32 << 20,
    50000};
const struct churn_shape churn_many = {
    "many", "100,000 live blocks of 512 B to 1 MiB", 1, 100000, 1 << 20, 200000};

struct step {
    uint32_t slot, bytes;
};

struct pass {
    uint64_t start_ns, end_ns, pairs;
};

struct worker {
    const struct churn_shape *shape;
    const struct churn_setup *setup;
    pthread_barrier_t *barrier;
    kintsu_stream stream;
    struct step *steps; /* The first `live_blocks` fill the slots in order. */
    const struct step *next;
    void **blocks;
    struct pass *passes;
    double *latencies_ns;
    size_t latency_count;
    uint64_t warm_peak_bytes;
};

static size_t warm_up_pairs(const struct churn_shape *shape) {
    return shape->pairs + (size_t)WARM_UP_TURNOVERS * shape->live_blocks;
}

static size_t step_count(const struct churn_shape *shape, unsigned repeats) {
    return shape->live_blocks + warm_up_pairs(shape) + (size_t)(repeats + 1) * shape->pairs;
}

static struct step *generate(const struct churn_shape *shape, size_t count, uint64_t seed) {
    struct step *steps = array_of(count, sizeof *steps);
    double span = log((double)shape->max_bytes / MIN_BYTES);
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = (uint32_t)(random_fraction(&seed) * shape->live_blocks);
        steps[i].slot = i < shape->live_blocks ? (uint32_t)i : slot;
        steps[i].bytes = (uint32_t)(MIN_BYTES * exp(random_fraction(&seed) * span));
    }
    return steps;
}

static uint64_t *share_of(struct headroom *headroom, uint32_t bytes) {
    return bytes <= SMALL_REQUEST_BYTES ? &headroom->small_bytes : &headroom->large_bytes;
}

static void raise_headroom(struct headroom *headroom, const struct worker *worker, size_t count) {
    uint32_t *slot_bytes = array_of(worker->shape->live_blocks, sizeof *slot_bytes);
    struct headroom live = {0};
    for (const struct step *step = worker->steps; step < worker->steps + count; step++) {
        *share_of(&live, slot_bytes[step->slot]) -= slot_bytes[step->slot];
        *share_of(&live, step->bytes) += step->bytes;
        slot_bytes[step->slot] = step->bytes;
        uint64_t wanted = (uint64_t)(HEADROOM * (double)*share_of(&live, step->bytes));
        if (wanted > *share_of(headroom, step->bytes)) *share_of(headroom, step->bytes) = wanted;
    }
    free(slot_bytes);
}

static void run_pairs(struct worker *worker, size_t count) {
    const struct contender *contender = worker->setup->contender;
    kintsu_stream stream = worker->stream;
    void **blocks = worker->blocks;
    const struct step *end = worker->next + count;
    for (const struct step *step = worker->next; step < end; step++) {
        void **block = &blocks[step->slot];
        if (!contender->release(*block, stream)) die("%s", contender->last_error());
        *block = contender->allocate(step->bytes, stream);
        if (!*block) die("%s", contender->last_error());
    }
    worker->next = end;
}

static struct pass run_pass(struct worker *worker, size_t pairs, uint64_t limit_ns) {
    pthread_barrier_wait(worker->barrier);
    struct pass pass = {.start_ns = now_ns()};
    do {
        size_t left = pairs - pass.pairs;
        size_t count = left < PAIRS_BETWEEN_CLOCKS ? left : PAIRS_BETWEEN_CLOCKS;
        run_pairs(worker, count);
        pass.pairs += count;
        pass.end_ns = now_ns();
    } while (pass.pairs < pairs && pass.end_ns - pass.start_ns < limit_ns);
    return pass;
}

static void time_each_pair(struct worker *worker) {
    pthread_barrier_wait(worker->barrier);
    size_t count = 0;
    uint64_t start_ns = now_ns();
    uint64_t last_ns = start_ns;
    while (count < worker->shape->pairs && last_ns - start_ns < PASS_LIMIT_NS) {
        run_pairs(worker, 1);
        uint64_t end_ns = now_ns();
        worker->latencies_ns[count++] = (double)(end_ns - last_ns);
        last_ns = end_ns;
    }
    worker->latency_count = count;
}

static uint64_t peak_bytes(const struct contender *contender) {
    return contender->peak_reserved_bytes ? contender->peak_reserved_bytes() : 0;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    const struct churn_shape *shape = worker->shape;
    const struct contender *contender = worker->setup->contender;
    worker->setup->enter_thread();
    for (uint32_t slot = 0; slot < shape->live_blocks; slot++) {
        worker->blocks[slot] = contender->allocate(worker->steps[slot].bytes, worker->stream);
        if (!worker->blocks[slot]) die("%s", contender->last_error());
    }
    worker->next = worker->steps + shape->live_blocks;

    run_pass(worker, warm_up_pairs(shape), WARM_UP_LIMIT_NS);
    pthread_barrier_wait(worker->barrier);
    worker->warm_peak_bytes = peak_bytes(contender);
    for (unsigned i = 0; i < worker->setup->repeats; i++)
        worker->passes[i] = run_pass(worker, shape->pairs, PASS_LIMIT_NS);
    time_each_pair(worker);
    return NULL;
}

static void summarise_passes(const struct worker *workers, struct churn_result *result) {
    unsigned repeats = workers->setup->repeats;
    double *pair_ns = array_of(repeats, sizeof *pair_ns);
    double *pairs = array_of(repeats, sizeof *pairs);
    for (unsigned i = 0; i < repeats; i++) {
        struct pass all = workers[0].passes[i];
        for (unsigned thread = 1; thread < workers->shape->threads; thread++) {
            struct pass own = workers[thread].passes[i];
            if (own.start_ns < all.start_ns) all.start_ns = own.start_ns;
            if (own.end_ns > all.end_ns) all.end_ns = own.end_ns;
            all.pairs += own.pairs;
        }
        pairs[i] = (double)all.pairs;
        pair_ns[i] = (double)(all.end_ns - all.start_ns) / pairs[i];
    }
    result->pair_ns = spread_of(pair_ns, repeats);
    result->pairs = spread_of(pairs, repeats).median;
    free(pair_ns);
    free(pairs);
}

static void summarise_latencies(const struct worker *workers, struct churn_result *result) {
    const struct churn_shape *shape = workers->shape;
    double *all = array_of((size_t)shape->threads * shape->pairs, sizeof *all);
    size_t count = 0;
    for (unsigned thread = 0; thread < shape->threads; thread++)
        for (size_t i = 0; i < workers[thread].latency_count; i++)
            all[count++] = workers[thread].latencies_ns[i];
    result->p50_ns = quantile_of(all, count, 0.5);
    result->p99_ns = quantile_of(all, count, 0.99);
    free(all);
}

static void prepare(struct worker *worker, uint64_t seed, struct headroom *headroom) {
    const struct churn_shape *shape = worker->shape;
    const struct churn_setup *setup = worker->setup;
    size_t count = step_count(shape, setup->repeats);
    worker->stream = setup->create_stream();
    if (setup->contender->adopt) worker->stream = setup->contender->adopt(worker->stream);
    worker->steps = generate(shape, count, seed);
    worker->blocks = (void **)array_of(shape->live_blocks, sizeof *worker->blocks);
    worker->passes = array_of(setup->repeats, sizeof *worker->passes);
    worker->latencies_ns = array_of(shape->pairs, sizeof *worker->latencies_ns);
    /* Otherwise this array's page faults would be timed. */
    for (size_t i = 0; i < shape->pairs; i++)
        worker->latencies_ns[i] = 1;
    raise_headroom(headroom, worker, count);
}

static void discard(struct worker *worker) {
    free(worker->steps);
    free((void *)worker->blocks);
    free(worker->passes);
    free(worker->latencies_ns);
}

struct churn_result churn_run(const struct churn_shape *shape, const struct churn_setup *setup) {
    const struct contender *contender = setup->contender;
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, shape->threads);
    struct worker workers[CHURN_MAX_THREADS];
    for (unsigned i = 0; i < CHURN_MAX_THREADS; i++)
        workers[i] = (struct worker){.shape = shape, .setup = setup, .barrier = &barrier};

    kintsu_stream streams[CHURN_MAX_THREADS] = {0};
    struct headroom headroom = {0};
    for (unsigned i = 0; i < shape->threads; i++) {
        prepare(&workers[i], i + 1, &headroom);
        streams[i] = workers[i].stream;
    }
    if (contender->reserve && !contender->reserve(streams, shape->threads, headroom))
        die("%s", contender->last_error());

    /* Even one worker gets a thread: locks are cheaper in a process that has never had a second
     * one, and no CUDA process is like that. */
    pthread_t threads[CHURN_MAX_THREADS];
    for (unsigned i = 0; i < shape->threads; i++)
        if (pthread_create(&threads[i], NULL, work, &workers[i])) die("cannot start a thread");
    for (unsigned i = 0; i < shape->threads; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&barrier);

    struct churn_result result = {.grown_bytes = peak_bytes(contender) - workers->warm_peak_bytes};
    summarise_passes(workers, &result);
    summarise_latencies(workers, &result);
    for (unsigned i = 0; i < shape->threads; i++)
        discard(&workers[i]);
    return result;
}

void churn_print_head(const struct churn_shape *shape) {
    printf("\n## Free + allocate: %s\n\n", shape->title);
    printf("%sp50 and p99 time each pair alone, and include %.0f ns for the clock.\n\n",
           shape->threads > 1 ? "A pair's time is the wall time over all threads' pairs. " : "",
           timer_cost_ns());
    puts("| Allocator | ns a pair (median) | Range | p50 | p99 | Pairs a pass | Grew (MiB) |");
    puts("|---|--:|--:|--:|--:|--:|--:|");
}

void churn_print_row(const char *contender, const struct churn_result *result) {
    printf("| %s | %.1f | %.1f to %.1f | %.0f | %.0f | %.0f | %.0f |\n", contender,
           result->pair_ns.median, result->pair_ns.least, result->pair_ns.most, result->p50_ns,
           result->p99_ns, result->pairs, (double)result->grown_bytes / (1 << 20));
}
