// PyTorch's caching allocator, called with no Python and no tensors in the way. run.py compiles
// this against the installed PyTorch, whose C++ interface changes from one version to the next.
#include "contender.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include <cstdio>
#include <string>
#include <vector>

// libtorch_cuda normally installs this hook, which no header declares.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*query)(DeviceIndex));
}

namespace {

namespace cache = c10::cuda::CUDACachingAllocator;

thread_local std::string error;

template <class Action> bool attempt(Action action) {
    try {
        action();
        return true;
    } catch (const std::exception &failure) {
        error = failure.what();
        return false;
    }
}

const char *last_error() {
    return error.c_str();
}

void *allocate(size_t size, kintsu_stream stream) {
    void *ptr = nullptr;
    attempt([&] { ptr = cache::raw_alloc_with_stream(size, stream); });
    return ptr;
}

bool release(void *ptr, kintsu_stream) {
    return attempt([&] { cache::raw_delete(ptr); });
}

// Each stream has two pools. The large one gets a single segment, which any request can split.
void warm(kintsu_stream stream, headroom room) {
    std::vector<void *> blocks;
    if (room.large_bytes) blocks.push_back(cache::raw_alloc_with_stream(room.large_bytes, stream));
    for (uint64_t bytes = 0; bytes < room.small_bytes; bytes += SMALL_REQUEST_BYTES)
        blocks.push_back(cache::raw_alloc_with_stream(SMALL_REQUEST_BYTES, stream));
    for (void *block : blocks)
        cache::raw_delete(block);
}

bool reserve(const kintsu_stream *streams, unsigned count, headroom each) {
    return attempt([&] {
        for (unsigned i = 0; i < count; i++)
            warm(streams[i], each);
    });
}

bool record_stream(void *ptr, kintsu_stream stream) {
    // PyTorch ignores a DataPtr that does not carry its own deleter.
    c10::DataPtr borrowed(ptr, ptr, cache::get()->raw_deleter(), c10::Device(c10::kCUDA, 0));
    bool recorded = attempt(
        [&] { cache::recordStream(borrowed, c10::cuda::getStreamFromExternal(stream, 0)); });
    borrowed.release_context();
    return recorded;
}

bool empty() {
    return attempt([] {
        cache::emptyCache();
        cache::resetPeakStats(0);
    });
}

uint64_t peak_reserved_bytes() {
    auto all_pools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return static_cast<uint64_t>(cache::getDeviceStats(0).reserved_bytes[all_pools].peak);
}

// A setting that PyTorch ignored would put the wrong name on a row.
void expect_mode(bool expandable) {
    void *probe = cache::raw_alloc(1);
    bool found = cache::snapshot().segments.at(0).is_expandable;
    cache::raw_delete(probe);
    cache::emptyCache();
    TORCH_CHECK(found == expandable, "PyTorch's segments are not of the kind asked for");
}

} // namespace

const contender *contender_torch_open(bool expandable) {
    static const contender torch = {
        .allocate = allocate,
        .release = release,
        .last_error = last_error,
        .adopt = nullptr,
        .reserve = reserve,
        .record_stream = record_stream,
        .empty = empty,
        .peak_reserved_bytes = peak_reserved_bytes,
        .frees_on_any_stream = false,
    };
    bool started = attempt([&] {
        c10::cuda::_internal::setHasPrimaryContext(
            [](c10::DeviceIndex device) { return device == 0; });
        cache::init(c10::cuda::device_count());
        expect_mode(expandable);
    });
    if (!started) std::fprintf(stderr, "%s\n", last_error());
    return started ? &torch : nullptr;
}
