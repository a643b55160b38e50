/* The little of CUDA's driver API that kintsu calls, declared here so that it builds without the
 * toolkit. tests/alloc/driver/test_driver_cuda_api.c holds all of it against cuda.h. */
#ifndef KINTSU_DRIVER_CUDA_API_H
#define KINTSU_DRIVER_CUDA_API_H

#include <kintsu/kintsu.h>

typedef unsigned cuda_result;
typedef unsigned long long cuda_u64; /* Addresses, handles and ids. */
typedef struct CUctx_st *cuda_context;
typedef struct CUevent_st *cuda_event;
struct CUgreenCtx_st;
struct CUgraph_st;
struct CUgraphNode_st;

/* X(our name, CUDA's name, value) */
#define CUDA_CONSTANTS(X)                                                                          \
    X(CUDA_OK, CUDA_SUCCESS, 0)                                                                    \
    X(CUDA_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE, 1)                                             \
    X(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                             \
    X(CUDA_DEINITIALIZED, CUDA_ERROR_DEINITIALIZED, 4)                                             \
    X(CUDA_INVALID_CONTEXT, CUDA_ERROR_INVALID_CONTEXT, 201)                                       \
    X(CUDA_NOT_FOUND, CUDA_ERROR_NOT_FOUND, 500)                                                   \
    X(CUDA_NOT_READY, CUDA_ERROR_NOT_READY, 600)                                                   \
    X(CUDA_PEER_ALREADY_ENABLED, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704)                      \
    X(CUDA_CONTEXT_DESTROYED, CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)                                \
    X(CUDA_NOT_REGISTERED, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713)                             \
    X(CUDA_NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED, 801)                                           \
    X(CUDA_CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901)                        \
    X(CUDA_CAPTURE_IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                              \
    X(CUDA_HAS_HOST_ADDRESSES, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91)    \
    X(CUDA_HAS_VIRTUAL_MEMORY, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)       \
    X(CUDA_HAS_FD_EXPORT, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103)    \
    X(CUDA_HAS_RDMA, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110)             \
    X(CUDA_HAS_FABRIC_EXPORT, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 128)               \
    X(CUDA_HOST_NUMA_NODE, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 134)                                  \
    X(CUDA_EXPORT_FD, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                                 \
    X(CUDA_EXPORT_FABRIC, CU_MEM_HANDLE_TYPE_FABRIC, 8)                                            \
    X(CUDA_FABRIC_HANDLE_BYTES, sizeof(CUmemFabricHandle), 64)                                     \
    X(CUDA_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                               \
    X(CUDA_ON_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE, 1)                                              \
    X(CUDA_ON_HOST, CU_MEM_LOCATION_TYPE_HOST, 2)                                                  \
    X(CUDA_ON_HOST_NODE, CU_MEM_LOCATION_TYPE_HOST_NUMA, 3)                                        \
    X(CUDA_REGISTER_FOR_ALL, CU_MEMHOSTREGISTER_PORTABLE, 1)                                       \
    X(CUDA_REGISTER_FOR_KERNELS, CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                  \
    X(CUDA_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                      \
    X(CUDA_MINIMUM_GRANULARITY, CU_MEM_ALLOC_GRANULARITY_MINIMUM, 0)                               \
    X(CUDA_EVENT_UNTIMED, CU_EVENT_DISABLE_TIMING, 2)                                              \
    X(CUDA_NOT_CAPTURING, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                        \
    X(CUDA_RELAXED_MODE, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                        \
    X(CUDA_LEGACY_STREAM_SYMBOLS, CU_GET_PROC_ADDRESS_LEGACY_STREAM, 1)                            \
    X(CUDA_PER_THREAD_SYMBOLS, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, 2)                   \
    X(CUDA_TEXTURE_ALIGNMENT, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, 14)                           \
    X(CUDA_IPC_HANDLE_BYTES, sizeof(CUipcMemHandle), 64)                                           \
    X(CUDA_DEVICE_MEMORY, CU_MEMORYTYPE_DEVICE, 2)                                                 \
    X(CUDA_POINTER_CONTEXT, CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                       \
    X(CUDA_POINTER_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                      \
    X(CUDA_POINTER_ON_HOST, CU_POINTER_ATTRIBUTE_HOST_POINTER, 4)                                  \
    X(CUDA_POINTER_SYNC_COPIES, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                               \
    X(CUDA_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                   \
    X(CUDA_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                 \
    X(CUDA_POINTER_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)               \
    X(CUDA_POINTER_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                               \
    X(CUDA_POINTER_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                      \
    X(CUDA_POINTER_EXPORT_TYPES, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14)                    \
    X(CUDA_POINTER_POOL, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                                  \
    X(CUDA_POINTER_MAPPING_SIZE, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, 18)                            \
    X(CUDA_POINTER_MAPPING_START, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, 19)                      \
    X(CUDA_POINTER_BLOCK_ID, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, 20)                             \
    X(CUDA_POOL_RESERVED, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 5)                                 \
    X(CUDA_POOL_RESERVED_PEAK, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 6)                               \
    X(CUDA_POOL_USED, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, 7)                                         \
    X(CUDA_POOL_USED_PEAK, CU_MEMPOOL_ATTR_USED_MEM_HIGH, 8)

#define CUDA_DEFINE_CONSTANT(ours, theirs, value) ours = (value),
enum {
    CUDA_CONSTANTS(CUDA_DEFINE_CONSTANT)
};

struct cuda_location {
    unsigned type;
    int id;
};

struct cuda_page_properties {
    unsigned type;
    unsigned export_types;
    struct cuda_location location;
    void *windows_only;
    unsigned char compression;
    unsigned char rdma_capable;
    unsigned short usage;
    unsigned char reserved[4];
};

struct cuda_access {
    struct cuda_location location;
    unsigned flags;
};

/* X(name without "cu", the CUDA version that gave it this signature, parameters...) */
// clang-format off
#define CUDA_FUNCTIONS(X)                                                                          \
    X(Init, 2000, unsigned)                                                                        \
    X(GetErrorName, 6000, cuda_result, const char **)                                              \
    X(GetErrorString, 6000, cuda_result, const char **)                                            \
    X(DeviceGetCount, 2000, int *)                                                                 \
    X(DeviceGet, 2000, int *, int)                                                                 \
    X(DeviceGetAttribute, 2000, int *, unsigned, int)                                              \
    X(DeviceCanAccessPeer, 4000, int *, int, int)                                                  \
    X(DevicePrimaryCtxGetState, 7000, int, unsigned *, int *)                                      \
    X(DevicePrimaryCtxRetain, 7000, cuda_context *, int)                                           \
    X(DevicePrimaryCtxRelease, 11000, int)                                                         \
    X(CtxGetCurrent, 4000, cuda_context *)                                                         \
    X(CtxPushCurrent, 4000, cuda_context)                                                          \
    X(CtxPopCurrent, 4000, cuda_context *)                                                         \
    X(CtxGetDevice, 2000, int *)                                                                   \
    X(CtxGetId, 12000, cuda_context, cuda_u64 *)                                                   \
    X(CtxSynchronize, 2000, void)                                                                  \
    X(CtxRecordEvent, 12050, cuda_context, cuda_event)                                             \
    X(MemGetInfo, 3020, size_t *, size_t *)                                                        \
    X(MemAlloc, 3020, cuda_u64 *, size_t)                                                          \
    X(MemFree, 3020, cuda_u64)                                                                     \
    X(MemAllocHost, 3020, void **, size_t)                                                         \
    X(MemFreeHost, 2000, void *)                                                                   \
    X(MemHostRegister, 6050, void *, size_t, unsigned)                                             \
    X(MemHostUnregister, 4000, void *)                                                             \
    X(MemGetAllocationGranularity, 10020, size_t *, const struct cuda_page_properties *, unsigned) \
    X(MemAddressReserve, 10020, cuda_u64 *, size_t, size_t, cuda_u64, cuda_u64)                    \
    X(MemAddressFree, 10020, cuda_u64, size_t)                                                     \
    X(MemCreate, 10020, cuda_u64 *, size_t, const struct cuda_page_properties *, cuda_u64)         \
    X(MemRelease, 10020, cuda_u64)                                                                 \
    X(MemMap, 10020, cuda_u64, size_t, size_t, cuda_u64, cuda_u64)                                 \
    X(MemUnmap, 10020, cuda_u64, size_t)                                                           \
    X(MemSetAccess, 10020, cuda_u64, size_t, const struct cuda_access *, size_t)                   \
    X(MemcpyDtoD, 3020, cuda_u64, cuda_u64, size_t)                                                \
    X(MemcpyDtoHAsync, 3020, void *, cuda_u64, size_t, kintsu_stream)                              \
    X(MemcpyHtoDAsync, 3020, cuda_u64, const void *, size_t, kintsu_stream)                        \
    X(MemExportToShareableHandle, 10020, void *, cuda_u64, unsigned, cuda_u64)                     \
    X(MemImportFromShareableHandle, 10020, cuda_u64 *, void *, unsigned)                           \
    X(StreamGetCtx, 9020, kintsu_stream, cuda_context *)                                           \
    X(StreamGetGreenCtx, 12040, kintsu_stream, struct CUgreenCtx_st **)                            \
    X(StreamGetId, 12000, kintsu_stream, cuda_u64 *)                                               \
    X(StreamIsCapturing, 10000, kintsu_stream, unsigned *)                                         \
    X(StreamGetCaptureInfo, 11030, kintsu_stream, unsigned *, uint64_t *, struct CUgraph_st **,    \
      struct CUgraphNode_st *const **, size_t *)                                                   \
    X(StreamQuery, 2000, kintsu_stream)                                                            \
    X(ThreadExchangeStreamCaptureMode, 10010, unsigned *)                                          \
    X(EventCreate, 2000, cuda_event *, unsigned)                                                   \
    X(EventDestroy, 4000, cuda_event)                                                              \
    X(EventRecord, 2000, cuda_event, kintsu_stream)                                                \
    X(EventQuery, 2000, cuda_event)
// clang-format on

/* Functions that are newer than this may be NULL. */
#define CUDA_OLDEST_VERSION 12000

#define CUDA_DEFINE_FUNCTION(name, version, ...) cuda_result (*name)(__VA_ARGS__);
struct cuda_api {
    CUDA_FUNCTIONS(CUDA_DEFINE_FUNCTION)
};

/* Filled by cuda_api_load, and constant from then on. */
extern struct cuda_api libcuda;

/* Call once, with driver_cuda_guest_entry. On failure, writes what is missing into `problem`. */
bool cuda_api_load(void *(*find_as_guest)(void), char *problem, size_t capacity);

struct cuda_error_text {
    char text[200];
};

/* "cuMemMap failed: CUDA_ERROR_INVALID_VALUE (1, invalid argument)". */
__attribute__((cold)) struct cuda_error_text cuda_describe(const char *call, cuda_result result);

/* Sets the error message. */
__attribute__((cold)) void cuda_report(const char *call, cuda_result result);

static inline kintsu_status cuda_check(const char *call, cuda_result result) {
    if (__builtin_expect(result == CUDA_OK, 1)) return KINTSU_OK;
    cuda_report(call, result);
    return result == CUDA_OUT_OF_MEMORY ? KINTSU_ERR_NO_MEMORY : KINTSU_ERR_DRIVER;
}

/* `CUDA_CALL(MemUnmap, addr, bytes)` gives a status, and a message that names the call. */
#define CUDA_CALL(name, ...) cuda_check("cu" #name, libcuda.name(__VA_ARGS__))

#endif
