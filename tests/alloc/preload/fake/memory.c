/* Virtual memory, and CUDA's own allocations, which each take whole pages. */
#include "fake.h"

#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-*): the declarations are CUDA's. */

struct CUmemPoolHandle_st {
    uint64_t used;
};

struct allocation {
    struct allocation *next;
    uint64_t addr, size, bytes, handle, id;
    int device;
    CUcontext context; /* NULL for one from a pool. */
    CUmemoryPool pool;
    unsigned syncs_copies;
};

static struct allocation *allocations;
static struct CUmemPoolHandle_st default_pool;
static CUmemoryPool current_pool = &default_pool;

static CUresult result_of(kintsu_status status) {
    if (status == KINTSU_ERR_NO_MEMORY || status == KINTSU_ERR_HOST_MEMORY)
        return CUDA_ERROR_OUT_OF_MEMORY;
    return status == KINTSU_OK ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* ---- Virtual memory. A handle holds its device in its lowest bit. ---- */

static int device_at(CUdeviceptr addr) {
    struct sim_place place;
    return sim_translate(sim, (void *)addr, &place) ? place.device : -1;
}

static bool is_on_host(CUdeviceptr addr) {
    struct sim_place place;
    return sim_translate(sim, (void *)addr, &place) && place.on_host;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER_CONTEXT();
    *total = CAPACITY;
    return result_of(driver->free_bytes(sim, context->device, available));
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    GIVE(bytes, PAGE);
}

CUresult cuMemAddressReserve(CUdeviceptr *addr, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER();
    return result_of(
        driver->reserve(sim, 0, bytes, alignment ? alignment : PAGE, (uint64_t *)addr));
}

CUresult cuMemAddressFree(CUdeviceptr addr, size_t bytes) {
    ENTER();
    return result_of(driver->unreserve(sim, 0, addr, bytes));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER();
    uint64_t made;
    bool on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    int device = on_host ? 0 : properties->location.id;
    /* As in a container that may not name a NUMA node. */
    if (properties->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA)
        return CUDA_ERROR_INVALID_VALUE;
    CHECK(result_of(
        driver->create(sim, device, bytes, on_host ? PAGE_ON_HOST : PAGE_ON_DEVICE, &made)));
    GIVE(handle, 2 * made + (uint64_t)device);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER();
    return result_of(driver->release(sim, (int)(handle % 2), handle / 2));
}

CUresult cuMemMap(CUdeviceptr addr, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER();
    return result_of(driver->map(sim, (int)(handle % 2), addr, bytes, handle / 2));
}

CUresult cuMemUnmap(CUdeviceptr addr, size_t bytes) {
    ENTER();
    return result_of(driver->unmap(sim, device_at(addr), addr, bytes));
}

CUresult cuMemSetAccess(CUdeviceptr addr, size_t bytes, const CUmemAccessDesc *grants,
                        size_t count) {
    ENTER();
    uint64_t mask = 0;
    for (size_t i = 0; i < count; i++)
        mask |= UINT64_C(1) << grants[i].location.id;
    return result_of(driver->set_access(sim, device_at(addr), addr, bytes, mask));
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER();
    return result_of(driver->export_page(sim, (int)(handle % 2), handle / 2, fd));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type) {
    ENTER();
    uint64_t made;
    CHECK(result_of(driver->import_page(sim, 0, (int)(intptr_t)fd, PAGE, &made)));
    GIVE(handle, 2 * made);
}

/* ---- CUDA's own allocations ---- */

static void grant(const struct allocation *made) {
    uint64_t mask = UINT64_C(1) << made->device | (made->context ? made->context->peer_mask : 0);
    (void)driver->set_access(sim, made->device, made->addr, made->bytes, mask);
}

static CUresult allocate(CUdeviceptr *addr, size_t size, CUcontext context, CUmemoryPool pool) {
    static uint64_t last_id;
    if (!addr) return CUDA_ERROR_INVALID_VALUE;
    *addr = 0;
    CHECK(fake_unsafe_call());
    if (!size) return pool ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    if (size > CAPACITY) return CUDA_ERROR_OUT_OF_MEMORY;
    struct allocation made = {allocations,
                              .size = size,
                              .bytes = (size + PAGE - 1) / PAGE * PAGE,
                              .id = ++last_id,
                              .device = context->device,
                              .context = pool ? NULL : context,
                              .pool = pool,
                              .syncs_copies = 1};
    CHECK(result_of(driver->create(sim, made.device, made.bytes, PAGE_ON_DEVICE, &made.handle)));
    (void)driver->reserve(sim, 0, made.bytes, PAGE, &made.addr);
    (void)driver->map(sim, made.device, made.addr, made.bytes, made.handle);
    grant(&made);
    if (pool) pool->used += size;
    allocations = memcpy(malloc(sizeof made), &made, sizeof made);
    GIVE(addr, made.addr);
}

static struct allocation **holding(CUdeviceptr addr) {
    struct allocation **link = &allocations;
    while (*link && addr - (*link)->addr >= (*link)->size)
        link = &(*link)->next;
    return link;
}

/* Work may still be using it, so a pool keeps the pages for good. */
static void release(struct allocation **link, bool keeps_pages) {
    struct allocation *ended = *link;
    *link = ended->next;
    if (ended->pool) ended->pool->used -= ended->size;
    if (!keeps_pages) {
        (void)driver->unmap(sim, ended->device, ended->addr, ended->bytes);
        (void)driver->release(sim, ended->device, ended->handle);
        (void)driver->unreserve(sim, 0, ended->addr, ended->bytes);
    }
    free(ended);
}

void fake_free_all(CUcontext context) {
    for (struct allocation **link = &allocations; *link;) {
        if ((*link)->context == context)
            release(link, false);
        else
            link = &(*link)->next;
    }
}

void fake_open_to_peers(CUcontext context) {
    for (const struct allocation *each = allocations; each; each = each->next)
        if (each->context == context) grant(each);
}

CUresult cuMemAlloc(CUdeviceptr *addr, size_t size) {
    ENTER_CONTEXT();
    return allocate(addr, size, context, NULL);
}

CUresult cuMemAllocPitch(CUdeviceptr *addr, size_t *pitch, size_t width, size_t height,
                         unsigned element_bytes) {
    if (element_bytes < 4) return CUDA_ERROR_INVALID_VALUE;
    *pitch = (width + 511) / 512 * 512;
    return cuMemAlloc(addr, *pitch * height);
}

CUresult cuMemFree(CUdeviceptr addr) {
    ENTER();
    if (!addr) return CUDA_SUCCESS;
    struct allocation **link = holding(addr);
    if (!*link || (*link)->addr != addr) return CUDA_ERROR_INVALID_VALUE;
    CUcontext context = (*link)->context;
    CHECK(context ? context->sticky : CUDA_SUCCESS);
    CHECK(fake_unsafe_call());
    if (context) fake_wait_for(context);
    if (context && context->peer_mask) sim_finish_all(sim);
    release(link, !context);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **ptr, size_t size) {
    ENTER_CONTEXT();
    GIVE(ptr, malloc(size));
}

CUresult cuMemFreeHost(void *ptr) {
    ENTER_CONTEXT();
    CHECK(fake_unsafe_call());
    fake_wait_for(context);
    free(ptr);
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *ptr, size_t size, unsigned flags) {
    ENTER_CONTEXT();
    return fake_unsafe_call();
}

CUresult cuMemHostUnregister(void *ptr) {
    return cuMemFreeHost(NULL);
}

/* ---- Pools ---- */

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *addr, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
    ENTER();
    CHECK(fake_stream(&stream));
    if (!stream->capture) return allocate(addr, size, stream->context, pool);
    GIVE(addr, PAGE * ++stream->nodes);
}

CUresult cuMemAllocAsync(CUdeviceptr *addr, size_t size, CUstream stream) {
    return cuMemAllocFromPoolAsync(addr, size, current_pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr addr, CUstream stream) {
    ENTER();
    CHECK(fake_stream(&stream));
    if (!addr) return CUDA_SUCCESS;
    if (stream->capture && addr <= PAGE * stream->nodes) GIVE(&stream->nodes, stream->nodes + 1);
    struct allocation **link = holding(addr);
    if (stream->capture || !*link || (*link)->addr != addr) return CUDA_ERROR_INVALID_VALUE;
    CHECK(fake_unsafe_call());
    release(link, true);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *addr, size_t size, CUstream stream) {
    return cuMemAllocAsync(addr, size, stream ? stream : CU_STREAM_PER_THREAD);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr addr, CUstream stream) {
    return cuMemFreeAsync(addr, stream ? stream : CU_STREAM_PER_THREAD);
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    GIVE(pool, calloc(1, sizeof **pool));
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    GIVE(pool, device ? NULL : &default_pool);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    GIVE(pool, current_pool);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
    GIVE(&current_pool, pool);
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    GIVE((uint64_t *)value, pool->used);
}

/* ---- Pointers. Mapped pages are in no context, and count as one allocation each. ---- */

static bool describe(CUdeviceptr addr, struct allocation *found) {
    const struct allocation *own = *holding(addr);
    *found = own ? *own : (struct allocation){.addr = addr / PAGE * PAGE, .size = PAGE};
    found->device = device_at(addr);
    for (own = own ? NULL : allocations; own; own = own->next)
        if (addr - own->addr < own->bytes) return false;
    return found->device >= 0;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr addr) {
    ENTER_CONTEXT();
    struct allocation found;
    if (!describe(addr, &found)) return CUDA_ERROR_NOT_FOUND;
    *base = found.addr;
    GIVE(size, found.size);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr addr) {
    ENTER();
    struct allocation found;
    if (!describe(addr, &found)) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        GIVE((CUcontext *)value, found.context);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        GIVE((CUmemoryPool *)value, found.pool);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        GIVE((uint64_t *)value, found.addr);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        GIVE((uint64_t *)value, found.size);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        GIVE((uint64_t *)value, found.id);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        GIVE((uint64_t *)value, !found.id);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        GIVE((unsigned *)value, found.context != NULL);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        GIVE((unsigned *)value, found.syncs_copies);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        GIVE((int *)value, found.device);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        GIVE((unsigned *)value, is_on_host(addr) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr addr) {
    for (unsigned i = 0; i < count; i++)
        if (cuPointerGetAttribute(values[i], attributes[i], addr)) *(unsigned *)values[i] = 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr addr) {
    ENTER();
    if (!*holding(addr)) return CUDA_ERROR_NOT_SUPPORTED;
    GIVE(&(*holding(addr))->syncs_copies, *(const unsigned *)value);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr) {
    ENTER();
    return *holding((CUdeviceptr)addr) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* It shares nothing of its own. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr addr) {
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *addr, CUipcMemHandle handle, unsigned flags) {
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr addr) {
    return CUDA_ERROR_INVALID_VALUE;
}

/* ---- Copies ---- */

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, size_t bytes) {
    ENTER();
    if (to_context->device != device_at(to) || from_context->device != device_at(from))
        return CUDA_ERROR_INVALID_VALUE;
    memmove((void *)to, (void *)from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    ENTER_CONTEXT();
    memmove(to, (void *)from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyDtoH(to, from, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return cuMemcpyDtoH((void *)to, (CUdeviceptr)from, bytes);
}

/* Between two devices, it takes only its own allocations. */
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    ENTER();
    if (device_at(to) != device_at(from) && !(*holding(to) && *holding(from)))
        return CUDA_ERROR_INVALID_VALUE;
    return cuMemcpyDtoH((void *)to, from, bytes);
}

/* NOLINTEND(misc-unused-parameters,readability-*) */
