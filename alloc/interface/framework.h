/* What the PyTorch plug-ins and the Python package need beyond the public API. They ship with the
 * library and are built against this very file, so although it is exported, none of it is stable.
 *
 * A framework's rules differ from the public API's. A block is freed on the stream that allocated
 * it, which may be gone by then, and by default only that stream gets the memory until a trim or
 * the limit. The core's affinity.h has the reasons. */
#ifndef KINTSU_INTERFACE_FRAMEWORK_H
#define KINTSU_INTERFACE_FRAMEWORK_H

#include <kintsu/kintsu.h>

#ifdef __cplusplus
extern "C" {
#endif

/* From now on, other libraries may capture streams without a word, so no device is fenced and every
 * wait for one spares captures. Allocating for a framework says the same. */
KINTSU_API void kintsu_framework_enter(void);

/* Says that too. It also hooks the driver's functions, so that what other libraries are told of the
 * memory agrees, and changes the environment so that they keep off the paths that would still go
 * wrong. Does not start CUDA. Gives whether the hooks are in place. */
KINTSU_API bool kintsu_framework_meet_neighbours(void);

/* The variable that has PyTorch register its whole cache with NCCL, if one is on; or NULL. PyTorch
 * undoes that only when it frees a segment of cudaMalloc's, so NCCL would go on using pages that a
 * trim has given back. */
KINTSU_API const char *kintsu_framework_unsafe_variable(void);

/* ---- Blocks ---- */

typedef struct kintsu_device_stream {
    kintsu_stream handle; /* NULL is the legacy stream of `device`. */
    int32_t device;       /* KINTSU_CURRENT_DEVICE only for kintsu_framework_record_stream. */
    bool lasting;         /* It is never destroyed. */
} kintsu_device_stream;

/* The framework's own name for a private pool. Zeros mean the main heap. A pool has a heap for each
 * stream and tag, made on first use, which keeps its pages mapped until the pool is released. */
typedef struct kintsu_pool_name {
    uint64_t first, second;
} kintsu_pool_name;

/* A request on a capturing stream that names no pool goes to one that only the limit releases. Any
 * size that cannot be had gives KINTSU_ERR_NO_MEMORY. Outside pools, a block of over 1 MiB starts
 * on a page of the host's, as libraries that register memory expect of an allocation. */
KINTSU_API kintsu_status kintsu_framework_allocate(void **ptr, size_t size,
                                                   const kintsu_device_stream *stream,
                                                   kintsu_pool_name pool);

/* These two give KINTSU_ERR_POINTER at once for what is not the start of a framework's block, so
 * that the caller can pass it on to another allocator. Freeing does nothing in a forked child, or
 * in a signal handler that interrupted kintsu. */
KINTSU_API kintsu_status kintsu_framework_free(void *ptr);
KINTSU_API kintsu_status kintsu_framework_record_stream(void *ptr,
                                                        const kintsu_device_stream *stream);

/* ---- Graphs ---- */

/* In between, no pool reuses a block that was recorded for another stream. They do not nest. */
KINTSU_API kintsu_status kintsu_framework_capture_begin(int device);
KINTSU_API kintsu_status kintsu_framework_capture_end(int device);

/* The name is free for a new pool. The pages stay mapped until a trim or the limit. */
KINTSU_API kintsu_status kintsu_framework_release_pool(int device, kintsu_pool_name pool);

/* A trim of only the released pools that had this name. */
KINTSU_API kintsu_status kintsu_framework_trim_pool(int device, kintsu_pool_name pool);

/* Makes a block live again where one was before, in a pool that has not been released since. */
KINTSU_API kintsu_status kintsu_framework_revive(void *ptr, size_t size,
                                                 const kintsu_device_stream *stream,
                                                 kintsu_pool_name pool);

/* ---- Watching ---- */

typedef enum kintsu_piece_kind {
    KINTSU_PIECE_LIVE,     /* As an event: it has been allocated. */
    KINTSU_PIECE_HELD,     /* It has been freed, but recorded streams may still use it. */
    KINTSU_PIECE_FREE,     /* Follows each KINTSU_PIECE_HELD, mostly at once. */
    KINTSU_PIECE_MAPPED,   /* The rest are only events. New pages. */
    KINTSU_PIECE_UNMAPPED, /* Pages given back. */
    KINTSU_PIECE_LENT,     /* Free bytes that the next stitched block is made of. */
    KINTSU_PIECE_RETURNED, /* The same, after that block. */
    KINTSU_PIECE_END       /* Of a walk. Only `device` is set. */
} kintsu_piece_kind;

typedef struct kintsu_piece {
    uint32_t kind; /* A kintsu_piece_kind. */
    int32_t device;
    uint64_t address, size;
    kintsu_pool_name pool;
    kintsu_stream stream; /* Of a block, or else of its pool's heap. */
    /* Of a block. `serial` counts the frameworks' blocks from 1, and is zero for any other. */
    uint64_t requested, serial, step;
    uint64_t host_bytes; /* Of a live one. `on_host` says where most of it is. */
    const void *site, *stack;
    bool in_small_heap, stitched, on_host;
} kintsu_piece;

/* Runs under the device's lock, so it must not call kintsu or wait for the GIL. */
typedef void (*kintsu_piece_visitor)(const kintsu_piece *piece, void *user);

/* Runs likewise, and may stand in for a block's KINTSU_PIECE_LIVE, or for KINTSU_PIECE_HELD and
 * KINTSU_PIECE_FREE together. It gives false to get those pieces after all. */
typedef bool (*kintsu_block_counter)(int device, uint64_t size, uint64_t requested, bool is_born,
                                     void *user);

/* Sets the one observer, or with NULL removes it. It is first told of the pages that exist, and
 * hears only of the frameworks' blocks that are allocated from now on. `count` may be NULL. */
KINTSU_API kintsu_status kintsu_framework_observe(kintsu_piece_visitor visit,
                                                  kintsu_block_counter count, void *user);

/* Runs `action` while the observer hears nothing of the device, and under the same rules. It does
 * not in a signal handler that interrupted kintsu. */
KINTSU_API kintsu_status kintsu_framework_between_events(int device, void (*action)(void *user),
                                                         void *user);

/* Visits live blocks, held ones and free ranges in no order. They add up to the reserved and
 * the pinned bytes. */
KINTSU_API kintsu_status kintsu_framework_walk(int device, kintsu_piece_visitor visit, void *user);

/* Copies up to `capacity` of the frameworks' live blocks with a serial above `after`, from all
 * devices and in no order. `count` is how many there are. */
KINTSU_API kintsu_status kintsu_framework_list(uint64_t after, kintsu_piece *blocks,
                                               size_t capacity, size_t *count);

/* Free bytes outside live pools, as they will be once all queued work has ended. */
typedef struct kintsu_spare {
    uint64_t in_whole_pages; /* Any request can have these. */
    uint64_t split_bytes;    /* These share a page with a live block. */
    uint64_t split_runs;
    uint64_t headroom; /* Of the driver's free bytes, what a request leaves alone and spills for. */
} kintsu_spare;

/* Calls no driver. Zeros for a device that is not open. */
KINTSU_API kintsu_spare kintsu_framework_spare(int device);

/* A bit for each device in use. Unlike the public API, this does not load the driver. */
KINTSU_API uint64_t kintsu_framework_devices(void);

/* ---- Moving blocks between the device and the host, under the option `spill` ---- */

typedef enum kintsu_tier {
    KINTSU_TIER_ANY,
    KINTSU_TIER_DEVICE,
    KINTSU_TIER_HOST
} kintsu_tier;

/* As kintsu_framework_allocate with no pool, but only in that tier. KINTSU_ERR_NO_MEMORY is then no
 * event: it has no message, and is neither counted nor recorded. */
KINTSU_API kintsu_status kintsu_framework_allocate_in(void **ptr, size_t size,
                                                      const kintsu_device_stream *stream,
                                                      kintsu_tier tier);

typedef struct kintsu_room {
    uint64_t total;   /* What blocks can have of the device. Zero unless they may spill. */
    uint64_t taken;   /* By live blocks, held blocks and twins. */
    uint64_t on_host; /* The bytes of live blocks and twins there. */
} kintsu_room;

/* `total` is as of the last time that the driver was asked. With `measure`, it is asked now. */
KINTSU_API kintsu_room kintsu_framework_room(int device, bool measure);

/* False unless a framework's block starts there. */
KINTSU_API bool kintsu_framework_describe(const void *ptr, kintsu_piece *block);

/* The same, if the block may move to a twin. It may not if it is in a pool or a generation, if it
 * has a tag or sleeps, if other streams were recorded for it, or if it has been shared or
 * relocated. */
KINTSU_API bool kintsu_framework_is_movable(const void *ptr, kintsu_piece *block);

/* A *twin* is room for a movable block in the other tier, and on the same stream. The caller copies
 * the bytes. The observer and recordings know nothing of a twin until the block has moved into it.
 * KINTSU_ERR_NO_MEMORY is no event here either. */
KINTSU_API kintsu_status kintsu_framework_make_twin(const void *ptr, void **twin);

/* Frees the block on its stream, and makes the twin that block, with its serial, site and label.
 * After a failure both are as they were. */
KINTSU_API kintsu_status kintsu_framework_move(void *ptr, void *twin);

/* `user` is a stream that may still be copying, or NULL. */
KINTSU_API kintsu_status kintsu_framework_drop_twin(void *twin, const kintsu_device_stream *user);

/* Moves the whole pages of the block with that serial to a tier. The block keeps its address. This
 * waits for the device, and the caller sees to it that no thread queues work on the block until it
 * returns. It moves as many pages as there is room for, and none that a pool, another process or a
 * network card may have. `moved` counts their bytes, after a failure too. */
KINTSU_API kintsu_status kintsu_framework_relocate(const void *ptr, uint64_t serial,
                                                   kintsu_tier tier, uint64_t *moved);

/* In between, no announced capture begins on the device, so any stream may be touched. Gives false,
 * and needs no leaving, while a capture is known to be under way. */
KINTSU_API bool kintsu_framework_exclude_captures(int device);
KINTSU_API void kintsu_framework_admit_captures(int device);

/* Waits for the device and its peers. That breaks no capture, and passes no kept memory. */
KINTSU_API kintsu_status kintsu_framework_drain(int device);

/* Adds to the time that the job has lost waiting for the host. */
KINTSU_API void kintsu_framework_add_spill_wait(int device, uint64_t ns);

/* ---- Sleeping. The observer, walks and lists know a sleeping block as freed. ---- */

/* Whether this thread has a tag. */
KINTSU_API bool kintsu_framework_is_tagging(void);

/* False unless a block has a byte at `ptr`. Otherwise `backup` is where the host has those bytes
 * until the wake, or NULL if they do not sleep with their contents. */
KINTSU_API bool kintsu_framework_find_backup(const void *ptr, size_t bytes, void **backup);

/* ---- Pinned host memory, as in the public calls ---- */

/* When the host is full this fails without a wait, so that the caller can fall back. */
KINTSU_API kintsu_status kintsu_framework_host_allocate(void **ptr, size_t size, int device);

/* The stream's device is set, and its handle is good until the free. KINTSU_ERR_POINTER, with no
 * message, for what is not the start of such a block. */
KINTSU_API kintsu_status kintsu_framework_host_record_stream(const void *ptr,
                                                             const kintsu_device_stream *stream);

/* Waits for nothing, and does nothing in a forked child. */
KINTSU_API void kintsu_framework_host_free(void *ptr);

/* ---- Where blocks come from ---- */

typedef struct kintsu_frame {
    uint64_t key; /* Equal only in equal frames. */
    const char *file, *function;
    uint32_t line;
    bool is_plumbing; /* The framework's own code, or the language's. */
} kintsu_frame;

typedef struct kintsu_site_source {
    /* Runs before each allocation, with no lock held. What it gives must last for good. */
    void (*locate)(const void **site, const void **stack);
    /* NULL for a site that is not its own. */
    const char *(*describe)(const void *site);
    /* Innermost first; false past the last. This and `describe` may run under any lock. */
    bool (*read)(const void *stack, uint32_t index, kintsu_frame *frame);
} kintsu_site_source;

KINTSU_API void kintsu_framework_set_site_source(const kintsu_site_source *source);

KINTSU_API uint64_t kintsu_framework_last_serial(void);

/* ---- For what a framework adds to a recording, which is ignored unless one is on ---- */

/* Tells the present one from earlier ones. Zero if none is on. */
KINTSU_API uint64_t kintsu_framework_recording(void);

/* On all devices. Unlike kintsu_get_stats, it makes no call to the driver. */
KINTSU_API uint64_t kintsu_framework_live_bytes(void);

/* `text` says which variables hold the memory, in up to 4,096 bytes. `graph_bytes` is what piles up
 * on the host in autograd's graphs, or zero. The latest call counts. */
KINTSU_API void kintsu_framework_record_holders(const char *text, uint64_t graph_bytes);

/* All that this process has of the device, which only NVML knows. */
KINTSU_API void kintsu_framework_record_process_bytes(int device, uint64_t bytes);

/* Blocks note how many steps had been marked when they were allocated. `optimizer` tells apart
 * those that mark steps, and is zero when the program does. */
KINTSU_API void kintsu_framework_mark_step(uint64_t optimizer);
KINTSU_API uint64_t kintsu_framework_steps(void);

/* Tells a recording that one of the framework's own generations has ended. The outermost is 1. */
KINTSU_API void kintsu_framework_mark_generation(uint32_t depth);

/* Labels form a tree. A block counts, as requested, under its thread's label and all above that. */
typedef struct kintsu_label_bytes {
    uint64_t held, peak;
    uint64_t at_peak; /* Held when the frameworks' blocks, labelled or not, added up to most. */
} kintsu_label_bytes;

/* Label 0 is the root, and each thread's to begin with. Any other's parent comes before it. There
 * is one tree at a time. */
KINTSU_API kintsu_status kintsu_framework_labels_begin(const uint32_t *parents, uint32_t count);
KINTSU_API void kintsu_framework_labels_end(void);

/* Gives the thread's label before. One that does not exist means the root. */
KINTSU_API uint32_t kintsu_framework_set_label(uint32_t label);
KINTSU_API kintsu_status kintsu_framework_read_labels(kintsu_label_bytes *labels, uint32_t count);

/* ---- Sharing with another process of the same user ---- */

#define KINTSU_IPC_HANDLE_BYTES 64
#define KINTSU_IPC_HANDLE_PREFIX "kintsu"

/* Writes a handle for the framework's block that holds `ptr`, and where in the block `ptr` is. It
 * can be used while this process and that block live. It has the size of one of CUDA's handles, and
 * PyTorch's own allocator opens it as one, so the offset is right for the hook of that call too. */
KINTSU_API kintsu_status kintsu_framework_share(const void *ptr, char text[KINTSU_IPC_HANDLE_BYTES],
                                                size_t *offset);

/* Maps a handle's pages for `device` and its peers, and gives the block's start. They do not count
 * as reserved here. */
KINTSU_API kintsu_status kintsu_framework_open_shared(int device, const char *text, size_t length,
                                                      void **base);

/* Waits for the device and its peers, sparing captures, and unmaps them. */
KINTSU_API kintsu_status kintsu_framework_close_shared(int device, void *base);

#ifdef __cplusplus
}
#endif

#endif
