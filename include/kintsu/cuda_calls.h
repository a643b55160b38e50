/* What <kintsu/cuda_compat.h> calls. Include that header, not this one.
 *
 * A program may link the CUDA runtime statically, and each copy has its own last error. So the
 * caller lends the library the functions of its own copy. Results are cudaError_t values. */
#ifndef KINTSU_CUDA_CALLS_H
#define KINTSU_CUDA_CALLS_H

#include "kintsu.h"

#ifdef __cplusplus
extern "C" {
#endif

struct CUmemPoolHandle_st;

/* The runtime's functions of the same names. A later release may add some at the end. */
typedef struct kintsu_cuda {
    uint32_t struct_size;
    unsigned (*get_last_error)(void);
    unsigned (*get_device)(int *device);
    unsigned (*set_device)(int device);
    unsigned (*device_synchronize)(void);
    unsigned (*device_reset)(void);
    unsigned (*device_enable_peer_access)(int peer, unsigned flags);
    unsigned (*device_get_mem_pool)(struct CUmemPoolHandle_st **pool, int device);
    unsigned (*device_get_default_mem_pool)(struct CUmemPoolHandle_st **pool, int device);
    unsigned (*stream_synchronize)(kintsu_stream stream);
    unsigned (*stream_is_capturing)(kintsu_stream stream, unsigned *status);
    unsigned (*thread_exchange_stream_capture_mode)(unsigned *mode);
    unsigned (*mem_get_info)(size_t *free_bytes, size_t *total_bytes);
    unsigned (*malloc_plain)(void **ptr, size_t size);
    unsigned (*malloc_pitch)(void **ptr, size_t *pitch, size_t width, size_t height);
    unsigned (*malloc_async)(void **ptr, size_t size, kintsu_stream stream);
    unsigned (*free_plain)(void *ptr);
    unsigned (*free_async)(void *ptr, kintsu_stream stream);
} kintsu_cuda;

/* These stand in for the runtime's. `file` is copied, and may be NULL. No stream is NULL. */
KINTSU_API unsigned kintsu_cuda_malloc(const kintsu_cuda *cuda, void **ptr, size_t size,
                                       const char *file, int line);
KINTSU_API unsigned kintsu_cuda_malloc_pitch(const kintsu_cuda *cuda, void **ptr, size_t *pitch,
                                             size_t width, size_t height, const char *file,
                                             int line);
KINTSU_API unsigned kintsu_cuda_malloc_async(const kintsu_cuda *cuda, void **ptr, size_t size,
                                             kintsu_stream stream, const char *file, int line);
KINTSU_API unsigned kintsu_cuda_free(const kintsu_cuda *cuda, void *ptr);
KINTSU_API unsigned kintsu_cuda_free_async(const kintsu_cuda *cuda, void *ptr,
                                           kintsu_stream stream);
KINTSU_API unsigned kintsu_cuda_mem_get_info(const kintsu_cuda *cuda, size_t *free_bytes,
                                             size_t *total_bytes);
KINTSU_API unsigned kintsu_cuda_device_reset(const kintsu_cuda *cuda);
KINTSU_API unsigned kintsu_cuda_enable_peer_access(const kintsu_cuda *cuda, int peer,
                                                   unsigned flags);

/* After cudaMemPoolSetAccess has opened `pool` to device `peer`. */
KINTSU_API unsigned kintsu_cuda_pool_opened(const kintsu_cuda *cuda,
                                            struct CUmemPoolHandle_st *pool, int peer);

/* The first precedes a call that begins a capture. The second follows it, and follows one that ends
 * a capture, whatever their results. */
KINTSU_API void kintsu_cuda_capture_may_begin(const kintsu_cuda *cuda, kintsu_stream stream);
KINTSU_API void kintsu_cuda_capture_may_have_ended(kintsu_stream stream);

#ifdef __cplusplus
}
#endif

#endif
