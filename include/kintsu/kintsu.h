/* kintsu: a CUDA allocator that stitches free fragments back together.
 *
 * No set-up call is needed, and every function may be called from any thread, though like CUDA's
 * own not from a stream callback. A call that fails changes no live block, prints nothing, and
 * leaves its reason in kintsu_last_error(). Callbacks run on the calling thread with no lock held,
 * so they may call kintsu.
 *
 * A struct that starts with `struct_size` only ever gains fields at its end. Set that field to
 * sizeof the struct: kintsu reads and writes no further. */
#ifndef KINTSU_KINTSU_H
#define KINTSU_KINTSU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KINTSU_VERSION "0.1.0"
#define KINTSU_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum kintsu_status {
    KINTSU_OK = 0,
    KINTSU_ERR_ARGUMENT = 1,     /* A NULL result pointer, an absurd size, no such device. */
    KINTSU_ERR_NO_MEMORY = 2,    /* The device, or the limit, has no room. */
    KINTSU_ERR_HOST_MEMORY = 3,  /* No host memory for kintsu's records, or no address space. */
    KINTSU_ERR_NO_DRIVER = 4,    /* No usable CUDA driver, or no GPU. */
    KINTSU_ERR_DRIVER = 5,       /* A driver call failed. */
    KINTSU_ERR_POINTER = 6,      /* A foreign, interior or already freed pointer. */
    KINTSU_ERR_STALE = 7,        /* A generation, pool or recording that does not exist now. */
    KINTSU_ERR_BUSY = 8,         /* Something must end first: a child generation, a capture. */
    KINTSU_ERR_CAPTURE = 9,      /* Not possible on a stream that is being captured. */
    KINTSU_ERR_OPTION = 10,      /* An unknown option or a bad value. */
    KINTSU_ERR_FORKED = 11,      /* This is a forked child of a process that used kintsu. */
    KINTSU_ERR_UNSUPPORTED = 12, /* The device, the driver or the context cannot do this. */
    KINTSU_ERR_CORRUPT = 13,     /* kintsu_check found an inconsistency. */
    KINTSU_ERR_FILE = 14,        /* A file cannot be read or written. */
    KINTSU_ERR_DATA = 15,        /* Gradients that are damaged, do not match, or are singular. */
    KINTSU_ERR_CANCELLED = 16    /* A callback asked to stop. */
} kintsu_status;

/* The constant's name, such as "KINTSU_ERR_POINTER". */
KINTSU_API const char *kintsu_status_name(kintsu_status status);

/* Why this thread's latest failed call failed. Valid until the thread's next call. */
KINTSU_API const char *kintsu_last_error(void);

/* The version of the library that is loaded. */
KINTSU_API const char *kintsu_version(void);

/* ---- Allocating and freeing ---- */

/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st *kintsu_stream;

/* Ids are never reused. Zero means none. */
typedef uint64_t kintsu_generation;
typedef uint64_t kintsu_pool;

/* Accepted wherever a device ordinal is. */
#define KINTSU_CURRENT_DEVICE (-1)

/* Like cudaMalloc: memory on the current device, aligned to 512 bytes, that any stream may use at
 * once. A size of zero gives NULL. On failure *ptr is NULL.
 *
 * Any request may wait for the device: for up to wait_timeout_ms when much memory is pending on
 * other streams, and for as long as it takes when that is the only way to succeed. */
KINTSU_API kintsu_status kintsu_malloc(void **ptr, size_t size);

/* Like cudaFree: waits for the device, and for the peers that can reach it. Between
 * kintsu_capture_begin and kintsu_capture_end it does not wait, and holds the memory back instead.
 * Freeing NULL does nothing. */
KINTSU_API kintsu_status kintsu_free(void *ptr);

/* Like cudaMallocAsync: memory on the stream's device, for work that is ordered after this point
 * of `stream`. */
KINTSU_API kintsu_status kintsu_malloc_async(void **ptr, size_t size, kintsu_stream stream);

/* Like cudaFreeAsync: the allocation and every use of the block must be ordered before this point
 * of `stream`, except uses on streams named by kintsu_record_stream. Any block may be freed by
 * either free, and the stream may be destroyed right afterwards.
 *
 * On a capturing stream, a block from outside the capture's pool is reused once the capture has
 * ended, so the graph must not use it. */
KINTSU_API kintsu_status kintsu_free_async(void *ptr, kintsu_stream stream);

/* Declares that `stream` uses the block too. Once freed, the block is not reused until that stream
 * has finished all it had been given by the time of the free. The stream may be destroyed first. */
KINTSU_API kintsu_status kintsu_record_stream(void *ptr, kintsu_stream stream);

enum {
    /* Allocate in the order of `stream`. Without it, `stream` is ignored, as in kintsu_malloc. */
    KINTSU_REQUEST_ASYNC = 1,
    /* `device` is set. Without it, the stream's device or the current one is used. */
    KINTSU_REQUEST_DEVICE = 2,
    /* Someone else, such as a framework, frees this block: kintsu_generation_free leaves it. */
    KINTSU_REQUEST_MANAGED = 4
};

typedef struct kintsu_request {
    uint32_t struct_size;
    uint32_t flags;
    size_t size;
    size_t alignment; /* Zero, or a power of two up to 1 GiB. */
    kintsu_stream stream;
    kintsu_pool pool; /* Allocate in this pool, on its device, even outside a capture. */
    const void *site; /* The call site to report. NULL means the caller. */
    int32_t device;
    int32_t unused; /* Zero. */
} kintsu_request;

/* The general form of kintsu_malloc and kintsu_malloc_async. */
KINTSU_API kintsu_status kintsu_allocate(void **ptr, const kintsu_request *request);

/* ---- The fast path ---- */

/* Lets calls on `stream` skip the driver altogether. The caller promises to detach the stream
 * before destroying it or resetting its device, and to announce any capture it joins with
 * kintsu_capture_begin. The per-thread default stream cannot be attached.
 *
 * The legacy one is attached for the current device, and detached for all. Its promise is another:
 * that no blocking stream counts on a free there to order it after another blocking stream. */
KINTSU_API kintsu_status kintsu_stream_attach(kintsu_stream stream);
KINTSU_API kintsu_status kintsu_stream_detach(kintsu_stream stream);

/* ---- Looking inside ---- */

/* What a range of addresses is, and which line of the balance sheet counts it. */
typedef enum kintsu_range_kind {
    KINTSU_RANGE_LIVE = 0,
    KINTSU_RANGE_POOLED = 1,
    KINTSU_RANGE_PENDING = 2,
    KINTSU_RANGE_IDLE = 3,
    KINTSU_RANGE_SPLIT = 4,
    KINTSU_RANGE_LENT = 5 /* Backs a stitched block, and is counted there. */
} kintsu_range_kind;

typedef struct kintsu_range {
    uint32_t struct_size;
    uint32_t kind; /* A kintsu_range_kind. */
    void *base;
    size_t size;                  /* For a live block, as requested. */
    size_t rounded_size;          /* The bytes that the range covers. */
    kintsu_generation generation; /* Of a live block. */
    kintsu_pool pool;
    kintsu_stream stream; /* The stream that allocated a live block; it may be gone by now. */
    const void *site;     /* What allocated a live block, for kintsu_describe_site. */
    int32_t device;
    uint32_t stitched; /* 1 for a live block that is made of several ranges. */
    uint32_t on_host;  /* 1 if it has spilled. No line of the balance sheet counts it then. */
    uint32_t asleep;   /* 1 if it sleeps, and then too. */
} kintsu_range;

/* The range is valid during the call. Return false to stop. */
typedef bool (*kintsu_visitor)(const kintsu_range *range, void *user);

/* Finds the live block that holds `ptr`, which may point into its middle. */
KINTSU_API kintsu_status kintsu_lookup(const void *ptr, kintsu_range *block);

/* Visits the device's ranges as they stood at one instant: each heap in address order, then the
 * stitched blocks. */
KINTSU_API kintsu_status kintsu_walk(int device, kintsu_visitor visit, void *user);

/* Writes "app.cu:12" or "function+0x1c (./app+0x11a9)", as far as it is known, and returns `text`.
 */
KINTSU_API const char *kintsu_describe_site(const void *site, char *text, size_t capacity);

/* In bytes: reserved = requested + rounding + pooled + pending + idle + split. */
typedef struct kintsu_sheet {
    uint64_t reserved;  /* Device memory held. */
    uint64_t requested; /* Live blocks, as asked for. */
    uint64_t rounding;  /* Live blocks' padding to 512 bytes. */
    uint64_t pooled;    /* Free, but held for a pool's graphs. */
    uint64_t pending;   /* Free, but queued work may still use it. */
    uint64_t idle;      /* Free and safe, in whole pages. */
    uint64_t split;     /* Free and safe, but sharing a page: the only true fragmentation. */
} kintsu_sheet;

typedef struct kintsu_stats {
    uint32_t struct_size;
    int32_t device;
    kintsu_sheet now;
    kintsu_sheet at_peak; /* As it stood when `reserved` was highest. */
    uint64_t peak_requested;
    uint64_t peak_allocated; /* Of requested + rounding. */
    uint64_t limit;          /* Zero if there is none. */
    uint64_t device_total;
    uint64_t device_free;
    uint64_t outside; /* Used by contexts, other libraries and other processes. */

    uint64_t live_blocks;
    uint64_t peak_live_blocks;
    uint64_t stitched_blocks; /* Among the live ones. */
    uint64_t inactive_blocks; /* Unbroken runs of free bytes. */
    uint64_t split_blocks;    /* Those runs that hold split bytes. */
    uint64_t pending_blocks;  /* Those runs that hold pending bytes. */
    uint64_t pages;
    uint64_t cached_views;

    /* Totals since the start. */
    uint64_t allocations;
    uint64_t frees;
    uint64_t out_of_memory_errors; /* Counting attempts that the callback rescued. */
    uint64_t waits;                /* Requests that waited for the device. */
    uint64_t wait_timeouts;
    uint64_t views_built;
    uint64_t views_reused;
    uint64_t create_calls;
    uint64_t release_calls;
    uint64_t map_calls;
    uint64_t unmap_calls;
    uint64_t set_access_calls;
    uint64_t event_records;

    /* Under the option `spill`. The sheets leave these bytes out, but peak_requested,
     * peak_allocated and the counts of live blocks cover the blocks on the host too. */
    uint64_t spilled; /* Live blocks on the host, as asked for. */
    uint64_t peak_spilled;
    uint64_t pinned; /* Host memory held, for those blocks and for later ones. */
    uint64_t peak_pinned;
    uint64_t spilled_blocks;
    uint64_t spills;        /* Requests that the host has served since the start. */
    uint64_t spill_wait_ns; /* The time that requests have spent getting host memory. */

    /* After kintsu_sleep. The sheets and the other counts of what is held leave these out. */
    uint64_t asleep; /* Sleeping blocks, as asked for. */
    uint64_t asleep_blocks;
    uint64_t to_wake; /* What waking all of them would reserve. */
    uint64_t backup;  /* Host memory held for their contents, or kept for the next sleep. */
} kintsu_stats;

/* Never waits. A device that kintsu has not used reports zeros, and gets no context. */
KINTSU_API kintsu_status kintsu_get_stats(int device, kintsu_stats *stats);
KINTSU_API kintsu_status kintsu_reset_peaks(int device);

/* Recounts every device from its raw state, and names the first disagreement. */
KINTSU_API kintsu_status kintsu_check(void);

/* ---- How much to hold ---- */

/* Gives wholly free pages back to the driver until at most `keep_bytes` are reserved or none are
 * left, waiting for queued work that may still use them. `released_bytes` may be NULL.
 *
 * Free pages on the host go too, and count in neither figure. They are waited for only if
 * `keep_bytes` is zero. */
KINTSU_API kintsu_status kintsu_trim(int device, size_t keep_bytes, size_t *released_bytes);

/* Grows now, so that at least `bytes` are reserved. Does not run the out-of-memory callback. */
KINTSU_API kintsu_status kintsu_reserve(int device, size_t bytes);

/* Caps the reserved bytes, and trims down to the cap as far as live blocks allow. Zero lifts it. */
KINTSU_API kintsu_status kintsu_set_limit(int device, size_t bytes);

typedef struct kintsu_oom {
    uint32_t struct_size;
    int32_t device;
    size_t size;
    uint32_t attempt; /* 1 at the request's first failure. */
    uint32_t unused;
    kintsu_sheet sheet;
    const char *message;
} kintsu_oom;

/* Return true, after freeing something, to have the request tried again. A request that fails
 * inside the callback does not call it again. */
typedef bool (*kintsu_oom_callback)(const kintsu_oom *oom, void *user);
KINTSU_API kintsu_status kintsu_set_oom_callback(kintsu_oom_callback callback, void *user);

/* Lets kernels on `peer` reach all present and future memory of `device`, which
 * cudaDeviceEnablePeerAccess does not cover. */
KINTSU_API kintsu_status kintsu_enable_peer_access(int device, int peer);

/* ---- Generations ---- */

#define KINTSU_MAX_GENERATION_DEPTH 64

/* Opens a generation inside this thread's current one, and makes it current. Each block belongs to
 * the generation that was current on the thread that allocated it. */
KINTSU_API kintsu_status kintsu_generation_begin(kintsu_generation *generation);

/* Makes the parent current again but leaves the generation open, so that the next one to begin is
 * its sibling and the two overlap. */
KINTSU_API kintsu_status kintsu_generation_leave(kintsu_generation generation);

/* Makes an open generation, or none (zero), current on this thread. */
KINTSU_API kintsu_status kintsu_generation_enter(kintsu_generation generation);

KINTSU_API kintsu_generation kintsu_generation_current(void);

/* Ends the generation, and frees each of its blocks in the order of the stream that allocated it,
 * or like kintsu_free if none did. Blocks in pools and managed blocks move to the parent. Refused
 * while a child is open. */
KINTSU_API kintsu_status kintsu_generation_free(kintsu_generation generation);

/* Ends the generation and frees nothing. The survivors are shown to `visit` (which may be NULL),
 * oldest first. They and any open children move to the parent. */
KINTSU_API kintsu_status kintsu_generation_close(kintsu_generation generation, kintsu_visitor visit,
                                                 void *user);

/* Moves a block to the parent of its generation. */
KINTSU_API kintsu_status kintsu_generation_keep(void *ptr);

/* ---- CUDA graphs ---- */

/* A private pool keeps its addresses mapped and reuses them only inside itself, because replays
 * write to them unseen. A replay overwrites whatever was free in the pool when its capture ended,
 * including blocks allocated there since. So graphs that share a pool must not run at the same
 * time, and one graph's replay may overwrite a later graph's results. */
KINTSU_API kintsu_status kintsu_pool_create(int device, kintsu_pool *pool);

/* Call right before cudaStreamBeginCapture on `stream`, and kintsu_capture_end after
 * cudaStreamEndCapture, while the stream still exists. In between, requests on the streams of the
 * pool's device that are in that capture come from the pool, and kintsu does nothing on the device
 * that could break a capture. One that is not announced like this can be broken by any call that
 * allocates, frees or trims, and by the calls on pools.
 *
 * Until the end, no work outside the capture may be queued on the pool's blocks. As in CUDA, no
 * thread may free on the legacy stream while a blocking stream enters the capture.
 *
 * Beginning waits for any kintsu_free in progress. A pool serves one capture at a time. Only its
 * own thread can see into a per-thread stream, so that thread must make the first request. */
KINTSU_API kintsu_status kintsu_capture_begin(kintsu_pool pool, kintsu_stream stream);
KINTSU_API kintsu_status kintsu_capture_end(kintsu_pool pool);

/* Call after the last launch of the pool's graphs; they may still be running. Live blocks in the
 * pool stay valid until they are freed. */
KINTSU_API kintsu_status kintsu_pool_release(kintsu_pool pool);

/* ---- Sleeping ---- */

/* Tags this thread's requests from now on, or with NULL ends that. A pool has the tag of its first
 * request. `previous`, which may be NULL, gets the tag before, in text that lasts for good. A
 * process can have 256 tags of up to 255 bytes. */
KINTSU_API kintsu_status kintsu_set_tag(const char *tag, const char **previous);

enum {
    KINTSU_SLEEP_DISCARD = 1,   /* Keep no contents: they are undefined after the wake. */
    KINTSU_WAKE_KEEP_BACKUP = 2 /* Keep the host's buffer, which makes the next sleep faster. */
};

/* Waits for the devices, copies the tag's blocks to the host, and gives their memory back to the
 * driver. NULL means all memory, tagged or not. The blocks keep their addresses and may be freed,
 * but no work may use them from this call until the wake. Later requests get new memory.
 *
 * KINTSU_ERR_BUSY says why something cannot sleep, and KINTSU_ERR_NO_MEMORY that the host has no
 * room. Nothing has changed then. After any other failure, the message says if some of the memory
 * sleeps. Its contents are safe, and the call can be repeated. */
KINTSU_API kintsu_status kintsu_sleep(const char *tag, uint32_t flags);

/* Brings them back at the same addresses, so graphs that name them stay valid. It trims if that
 * makes the room. After a failure, what has not woken sleeps on, and the call can be repeated. */
KINTSU_API kintsu_status kintsu_wake(const char *tag, uint32_t flags);

/* ---- Pinned host memory ---- */

/* Like cudaMallocHost, but cached, and near the current device. It is aligned to 512 bytes, and all
 * devices can use it. A request waits for the device only if the host is full, or to trade 256 MiB
 * or more of free buffers for one that fits. */
KINTSU_API kintsu_status kintsu_host_malloc(void **ptr, size_t size);

/* Like cudaFreeHost: waits for the current device, and for all that kintsu has used. */
KINTSU_API kintsu_status kintsu_host_free(void *ptr);

/* Does not wait. The block is reused once `stream` has finished all it has been given, so every use
 * must be ordered before this point of `stream`. On a capturing stream, it is held until a trim. */
KINTSU_API kintsu_status kintsu_host_free_async(void *ptr, kintsu_stream stream);

/* Gives the host back each buffer that has no live block, and waits for the devices to do so. */
KINTSU_API kintsu_status kintsu_host_trim(void);

typedef struct kintsu_host_stats {
    uint32_t struct_size;
    uint32_t unused;
    uint64_t reserved;  /* Pinned for these calls. */
    uint64_t requested; /* Live blocks, as asked for. */
    uint64_t pending;   /* Freed, and not yet known to be finished with. */
    uint64_t peak_reserved;
    uint64_t peak_requested;
    uint64_t live_blocks;
    uint64_t allocations; /* This and the next two are totals since the start. */
    uint64_t pins;        /* Of whole buffers. */
    uint64_t unpins;
} kintsu_host_stats;

KINTSU_API kintsu_status kintsu_host_get_stats(kintsu_host_stats *stats);

/* ---- Recording ---- */

/* Writes the blocks that are live, and from now on every event with its call stack, to a file for
 * `kintsu report`. The file is readable at any moment, and after any kind of death. It replaces an
 * older recording, but nothing else: a process gets a name of its own if it is one of several ranks
 * or the file is in use. The options whose names start with `record_` are read now.
 *
 * If writing fails later, the recording ends and says so on standard error. Requests go on. */
KINTSU_API kintsu_status kintsu_recording_start(const char *path);

/* Takes a last snapshot and closes the file, as exit does. Reports a failure that ended the
 * recording early. Does nothing if there is none. */
KINTSU_API kintsu_status kintsu_recording_stop(void);

/* Marks this moment, with each device's balance sheet and the driver's figures. A request that
 * fails for want of memory does so too, and so does the signal in the option record_signal. */
KINTSU_API kintsu_status kintsu_recording_snapshot(void);

/* Marks the end of a step. Without such marks, the ends of generations serve. */
KINTSU_API void kintsu_recording_mark_step(void);

/* Writes the path of this process's latest recording, or "", and returns `text`. */
KINTSU_API const char *kintsu_recording_path(char *text, size_t capacity);

/* ---- Options ---- */

/* The environment variable KINTSU_CONF ("limit=20GiB,max_views=64") is read first, so these calls
 * override it. While it holds a mistake, every call that needs a device reports that mistake. */
KINTSU_API kintsu_status kintsu_set_option(const char *name, const char *value);
KINTSU_API kintsu_status kintsu_get_option(const char *name, uint64_t *value);

/* Sets several options from text in the form of KINTSU_CONF: all of them, or on error none. */
KINTSU_API kintsu_status kintsu_configure(const char *text);

#ifdef __cplusplus
}
#endif

/* Under `nvcc --default-stream per-thread`, stream 0 means the thread's own stream. Only the
 * caller's translation unit knows that, so the translation happens here. */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
static inline kintsu_stream kintsu_own_stream(kintsu_stream stream) {
    return stream ? stream : (kintsu_stream)0x2;
}
static inline kintsu_status kintsu_allocate_per_thread(void **ptr, const kintsu_request *request) {
    if (!request || request->struct_size < 8) return kintsu_allocate(ptr, request);
    kintsu_request own;
    __builtin_memset(&own, 0, sizeof own);
    __builtin_memcpy(&own, request,
                     request->struct_size < sizeof own ? request->struct_size : sizeof own);
    own.struct_size = sizeof own;
    own.stream = kintsu_own_stream(own.stream);
    return kintsu_allocate(ptr, &own);
}
#endif

#ifdef __cplusplus
/* Typed pointers need no cast, as with cudaMalloc. Inlined so that the call site is the user's. */
template <class T>
__attribute__((always_inline)) inline kintsu_status kintsu_malloc(T **ptr, size_t size) {
    return kintsu_malloc((void **)(void *)ptr, size);
}
template <class T>
__attribute__((always_inline)) inline kintsu_status kintsu_malloc_async(T **ptr, size_t size,
                                                                        kintsu_stream stream) {
    return kintsu_malloc_async((void **)(void *)ptr, size, stream);
}
#endif

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define kintsu_allocate(ptr, ...) kintsu_allocate_per_thread(ptr, __VA_ARGS__)
#define kintsu_malloc_async(ptr, size, stream)                                                     \
    kintsu_malloc_async(ptr, size, kintsu_own_stream(stream))
#define kintsu_free_async(ptr, stream) kintsu_free_async(ptr, kintsu_own_stream(stream))
#define kintsu_host_free_async(ptr, stream) kintsu_host_free_async(ptr, kintsu_own_stream(stream))
#define kintsu_record_stream(ptr, stream) kintsu_record_stream(ptr, kintsu_own_stream(stream))
#define kintsu_capture_begin(pool, stream) kintsu_capture_begin(pool, kintsu_own_stream(stream))
#define kintsu_stream_attach(stream) kintsu_stream_attach(kintsu_own_stream(stream))
#endif

#endif
