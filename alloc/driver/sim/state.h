/* The simulator's records, and what its files need of each other. Everything here is under
 * sim->lock. */
#ifndef KINTSU_DRIVER_SIM_STATE_H
#define KINTSU_DRIVER_SIM_STATE_H

#include "base/array.h"
#include "base/error.h"
#include "base/list.h"
#include "base/lock.h"
#include "base/table.h"
#include "sim.h"

#include <inttypes.h>
#include <pthread.h>

/* ---- Order ---- */

/* A queue's launches up to `seq`. Launches are numbered across all queues, so a point stays
 * meaningful, as a finished one, after its queue's record has gone to another stream. */
struct sim_point {
    struct sim_queue *queue;
    uint64_t seq;
};

/* A sparse vector clock: immutable, shared, and closed under "waits for". Finished points are left
 * out, so its size follows the number of busy queues. NULL is the empty one. */
struct sim_clock {
    size_t references;
    size_t count;
    struct sim_point points[];
};

/* The work of a stream, which may outlive it, or one stream's branch of a capture. */
struct sim_queue {
    struct sim_queue *prev, *next; /* In sim->queues or sim->spare_queues. */
    struct sim_work *head, *tail;
    struct sim_clock *after; /* What the next launch waits for in other queues. */
    uint64_t last_seq, done_seq;
    uint64_t stalled_ns; /* How long the host has waited on the present stall. */
    int device;
    bool blocking, stalled, captured, abandoned;

    /* Scratch space of the clock being gathered. */
    uint64_t gathered_seq;
    struct sim_queue *next_gathered;
};

/* The part of a launch that falls in one mapping. */
struct sim_touch {
    struct sim_touch *prev, *next; /* In `usage`. */
    struct sim_usage *usage;
    struct sim_mapping *mapping;
    struct sim_point point;
    uint64_t begin, end; /* Offsets in the handle. */
    uint64_t owner;
};

struct sim_work {
    struct sim_work *next;
    struct sim_clock *after;
    uint64_t seq;
    size_t touch_count;
    struct sim_touch touches[];
};

struct sim_span {
    uint64_t begin, end;
    struct sim_point last;
};

/* The unfinished touches of one handle. All zeros is an unused one. */
struct sim_usage {
    struct sim_touch *touches;
    /* Sorted and disjoint. Every touch of a span's bytes is ordered no later than `last`, so a
     * launch that follows `last` need not look at them. Without such a point, last.queue is NULL.
     */
    ARRAY(struct sim_span) spans;
};

/* ---- Memory ---- */

struct sim_handle {
    uint64_t id, bytes;
    uint64_t file_offset; /* In backed mode. */
    int foreign_file;     /* -1 unless imported. */
    size_t references;    /* One until it is released, and one for each mapping record. */
    size_t mapped_count;
    bool on_host;
    bool exported; /* Others may hold its bytes for longer than we do. */
    int device;
    struct sim_usage usage;
};

struct sim_mapping {
    uint64_t addr;
    struct sim_handle *handle;
    uint64_t access_mask;
    size_t references; /* One for each entry in sim->granules, and for each touch. */
    size_t running;    /* Touches outside captures. */
};

struct sim_reservation {
    uint64_t addr, bytes;
    size_t mapped_count;
    bool is_malloced; /* From mem_alloc, and so one mapping of a handle of its own. */
};

/* ---- Streams ---- */

struct sim_stream {
    uint64_t id;
    struct sim_queue *queue; /* NULL while the stream does not exist. */
    struct sim_capture *capture;
    struct sim_queue *branch; /* Stands in for `queue` during the capture. */
    bool private_context;
    size_t next_dead; /* For a created stream: as sim->last_dead was when it died. */
};

struct sim_thread {
    struct sim *sim;
    struct link link;
    int device;
    bool private_context;
    struct sim_stream streams[]; /* The per-thread stream of each device. */
};

struct sim_node {
    uint64_t addr, bytes, owner;
};

struct sim_member {
    struct sim_stream *stream; /* NULL once destroyed. */
    struct sim_queue *branch;
};

struct sim_capture {
    struct link link;
    uint64_t id;
    bool broken;
    ARRAY(struct sim_member) members; /* The first began the capture. */
    ARRAY(struct sim_node) nodes;
    struct table usages; /* By handle id. Nodes do not run, so they conflict only here. */
};

struct sim_buffer {
    char *start;
    uint64_t bytes;
};

struct sim {
    pthread_mutex_t lock;
    struct driver driver;
    struct sim_config config;
    struct sim_counts counts;
    char violation[512];
    uint64_t last_id; /* Of handles, streams, events and captures alike. */
    uint64_t now_ns;

    uint64_t host_pages_until_refusal, calls_until_fault, faults;
    bool fault_persists;
    void (*wait_hook)(void *user);
    void *wait_user;

    struct sim_device {
        uint64_t held_bytes, outside_bytes;
        struct sim_stream legacy;
    } devices[MAX_DEVICES];

    struct table handles;  /* By id. */
    struct table granules; /* Mappings, by each address / granularity they cover. */
    ARRAY(struct sim_reservation) reservations; /* Sorted. */
    int backing_file;                           /* -1 unless backed. */
    uint64_t backing_bytes;
    ARRAY(struct sim_buffer) buffers; /* Pinned ones. */

    struct sim_queue *queues, *spare_queues, *gathered;
    uint64_t last_seq;

    ARRAY(struct sim_stream *) streams; /* Created ones, by handle. */
    size_t last_dead; /* One more than the index of the latest stream to die, or zero. */
    pthread_key_t thread_key;
    struct link threads;
    struct table events;  /* By id. */
    struct link captures; /* The latest first. */
};

/* ---- state.c ---- */

/* The simulator's records come from libc, so that tests of the host's faults and leaks see only the
 * allocator's. These stop the process when there is no memory: most of what a simulated program
 * does cannot report a failure, and records with a gap would prove nothing. */
void *sim_realloc(void *ptr, size_t bytes);
void *sim_alloc(size_t bytes); /* Zeroed. */
void sim_table_add(struct table *table, uint64_t key, void *value);
#define SIM_MAKE_ROOM(array, more)                                                                 \
    if ((array).count + (more) > (array).capacity)                                                 \
    (array).items = sim_realloc((array).items, ((array).capacity = 2 * ((array).count + (more))) * \
                                                   ARRAY_ITEM_BYTES(array))

/* Empties the table, passing each value to `dispose`, which must leave this table alone. */
void sim_table_clear(struct table *table, void (*dispose)(void *value));

#define SIM_LOCKED(sim) MUTEX_LOCKED(&(sim)->lock)

/* Counts a violation. Returns the status for a driver call that cannot go on after it. */
__attribute__((cold, format(printf, 2, 3))) void sim_flag(struct sim *sim, const char *format, ...);
#define sim_crash(sim, ...) (sim_flag(sim, __VA_ARGS__), fail(KINTSU_ERR_DRIVER, __VA_ARGS__))

/* Every fallible entry starts with one of these: they count the call and inject faults. */
kintsu_status sim_enter(struct sim *sim, const char *call);
kintsu_status sim_enter_device(struct sim *sim, const char *call, int device);

/* Declare `sim`, lock it, and do that for an entry whose function has the call's name. */
#define SIM_BEGIN(sim, ctx, enter)                                                                 \
    struct sim *(sim) = ctx;                                                                       \
    SIM_LOCKED(sim);                                                                               \
    TRY(enter)
#define SIM_ENTRY(sim, ctx) SIM_BEGIN(sim, ctx, sim_enter(sim, __func__))
#define SIM_DEVICE_ENTRY(sim, ctx, device)                                                         \
    SIM_BEGIN(sim, ctx, sim_enter_device(sim, __func__, device))

/* Runs the test's hook. It drops the lock meanwhile, so any record may have gone by its return. */
void sim_before_wait(struct sim *sim);

static inline uint64_t granule_of(const struct sim *sim, uint64_t addr) {
    return addr >> __builtin_ctzll(sim->config.granularity);
}

struct sim_mapping *sim_mapping_at(const struct sim *sim, uint64_t addr);
void sim_mapping_drop(struct sim_mapping *mapping);
void sim_usage_finish(struct sim_touch *touch);
void sim_handle_drop(void *record);

/* ---- order.c ---- */

static inline bool sim_point_is_done(struct sim_point point) {
    return point.seq <= point.queue->done_seq;
}

/* Whether the point is over before the queue's next launch starts. */
bool sim_point_precedes(struct sim_point point, const struct sim_queue *queue);

/* A clock is built by gathering its parts, and then taking the result. A queue stands for all its
 * work and all that it waits for. */
void sim_gather_clock(struct sim *sim, const struct sim_clock *clock);
void sim_gather_queue(struct sim *sim, struct sim_queue *queue);
struct sim_clock *sim_gather_take(struct sim *sim);

/* Takes the result as something more for the queue's next launch to wait for. */
void sim_gather_into(struct sim *sim, struct sim_queue *queue);

void sim_clock_drop(struct sim_clock *clock);
bool sim_clock_is_done(const struct sim_clock *clock);
void sim_clock_finish(struct sim *sim, const struct sim_clock *clock);

struct sim_queue *sim_queue_create(struct sim *sim, int device, bool blocking);

/* The record is recycled once its work has finished. */
void sim_queue_abandon(struct sim *sim, struct sim_queue *queue);

/* Appends a launch with room for that many touches. */
struct sim_work *sim_queue_push(struct sim *sim, struct sim_queue *queue, size_t touch_capacity);
void sim_queue_advance(struct sim *sim, struct sim_queue *queue, uint64_t count);
void sim_order_destroy(struct sim *sim);

bool sim_stream_is_legacy(const struct sim *sim, const struct sim_stream *stream);

/* The queue for the stream's next operation, with the waits that the legacy stream implies. */
struct sim_queue *sim_stream_next(struct sim *sim, struct sim_stream *stream);
void sim_gather_implied(struct sim *sim, const struct sim_queue *queue);

/* ---- usage.c ---- */

/* Queues the nodes as one launch, and checks them against the mappings and all unfinished work. */
void sim_usage_launch(struct sim *sim, struct sim_stream *stream, const struct sim_node *nodes,
                      size_t count);

/* ---- memory.c ---- */

void sim_memory_fill_table(struct driver *driver);

/* Frees the device's memory from mem_alloc. Its work has ended. */
void sim_memory_reset(struct sim *sim, int device);
void sim_memory_destroy(struct sim *sim);

/* ---- pinned.c ---- */

void sim_pinned_fill_table(struct driver *driver);
void sim_pinned_destroy(struct sim *sim);

/* ---- streams.c ---- */

void sim_streams_fill_table(struct driver *driver);

/* For a driver call, which names the device. Flags a dead stream, or one of another device. */
kintsu_status sim_stream_of_device(struct sim *sim, const char *call, int device,
                                   kintsu_stream handle, struct sim_stream **stream);

/* For the program, whose thread implies the device. Flags a dead stream, and gives NULL. */
struct sim_stream *sim_stream_of_thread(struct sim *sim, const char *call, kintsu_stream handle);

void sim_thread_exit(void *record);
void sim_streams_reset(struct sim *sim, int device);
void sim_streams_destroy(struct sim *sim);

/* ---- events.c ---- */

void sim_events_fill_table(struct driver *driver);

/* Waits for all work on the device, as `call` does. Unless `gently`, that breaks its captures. */
kintsu_status sim_synchronize(struct sim *sim, const char *call, int device, bool gently);

/* Ends all work on the device, stalled or not, and so completes its events. */
void sim_events_reset(struct sim *sim, int device);
void sim_events_destroy(struct sim *sim);

/* ---- captures.c ---- */

void sim_capture_join(struct sim *sim, struct sim_capture *capture, struct sim_stream *stream);
void sim_capture_destroy(struct sim *sim, struct sim_capture *capture);

/* The capture that the stream is in or, for the legacy stream, one that makes it unusable. */
struct sim_capture *sim_capture_of(const struct sim *sim, const struct sim_stream *stream);

/* These fail, flag the call and break the capture if there is one in the way. */
kintsu_status sim_require_uncaptured(struct sim *sim, const char *call, struct sim_stream *stream);
kintsu_status sim_require_no_capture(struct sim *sim, const char *call, int device);

/* Orders `waiter` after `other`, when at least one of them is in a capture. */
void sim_capture_wait(struct sim *sim, struct sim_stream *waiter, struct sim_stream *other);

/* For a stream that is being destroyed. */
void sim_capture_leave(struct sim *sim, struct sim_stream *stream);

#endif
