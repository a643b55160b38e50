// The module's table and the allocator's calls, for a device whose memory is the host's.
#include "cuda/project.cuh"

#include <cstdlib>

extern "C" {
#include "module.h"
}

static constexpr project_kernels kernels = {
    [](int, visit *) -> const char * {
        emulator::reverse_order();
        return nullptr;
    },
    [](const visit *) {},
    [](device_traits *traits) {
        *traits = {0, MULTIPROCESSORS, SHARED_BYTES, false};
        return projection::prepare_kernels(*traits);
    },
    [](void *to, const void *from, size_t bytes) -> const char * {
        std::memcpy(to, from, bytes);
        return nullptr;
    },
    projection::scatter,
    projection::total,
    projection::bundle,
    projection::gather,
    projection::narrow,
    projection::multiply_factors,
    projection::product};

kintsu_status module_symbol(enum module, const char *, const void **symbol) {
    *symbol = &kernels;
    return KINTSU_OK;
}

// Of exactly the size, for AddressSanitizer, and full of NaNs.
kintsu_status kintsu_allocate(void **ptr, const kintsu_request *request) {
    *ptr = std::malloc(request->size);
    if (*ptr) std::memset(*ptr, 0xff, request->size);
    return *ptr ? KINTSU_OK : KINTSU_ERR_NO_MEMORY;
}

kintsu_status kintsu_free(void *ptr) {
    std::free(ptr);
    return KINTSU_OK;
}

kintsu_status kintsu_free_async(void *ptr, kintsu_stream) {
    return kintsu_free(ptr);
}

kintsu_status kintsu_get_stats(int, kintsu_stats *stats) {
    stats->device = 0;
    return KINTSU_OK;
}
