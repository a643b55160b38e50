// The full route: PyTorch's CUDAAllocator over the core. Its virtual table changes with each
// release, so alloc/python/kintsu/build.py compiles this file against one PyTorch.
//
// PyTorch's allocator stays alive behind it, and serves what is not kintsu's memory by nature: a
// MemPool with an allocator of its own or one that must not be split, memory from a process without
// kintsu, the regions that torch_memory_saver itself pauses, and all requests while caching is off.
// It hears of every pool, so that it routes alike.
#include "capacity.hpp"
#include "host_allocator.hpp"
#include "mover.hpp"
#include "snapshot.hpp"
#include "streams.hpp"
#include "workspaces.hpp"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <dlfcn.h>

namespace kintsu {
namespace {

using c10::DeviceIndex;
using theirs::RecordContext;

void free_block(void *ptr);

std::atomic<Mover *> attached_mover;

c10::DataPtr own(void *ptr, DeviceIndex device) {
    return {ptr, ptr, free_block, c10::Device(c10::kCUDA, device)};
}

// Asking CUDA takes about a quarter as long as a whole request.
DeviceIndex current_device() {
    static const bool is_only_one = c10::cuda::device_count() == 1;
    return is_only_one ? DeviceIndex{0} : c10::cuda::current_device();
}

// torch_memory_saver can pause only what reaches its own cudaMalloc, which it preloads.
bool is_in_memory_saver_region() {
    static const auto ask =
        reinterpret_cast<bool (*)()>(dlsym(RTLD_DEFAULT, "tms_get_interesting_region"));
    return ask && ask();
}

struct Checkpoint : theirs::AllocatorState {
    PoolId pool;
    std::vector<Traced> blocks;
};

thread_local std::vector<std::string> compile_contexts;

class Adapter final : public theirs::CUDAAllocator {
  public:
    explicit Adapter(CUDAAllocator *native)
        : native_(native), native_deleter_(native->raw_deleter()) {
    }

    // A failure can only lose an entry of the history, and must not unwind through the core.
    static void observe(const kintsu_piece *piece, void *self) {
        try {
            static_cast<Adapter *>(self)->device(piece->device).torch_stats.note(*piece);
        } catch (const std::exception &error) {
            (void)std::fprintf(stderr, "kintsu: cannot record an event: %s\n", error.what());
        }
    }

    static bool count_block(int index, uint64_t size, uint64_t requested, bool is_born,
                            void *self) {
        Device &dev = static_cast<Adapter *>(self)->devices_[static_cast<size_t>(index)];
        return dev.torch_stats.count_block(size, requested, is_born);
    }

    std::string name() override {
        return "kintsu";
    }

    void init(int device_count) override {
        native_->init(device_count);
    }

    bool initialized() override {
        return native_->initialized();
    }

    void enable(bool value) override {
        native_->enable(value);
    }

    bool isEnabled() const override {
        return native_->isEnabled();
    }

    // ---- Blocks ----

    c10::DataPtr allocate(size_t size) override {
        WorkspaceGuard guard(__builtin_return_address(0));
        DeviceIndex index = current_device();
        return own(take(size, where_of(c10::cuda::getCurrentCUDAStream(index))), index);
    }

    void *raw_alloc(size_t size) override {
        return take(size, where_of(c10::cuda::getCurrentCUDAStream()));
    }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return take(size, {stream, c10::cuda::current_device(), false});
    }

    c10::DeleterFnPtr raw_deleter() const override {
        return free_block;
    }

    void raw_delete(void *ptr) override {
        if (!ptr) return;
        if (Mover *mover = attached_mover) mover->note_free(ptr);
        kintsu_status status;
        {
            Noted noted(*this, RecordContext::ALL);
            status = kintsu_framework_free(ptr);
        }
        if (status == KINTSU_ERR_POINTER) return give_to_native(ptr);
        if (status != KINTSU_OK) {
            TORCH_WARN("kintsu cannot free a block: ", kintsu_last_error());
        }
        if (const auto *sanitizer = c10::impl::GPUTrace::get_trace())
            (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(ptr));
    }

    void copy_data(void *to, const void *from, size_t count) const override {
        native_->copy_data(to, from, count);
    }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        if (!data.get() || data.get_deleter() != free_block) return;
        kintsu_device_stream where = where_of(stream);
        kintsu_status status = kintsu_framework_record_stream(data.get_context(), &where);
        if (status != KINTSU_ERR_POINTER) return check(status);
        if (std::lock_guard lock(mutex_); uncached_.count(data.get())) return;
        // It insists on its own deleter, which must not run here.
        auto disown = [](c10::DataPtr *alias) { (void)alias->release_context(); };
        c10::DataPtr alias(data.get(), data.get(), native_deleter_, data.device());
        std::unique_ptr<c10::DataPtr, decltype(disown)> guard(&alias, disown);
        native_->recordStream(alias, stream);
    }

    void *getBaseAllocation(void *ptr, size_t *size) override {
        kintsu_range block{};
        block.struct_size = sizeof block;
        if (kintsu_lookup(ptr, &block) != KINTSU_OK) return native_->getBaseAllocation(ptr, size);
        if (size) *size = block.rounded_size;
        return block.base;
    }

    // ---- Capacity ----

    double getMemoryFraction(DeviceIndex index) override {
        return native_->getMemoryFraction(index);
    }

    void setMemoryFraction(double fraction, DeviceIndex index) override {
        native_->setMemoryFraction(fraction, index);
        set_fraction(index, fraction);
        device(index).has_fraction = true;
    }

    void emptyCache(PoolId pool) override {
        Noted noted(*this, RecordContext::ALL);
        for_each_open_device([&](int index) {
            auto stream = c10::cuda::getCurrentCUDAStream(static_cast<DeviceIndex>(index));
            // As in PyTorch, a capture keeps what it has freed so far.
            if (pool != PoolId{})
                check(kintsu_framework_trim_pool(index, name_of(pool)));
            else if (!device(index).routes.is_captured(stream.stream()))
                check(kintsu_trim(index, 0, nullptr));
        });
        // Older releases refuse while any request is being routed, even if they hold nothing.
        if (native_holds_memory_ || !any_scope()) native_->emptyCache(pool);
    }

    // cuDNN's benchmark asks how large a workspace it may try.
    void cacheInfo(DeviceIndex index, size_t *largest) override {
        check(kintsu_reserve(index, 0));
        kintsu_stats stats = stats_of(index);
        kintsu_spare spare = kintsu_framework_spare(index);
        uint64_t room = stats.device_free - std::min(stats.device_free, spare.headroom);
        if (stats.limit)
            room = std::min(room, stats.limit - std::min(stats.limit, stats.now.reserved));
        *largest = std::max<size_t>(*largest, spare.in_whole_pages + (*largest ? 0 : room));
    }

    void attachOutOfMemoryObserver(theirs::OutOfMemoryObserver observer) override {
        std::lock_guard lock(mutex_);
        oom_observers_.push_back(std::move(observer));
    }

#if TORCH_SINCE(10)
    std::vector<theirs::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
        return native_->getExpandableSegmentSizes(index);
    }
#endif

#if TORCH_SINCE(12)
    void attachOomRejectionObserver(theirs::OomRejectionObserver observer) override {
        native_->attachOomRejectionObserver(std::move(observer));
    }
#endif

    // ---- Statistics ----

    DeviceStats getDeviceStats(DeviceIndex index) override {
        DeviceStats all = native_->getDeviceStats(index);
        DeviceStats ours = device(index).torch_stats.read_stats(index);
        for (auto member : all_stat_arrays) {
            for (size_t i = 0; i < (all.*member).size(); i++)
                add_stat((all.*member)[i], (ours.*member)[i]);
        }
        all.num_ooms = ours.num_ooms;
        all.num_alloc_retries += ours.num_alloc_retries;
        all.num_device_alloc += ours.num_device_alloc;
        all.num_device_free += ours.num_device_free;
#if TORCH_SINCE(13)
        for (const auto &pool : ours.reserved_bytes_by_private_pools)
            all.reserved_bytes_by_private_pools[pool.first] = pool.second;
#endif
        return all;
    }

    void resetAccumulatedStats(DeviceIndex index) override {
        native_->resetAccumulatedStats(index);
        device(index).torch_stats.reset_accumulated(index);
    }

    void resetPeakStats(DeviceIndex index) override {
        native_->resetPeakStats(index);
        device(index).torch_stats.reset_peaks(index);
        check(kintsu_reset_peaks(index));
    }

    // ---- History ----

#if TORCH_SINCE(11)
    void recordHistory(bool enabled, theirs::CreateContextFn recorder, size_t max_entries,
                       RecordContext when, bool clear,
                       const std::vector<std::string> &skipped_actions) override {
        native_->recordHistory(enabled, recorder, max_entries, when, clear, skipped_actions);
        uint32_t skipped = 0;
        for (const std::string &action : skipped_actions)
            skipped |= 1U << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
        set_recording(enabled, recorder, max_entries, when, clear, skipped);
    }

    theirs::SnapshotInfo snapshot(PoolId pool, bool with_history) override {
        return complete(native_->snapshot(pool, with_history), pool, with_history);
    }
#else
    void recordHistory(bool enabled, theirs::CreateContextFn recorder, size_t max_entries,
                       RecordContext when, bool clear) override {
        native_->recordHistory(enabled, recorder, max_entries, when, clear);
        set_recording(enabled, recorder, max_entries, when, clear, 0);
    }

    theirs::SnapshotInfo snapshot(PoolId pool) override {
        return complete(native_->snapshot(pool), pool, true);
    }
#endif

    bool isHistoryEnabled() override {
        return recording_;
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &pairs) override {
        native_->recordAnnotation(pairs);
    }

    void pushCompileContext(std::string &context) override {
        if (recording_) compile_contexts.push_back(context);
        native_->pushCompileContext(context);
    }

    void popCompileContext() override {
        if (!compile_contexts.empty()) compile_contexts.pop_back();
        native_->popCompileContext();
    }

    void attachAllocatorTraceTracker(theirs::AllocatorTraceTracker tracker) override {
        const char *variable = kintsu_framework_unsafe_variable();
        TORCH_CHECK(!variable, "kintsu: ", variable,
                    " would leave NCCL with memory that has been given back. Unset it, or set it "
                    "before kintsu is installed, which then switches it off");
        native_->attachAllocatorTraceTracker(tracker);
        for (Device &each : devices_)
            each.torch_stats.add_tracker(tracker);
    }

#if TORCH_SINCE(10)
    void setUserMetadata(const std::string &metadata) override {
        native_->setUserMetadata(metadata);
    }

    std::string getUserMetadata() override {
        return native_->getUserMetadata();
    }
#endif

#if TORCH_SINCE(12)
    Context getContextForPointer(const void *ptr) override {
        kintsu_range block{};
        block.struct_size = sizeof block;
        if (kintsu_lookup(ptr, &block) != KINTSU_OK) return native_->getContextForPointer(ptr);
        return device(block.device).torch_stats.context_of(address_of(block.base));
    }
#endif

#if TORCH_SINCE(14)
    bool supportsUserMetadata() override {
        return true;
    }

    void annotateMemory(const void *ptr, const std::string &metadata) override {
        kintsu_range block{};
        block.struct_size = sizeof block;
        if (kintsu_lookup(ptr, &block) != KINTSU_OK || block.base != ptr)
            return native_->annotateMemory(ptr, metadata);
        Noted noted(*this, RecordContext::ALLOC);
        if (!noted.occasion) return;
        noted.occasion->user_metadata = metadata;
        TorchStats &torch_stats = device(block.device).torch_stats;
        walk(block.device, [&](const kintsu_piece &piece) {
            if (piece.kind == KINTSU_PIECE_LIVE && piece.address == address_of(ptr))
                torch_stats.record(TraceEntry::ANNOTATE, piece);
        });
    }
#endif

    // ---- Pools ----

    void beginAllocateToPool(DeviceIndex index, PoolId pool, StreamFilter filter) override {
        native_->beginAllocateToPool(index, pool, filter);
        bool captures = device(index).routes.begin(index, pool, std::move(filter));
        if (Mover *mover = attached_mover; mover && captures) mover->note_capture_begin(index);
    }

    void endAllocateToPool(DeviceIndex index, PoolId pool) override {
        native_->endAllocateToPool(index, pool);
        bool captures = device(index).routes.end(index, pool);
        if (Mover *mover = attached_mover; mover && captures) mover->note_capture_end(index);
    }

    void releasePool(DeviceIndex index, PoolId pool) override {
        native_->releasePool(index, pool);
        device(index).routes.release(index, pool);
    }

    int getPoolUseCount(DeviceIndex index, PoolId pool) override {
        return native_->getPoolUseCount(index, pool);
    }

#if TORCH_SINCE(11)
    using PoolAllocator = std::shared_ptr<CUDAAllocator>;

    void setUseOnOOM(DeviceIndex index, PoolId pool, bool use) override {
        native_->setUseOnOOM(index, pool, use);
        device(index).routes.set_last_resort(pool, use);
    }
#else
    using PoolAllocator = CUDAAllocator *;

    void setUseOnOOM(DeviceIndex index, PoolId pool) override {
        native_->setUseOnOOM(index, pool);
        device(index).routes.set_last_resort(pool, true);
    }
#endif

    void createOrIncrefPool(DeviceIndex index, PoolId pool, PoolAllocator allocator) override {
        native_->createOrIncrefPool(index, pool, allocator);
        device(index).routes.add_reference(pool);
        if (allocator) device(index).routes.set_foreign(pool);
    }

#if TORCH_SINCE(10)
    void setNoSplit(DeviceIndex index, PoolId pool) override {
        native_->setNoSplit(index, pool);
        device(index).routes.set_foreign(pool);
    }
#endif

#if TORCH_SINCE(13)
    void markCaptureBegin(DeviceIndex index) override {
        native_->markCaptureBegin(index);
    }

    void markCaptureEnd(DeviceIndex index) override {
        native_->markCaptureEnd(index);
    }
#endif

#if TORCH_SINCE(16)
    bool isCaptureContext(DeviceIndex index) override {
        return native_->isCaptureContext(index);
    }
#endif

    bool checkPoolLiveAllocations(DeviceIndex index, PoolId pool,
                                  const std::unordered_set<void *> &expected) override {
        if (device(index).routes.is_foreign(pool))
            return native_->checkPoolLiveAllocations(index, pool, expected);
        std::vector<Traced> live = live_blocks_in(index, pool, device(index).torch_stats);
        return live.size() == expected.size() &&
               std::all_of(live.begin(), live.end(),
                           [&](const Traced &each) { return expected.count(pointer_to(each)); });
    }

    std::shared_ptr<theirs::AllocatorState> getCheckpointState(DeviceIndex index,
                                                               PoolId pool) override {
        if (device(index).routes.is_foreign(pool)) return native_->getCheckpointState(index, pool);
        TORCH_CHECK(device(index).routes.exists(pool), "Could not find pool of id");
        auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->pool = pool;
        checkpoint->blocks = live_blocks_in(index, pool, device(index).torch_stats);
        return checkpoint;
    }

    theirs::CheckpointDelta
    setCheckpointPoolState(DeviceIndex index,
                           std::shared_ptr<theirs::AllocatorState> state) override {
        theirs::CheckpointDelta delta;
        auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
        if (!checkpoint) {
            delta = native_->setCheckpointPoolState(index, std::move(state));
            for (c10::DataPtr &data : delta.dataptrs_allocd)
                data = own(data.release_context(), index);
            return delta;
        }
        PoolId pool = checkpoint->pool;
        TORCH_CHECK(device(index).routes.exists(pool), "Could not find pool of id");
        TorchStats &torch_stats = device(index).torch_stats;
        Noted noted(*this, RecordContext::STATE);
        for (const Traced &block : live_blocks_in(index, pool, torch_stats)) {
            check(kintsu_framework_free(pointer_to(block)));
            delta.ptrs_freed.push_back(pointer_to(block));
        }
        for (const Traced &block : checkpoint->blocks) {
            kintsu_device_stream where{block.piece.stream, index, false};
            check(kintsu_framework_revive(pointer_to(block), block.piece.requested, &where,
                                          name_of(pool)));
            delta.dataptrs_allocd.push_back(own(pointer_to(block), index));
            torch_stats.set_context(block.piece.address, block.context);
        }
        return delta;
    }

    // ---- Other devices and processes ----

    void enablePeerAccess(DeviceIndex peer, DeviceIndex owner) override {
        native_->enablePeerAccess(peer, owner);
        check(kintsu_enable_peer_access(owner, peer));
    }

    // Without peer access, cudaMemcpyAsync cannot copy mapped memory between devices.
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device,
                            size_t count, cudaStream_t stream, bool peer_access) override {
        if (peer_access || to_device == from_device)
            return cudaMemcpyAsync(to, from, count, cudaMemcpyDeviceToDevice, stream);
        return cudaMemcpyPeerAsync(to, to_device, from, from_device, count, stream);
    }

    theirs::ShareableHandle shareIpcHandle(void *ptr) override {
        std::string ipc_handle(KINTSU_IPC_HANDLE_BYTES, '\0');
        size_t offset = 0;
        kintsu_status status = kintsu_framework_share(ptr, ipc_handle.data(), &offset);
        if (status == KINTSU_ERR_POINTER) return native_->shareIpcHandle(ptr);
        check(status);
        return {static_cast<ptrdiff_t>(offset), std::move(ipc_handle)};
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        if (handle.rfind(KINTSU_IPC_HANDLE_PREFIX, 0) != 0)
            return native_->getIpcDevPtr(std::move(handle));
        DeviceIndex index = c10::cuda::current_device();
        void *base = nullptr;
        check(kintsu_framework_open_shared(index, handle.data(), handle.size(), &base));
        return {base, [index](void *ptr) { (void)kintsu_framework_close_shared(index, ptr); }};
    }

  private:
    struct Device {
        Routes routes;
        TorchStats torch_stats;
        std::atomic<bool> has_fraction{false};
    };

    // Sets the thread's occasion for a scope, with a stack if the history asks for one at `level`.
    struct Noted {
        Noted(Adapter &adapter, RecordContext level) {
            if (!adapter.recording_.load(std::memory_order_relaxed)) return;
            occasion = std::make_unique<Occasion>();
            theirs::CreateContextFn recorder = adapter.recorder_;
            if (recorder && adapter.record_when_ >= level) occasion->context = recorder();
            occasion->compile_context = compile_contexts.empty() ? "N/A" : compile_contexts.back();
#if TORCH_SINCE(10)
            occasion->user_metadata = adapter.user_metadata();
#endif
            outer = std::exchange(current_occasion, occasion.get());
        }
        Noted(const Noted &) = delete;
        Noted &operator=(const Noted &) = delete;
        ~Noted() {
            if (occasion) current_occasion = outer;
        }

        std::unique_ptr<Occasion> occasion;
        const Occasion *outer = nullptr;
    };

    static uint64_t address_of(const void *ptr) {
        return reinterpret_cast<uintptr_t>(ptr);
    }

    static void *pointer_to(const Traced &block) {
        return reinterpret_cast<void *>(block.piece.address);
    }

    Device &device(int index) {
        return devices_.at(static_cast<size_t>(index));
    }

    bool any_scope() {
        return std::any_of(devices_.begin(), devices_.end(),
                           [](const Device &each) { return each.routes.any_scope(); });
    }

    void *take(size_t size, const kintsu_device_stream &where) {
        if (!size) return nullptr;
        Device &dev = device(where.device);
        // PYTORCH_ALLOC_CONF may have set one. Applying it at start-up would open every device.
        if (!dev.has_fraction.load(std::memory_order_relaxed) && !dev.has_fraction.exchange(true))
            if (double fraction = getMemoryFraction(static_cast<DeviceIndex>(where.device));
                fraction < 1)
                set_fraction(where.device, fraction);
        Routes::Route route = dev.routes.find(where.handle);
        if (bool cached = isEnabled(); route.foreign || !cached || is_in_memory_saver_region()) {
            void *ptr = take_from_native(size, where);
            std::lock_guard lock(mutex_);
            if (!cached) uncached_.insert(ptr);
            return ptr;
        }

        Noted noted(*this, RecordContext::STATE);
        Mover *mover = attached_mover;
        void *ptr = mover && route.pool == PoolId{} ? mover->take(size, where) : nullptr;
        kintsu_status status =
            ptr ? KINTSU_OK : kintsu_framework_allocate(&ptr, size, &where, name_of(route.pool));
        if (status == KINTSU_ERR_NO_MEMORY)
            ptr = take_when_full(size, where, route.pool);
        else
            check(status);
        if (const auto *sanitizer = c10::impl::GPUTrace::get_trace())
            (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address_of(ptr));
        return ptr;
    }

    void *take_from_native(size_t size, const kintsu_device_stream &where) {
        native_holds_memory_ = true;
        try {
            return native_->raw_alloc_with_stream(size, where.handle);
        } catch (const c10::OutOfMemoryError &) {
            check(kintsu_trim(where.device, 0, nullptr));
        }
        try {
            return native_->raw_alloc_with_stream(size, where.handle);
        } catch (const c10::OutOfMemoryError &) {
            report_out_of_memory(size, stats_of(where.device));
            throw;
        }
    }

    // Its raw_delete would go by whether caching is on now, not by whether it was.
    void give_to_native(void *ptr) {
        std::unique_lock lock(mutex_);
        bool uncached = uncached_.erase(ptr) != 0;
        lock.unlock();
        if (uncached)
            C10_CUDA_CHECK_WARN(cudaFree(ptr));
        else
            native_deleter_(ptr);
    }

    // Others may hold memory that they can do without, such as tensors that were sent away.
    bool reclaim() {
        bool any = false;
        auto *callbacks = c10::FreeCudaMemoryCallbacksRegistry();
        for (const std::string &key : callbacks->Keys())
            any |= callbacks->Create(key)->Execute();
        if (!native_holds_memory_ || any_scope()) return any;
        native_->emptyCache({});
        return true;
    }

    void *take_when_full(size_t size, const kintsu_device_stream &where, PoolId pool) {
        std::string report = kintsu_last_error();
        Device &dev = device(where.device);
        dev.torch_stats.note_retry();
        std::vector<PoolId> pools;
        if (reclaim()) pools.push_back(pool);
        if (pool == PoolId{})
            for (PoolId other : dev.routes.last_resorts())
                pools.push_back(other);
        for (PoolId each : pools) {
            void *ptr = nullptr;
            kintsu_status status = kintsu_framework_allocate(&ptr, size, &where, name_of(each));
            if (status == KINTSU_OK) return ptr;
            if (status != KINTSU_ERR_NO_MEMORY) check(status);
        }
        kintsu_stats stats = stats_of(where.device);
        c10::reportOutOfMemoryToProfiler(
            static_cast<int64_t>(size), stats.now.requested + stats.now.rounding,
            stats.now.reserved, c10::Device(c10::kCUDA, static_cast<DeviceIndex>(where.device)));
        report_out_of_memory(size, stats);
        C10_THROW_ERROR(OutOfMemoryError, out_of_memory_text(size, stats, report));
    }

    // Observers take the GIL and snapshots, so no lock may be held.
    void report_out_of_memory(size_t size, const kintsu_stats &stats) {
        device(stats.device).torch_stats.note_out_of_memory(stats.device, size, stats.device_free);
        std::unique_lock lock(mutex_);
        std::vector<theirs::OutOfMemoryObserver> observers = oom_observers_;
        lock.unlock();
        for (const auto &observer : observers)
            observer(stats.device, size, stats.limit ? stats.limit : stats.device_total,
                     stats.device_free);
    }

    void set_recording(bool enabled, theirs::CreateContextFn recorder, size_t max_entries,
                       RecordContext when, bool clear, uint32_t skipped) {
        recorder_ = enabled ? recorder : nullptr;
        record_when_ = when;
        recording_ = enabled;
        for (Device &each : devices_) {
            each.torch_stats.stacks_in_history = enabled && when >= RecordContext::ALLOC;
            each.torch_stats.set_recording(enabled, max_entries, skipped, clear);
        }
    }

#if TORCH_SINCE(10)
    // It asks CUDA for the current device, which fails when a tensor dies at exit or in a forked
    // child, inside a destructor.
    std::string user_metadata() {
        try {
            return native_->getUserMetadata();
        } catch (const c10::Error &) {
            return "";
        }
    }
#endif

    theirs::SnapshotInfo complete(theirs::SnapshotInfo snapshot, PoolId pool, bool with_history) {
        for_each_open_device([&](int index) {
            add_device(snapshot, index, pool, with_history, device(index).torch_stats);
        });
        return snapshot;
    }

    CUDAAllocator *const native_;
    const c10::DeleterFnPtr native_deleter_;
    std::atomic<bool> native_holds_memory_{false};
    std::array<Device, max_devices> devices_;

    std::atomic<bool> recording_{false};
    std::atomic<theirs::CreateContextFn> recorder_{nullptr};
    std::atomic<RecordContext> record_when_{RecordContext::NEVER};

    std::mutex mutex_;
    std::vector<theirs::OutOfMemoryObserver> oom_observers_;
    std::unordered_set<void *> uncached_;
};

// Never destroyed, since tensors die after static destructors have run.
Adapter *adapter;

void free_block(void *ptr) {
    adapter->raw_delete(ptr);
}

} // namespace
} // namespace kintsu

// Gives NULL, or why it could not. Does not start CUDA.
extern "C" KINTSU_API const char *kintsu_adapter_install() {
    using namespace kintsu;
    theirs::CUDAAllocator *present = theirs::get();
    if (present->initialized()) return "CUDA has started already";
    if (present->name() != "native")
        return "another allocator has been chosen, by `backend` in PYTORCH_CUDA_ALLOC_CONF or by "
               "change_current_allocator";
    adapter = new Adapter(present);
    if (kintsu_framework_observe(Adapter::observe, Adapter::count_block, adapter) != KINTSU_OK)
        return kintsu_last_error();
    theirs::allocator.store(adapter);
    // torch.accelerator looks here.
    c10::SetAllocator(c10::kCUDA, adapter, UINT8_MAX);
    HostAllocator::install();
    return nullptr;
}

extern "C" KINTSU_API void kintsu_adapter_attach(kintsu::Mover *mover) {
    kintsu::attached_mover = mover;
}
