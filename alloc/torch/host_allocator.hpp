// PyTorch's allocator of pinned tensors, over the core's pinned heap.
//
// PyTorch's own stays alive behind it. That one serves captures, pools and its own history, under
// its own rules, and whatever the core cannot serve.
#pragma once

#include "streams.hpp"
#include "torch_stats.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

namespace kintsu {

class HostAllocator final : public at::HostAllocator {
  public:
    // Never destroyed, like the adapter. A later release may have virtual functions that this class
    // does not pass on, so there PyTorch keeps its own.
    static void install() {
        at::HostAllocator *native = at::getHostAllocator(at::kCUDA);
        if (!native || TORCH_SINCE(17)) return;
        instance_ = new HostAllocator(native);
        at::setHostAllocator(at::kCUDA, instance_, UINT8_MAX);
    }

    at::DataPtr allocate(size_t size) override {
        void *ptr = nullptr;
        if (!size || !may_serve() ||
            kintsu_framework_host_allocate(&ptr, size, pinning_device()) != KINTSU_OK)
            return native_->allocate(size);
        count();
        return {ptr, ptr, free_block, at::kCPU};
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        native_->copy_data(to, from, size);
    }

    // A tensor that only wraps another's memory has no context of ours.
    bool record_event(void *ptr, void *context, c10::Stream stream) override {
        kintsu_device_stream where = where_of(c10::cuda::CUDAStream(stream));
        kintsu_status status = kintsu_framework_host_record_stream(context, &where);
        if (status == KINTSU_ERR_POINTER) status = kintsu_framework_host_record_stream(ptr, &where);
        if (status == KINTSU_ERR_POINTER) return native_->record_event(ptr, context, stream);
        check(status);
        return true;
    }

    void empty_cache() override {
        native_->empty_cache();
        check(kintsu_host_trim());
        count();
    }

    at::HostStats get_stats() override {
        at::HostStats all = native_->get_stats();
#if TORCH_SINCE(10)
        std::array theirs{&all.active_requests, &all.active_bytes, &all.allocations,
                          &all.allocated_bytes};
#else
        std::array theirs{&all.allocation, &all.allocated_bytes, &all.segment, &all.reserved_bytes};
#endif
        std::lock_guard lock(mutex_);
        for (size_t i = 0; i < stats_.size(); i++)
            add_stat(*theirs[i], stats_[i]);
        all.num_host_alloc += stats_[buffers].allocated;
        all.num_host_free += stats_[buffers].freed;
        return all;
    }

    void reset_accumulated_stats() override {
        native_->reset_accumulated_stats();
        std::lock_guard lock(mutex_);
        for (Stat &stat : stats_)
            stat.reset_accumulated();
    }

    void reset_peak_stats() override {
        native_->reset_peak_stats();
        std::lock_guard lock(mutex_);
        for (Stat &stat : stats_)
            stat.reset_peak();
    }

#if TORCH_SINCE(11)
    void begin_allocate_to_pool(PoolId pool, std::function<bool(c10::Stream)> filter) override {
        native_->begin_allocate_to_pool(pool, std::move(filter));
        scopes_++;
    }

    void end_allocate_to_pool(PoolId pool) override {
        native_->end_allocate_to_pool(pool);
        scopes_--;
    }

    void release_pool(PoolId pool) override {
        native_->release_pool(pool);
    }
#endif

#if TORCH_SINCE(14)
    void record_history(bool enabled, theirs::CreateContextFn recorder, size_t max_entries,
                        theirs::RecordContext when, bool clear) override {
        native_->record_history(enabled, recorder, max_entries, when, clear);
    }

    bool is_history_enabled() const override {
        return native_->is_history_enabled();
    }

    std::vector<at::HostSegmentInfo> get_segments() override {
        return native_->get_segments();
    }

    std::vector<TraceEntry> get_traces() override {
        return native_->get_traces();
    }

    void record_external_register(void *ptr, size_t size) override {
        native_->record_external_register(ptr, size);
    }

    void record_external_unregister(void *ptr) override {
        native_->record_external_unregister(ptr);
    }
#endif

#if TORCH_SINCE(16)
    void create_pool(PoolId pool) override {
        native_->create_pool(pool);
    }

    void begin_allocate_current_thread_to_pool(PoolId pool) override {
        native_->begin_allocate_current_thread_to_pool(pool);
        scopes_++;
    }

    void end_allocate_current_thread_to_pool(PoolId pool) override {
        native_->end_allocate_current_thread_to_pool(pool);
        scopes_--;
    }

    int get_pool_use_count(PoolId pool) override {
        return native_->get_pool_use_count(pool);
    }

    bool retain_pool(PoolId pool) override {
        return native_->retain_pool(pool);
    }

    bool is_host_mem_pool(PoolId pool) override {
        return native_->is_host_mem_pool(pool);
    }
#endif

  private:
    static constexpr size_t buffers = 2; // In `stats_`.

    explicit HostAllocator(at::HostAllocator *native) : native_(native) {
    }

    // As PyTorch chooses, so that no rank gets a context on device 0.
    static int pinning_device() {
        return c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
    }

    bool may_serve() const {
        uint64_t is_on = 0;
#if TORCH_SINCE(14)
        if (is_history_enabled()) return false;
#endif
        return !scopes_ && kintsu_get_option("pinned_heap", &is_on) == KINTSU_OK && is_on &&
               !may_be_capturing();
    }

    // On the legacy stream, asking fails while another library captures a blocking one.
    static bool may_be_capturing() {
        if (!c10::cuda::hasPrimaryContext(c10::cuda::current_device())) return false;
        cudaStreamCaptureStatus status{};
        if (cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(), &status) == cudaSuccess)
            return status != cudaStreamCaptureStatusNone;
        (void)cudaGetLastError();
        return true;
    }

    static void free_block(void *ptr) {
        kintsu_framework_host_free(ptr);
        instance_->count();
    }

    void count() {
        kintsu_host_stats now{};
        now.struct_size = sizeof now;
        // A forked child may have inherited the lock from a thread that it does not have.
        if (kintsu_free(nullptr) != KINTSU_OK) return;
        std::lock_guard lock(mutex_);
        if (kintsu_host_get_stats(&now) != KINTSU_OK) return;
        std::array values{now.live_blocks, now.requested, now.pins - now.unpins, now.reserved};
        for (size_t i = 0; i < stats_.size(); i++)
            set_stat(stats_[i], values[i]);
    }

    static inline HostAllocator *instance_;
    at::HostAllocator *const native_;
    std::atomic<int> scopes_{0};
    std::mutex mutex_;
    std::array<Stat, 4> stats_; // Blocks, their bytes, buffers, and theirs.
};

} // namespace kintsu
