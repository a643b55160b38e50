/* A simulated CUDA driver. It only keeps records, so that an 80 GiB job replays on a laptop.
 *
 * It refuses what the real driver refuses, and counts as a *violation* whatever would crash the
 * real one, break a capture or corrupt data: a dead handle, unmapping or releasing under queued
 * work, two blocks in the same physical bytes with no order between their work.
 *
 * Streams are queues. Work ends only when the test says so, or when the allocator waits for it.
 * Every function is thread-safe. Its own records come from libc, not from host.h. */
#ifndef KINTSU_DRIVER_SIM_SIM_H
#define KINTSU_DRIVER_SIM_SIM_H

#include "driver/driver.h"

struct sim;
struct sim_graph;

/* Zero gives the default of each field. */
struct sim_config {
    int device_count;             /* 1. */
    uint64_t capacity_bytes;      /* 80 GiB for each device. */
    uint64_t granularity;         /* 2 MiB. */
    uint64_t address_space_bytes; /* 64 TiB may be reserved at one time. */
    uint64_t host_bytes;          /* 1 TiB can be pinned. */
    bool no_host_pages;           /* Like a driver older than CUDA 12.2. */
    bool backed;           /* Addresses are real host memory, on which aliases really alias. */
    bool no_device_events; /* Like a driver older than CUDA 12.5. */
    bool no_peers;
};

/* NULL if the host has no memory; running out of it later stops the process. A NULL config means
 * all defaults. */
struct sim *sim_create(const struct sim_config *config);
void sim_destroy(struct sim *sim);
const struct driver *sim_driver(struct sim *sim);

/* ---- What a program does with CUDA ---- */

/* Like cudaSetDevice for this thread, which starts with none; -1 goes back to that. Here a default
 * stream (NULL too) means that of the thread's device, or of device 0. */
void sim_set_device(struct sim *sim, int device);

/* Like cuCtxCreate: until its next sim_set_device, the thread's context is not a primary one, nor
 * is that of the streams it creates. */
void sim_use_private_context(struct sim *sim);

/* Like cudaDeviceReset: the device's work ends and its streams die, and its default streams get new
 * ids. Mapped memory and the table's events survive; memory from mem_alloc does not. */
void sim_device_reset(struct sim *sim, int device);

/* A blocking stream is ordered with the legacy stream, and its capture makes that one unusable. */
kintsu_stream sim_stream_create(struct sim *sim, int device, bool blocking);

/* Queued work goes on. The handle is dead until the next stream takes it over. */
void sim_stream_destroy(struct sim *sim, kintsu_stream stream);

/* Queues work that touches [ptr, ptr + bytes) on behalf of `owner`, a number that names the block.
 * The bytes must be mapped and open to the stream's device. Unfinished work of another owner in the
 * same physical bytes must be ordered before it. In a capture, it becomes a node of the graph. */
void sim_launch(struct sim *sim, kintsu_stream stream, const void *ptr, uint64_t bytes,
                uint64_t owner);

/* Orders the future work of `waiter` after the present work of `other`. If `other` is in a capture,
 * `waiter` joins it. */
void sim_stream_wait(struct sim *sim, kintsu_stream waiter, kintsu_stream other);

/* Orders it after what the event covers instead. Neither is in a capture. */
void sim_stream_wait_event(struct sim *sim, kintsu_stream waiter, struct driver_event *handle);

/* In global mode. Unordered nodes of different owners in the same bytes are a violation. Ending
 * takes all joined streams out of the capture, and gives NULL if it was broken. */
void sim_capture_begin(struct sim *sim, kintsu_stream stream);
struct sim_graph *sim_capture_end(struct sim *sim, kintsu_stream stream);

/* Queues the graph's nodes as one launch, at the addresses that they were captured with, and after
 * the graph's earlier launches on any stream. */
void sim_graph_launch(struct sim *sim, const struct sim_graph *graph, kintsu_stream stream);
void sim_graph_destroy(struct sim_graph *graph);

/* ---- What the device does ---- */

/* Finishes the stream's next `count` launches, and whatever they wait for. */
void sim_advance(struct sim *sim, kintsu_stream stream, uint64_t count);
void sim_finish_all(struct sim *sim);

/* Work on a stalled stream does not end when the allocator waits: event_wait times out on the
 * simulated clock. Waiting without end, by synchronize or for a simulated hour, is a violation,
 * after which the stall is lifted. */
void sim_stall(struct sim *sim, kintsu_stream stream, bool stalled);

/* Sets how much of the device another process holds. False if that much is not free. */
bool sim_set_outside_bytes(struct sim *sim, int device, uint64_t bytes);

/* Makes the host refuse the nth page from now (1 is the next) and all later ones, though it seems
 * to have room. Zero ends that. */
void sim_refuse_host_pages_from(struct sim *sim, uint64_t nth);

/* Makes the nth fallible driver call from now fail with KINTSU_ERR_DRIVER and no effect (1 is the
 * next), and with `persist` all later ones too. Zero ends that. Returns how many calls the previous
 * setting made fail. */
uint64_t sim_fail_at(struct sim *sim, uint64_t nth, bool persist);

/* Runs on the waiting thread, with the simulator unlocked, before each driver call that may block:
 * a test's chance to act as another thread in the middle of a wait. NULL removes it. */
void sim_on_wait(struct sim *sim, void (*hook)(void *user), void *user);

/* ---- What a test sees ---- */

struct sim_counts {
    /* Held now, over all devices. */
    uint64_t handles, handle_bytes, mappings, reservations, reserved_address_bytes, events;
    uint64_t pinned_bytes; /* Of buffers, and of handles on the host. `handle_bytes` has neither. */
    uint64_t context_mask; /* Devices that open_device has given a context. */
    /* Since the start. */
    uint64_t peak_handle_bytes;
    uint64_t calls; /* Of every entry but now_ns. */
    uint64_t creates, releases, maps, unmaps, event_records, device_event_records;
    uint64_t pins, copied_bytes; /* The second by copy_pinned. */
    uint64_t blocking_waits;     /* Calls of event_wait with a timeout that met unfinished work. */
    uint64_t synchronizes;       /* Waits for a whole device, of any kind. */
    uint64_t violations;
};

struct sim_counts sim_counts(struct sim *sim);

/* Describes the first violation, or is NULL. */
const char *sim_violation(struct sim *sim);

struct sim_place {
    uint64_t handle; /* Never reused. */
    uint64_t handle_bytes;
    uint64_t offset;
    uint64_t access_mask;
    int device;
    bool on_host;
};

/* Finds the physical byte behind an address. False if it is not mapped. */
bool sim_translate(struct sim *sim, const void *ptr, struct sim_place *place);

/* Whether the byte is in a buffer from `pin`. */
bool sim_is_pinned(struct sim *sim, const void *ptr);

/* Whether unfinished work of any owner but `owner` touches the physical bytes behind the range. */
bool sim_in_use(struct sim *sim, const void *ptr, uint64_t bytes, uint64_t owner);

#endif
