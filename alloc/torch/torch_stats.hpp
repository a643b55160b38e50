// One device's statistics and history in PyTorch's terms, kept up from the core's events.
#pragma once

#include "routes.hpp"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ApproximateClock.h>

#include <deque>
#include <exception>
#include <memory>
#include <unordered_map>

// The build defines KINTSU_TORCH_MINOR: 11 for PyTorch 2.11.
#define TORCH_SINCE(minor) (KINTSU_TORCH_MINOR >= (minor))

namespace kintsu {

namespace theirs = c10::cuda::CUDACachingAllocator;
using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;
using theirs::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;

// What the history records about the call in progress. Gathering a stack may take the GIL, so it is
// done before the call into the core, whose events then find it here.
struct Occasion {
    Context context;
    std::string compile_context, user_metadata;
};

inline thread_local const Occasion *current_occasion = nullptr;

inline constexpr std::array all_stat_arrays = {
    &DeviceStats::allocation,      &DeviceStats::segment,
    &DeviceStats::active,          &DeviceStats::inactive_split,
    &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes,
    &DeviceStats::active_bytes,    &DeviceStats::inactive_split_bytes,
    &DeviceStats::requested_bytes};

inline void set_stat(Stat &stat, uint64_t value) {
    auto current = static_cast<uint64_t>(stat.current);
    value > current ? stat.increase(value - current) : stat.decrease(current - value);
}

// Where both allocators hold memory, a peak is the sum of their peaks.
inline void add_stat(Stat &sum, const Stat &more) {
    for (auto field : {&Stat::current, &Stat::peak, &Stat::allocated, &Stat::freed})
        sum.*field += more.*field;
}

class TorchStats {
  public:
    // Under the device's lock in the core.
    void note(const kintsu_piece &piece) {
        std::lock_guard lock(mutex_);
        count(piece);
        if (recording_ || !trackers_.empty()) trace(piece);
        if (piece.kind != KINTSU_PIECE_FREE || contexts_.empty()) return;
        if (auto gone = contexts_.extract(piece.address))
            last_freed_ = {piece.serial, std::move(gone.mapped())};
        update_wants_pieces();
    }

    // Likewise, as a kintsu_block_counter.
    bool count_block(uint64_t size, uint64_t requested, bool is_born) {
        if (wants_pieces_.load(std::memory_order_relaxed) || c10::memoryProfilingEnabled())
            return false;
        count_live(size, is_born);
        count_active(size, requested, is_born);
        return true;
    }

    void note_retry() {
        std::lock_guard lock(mutex_);
        stats_.num_alloc_retries++;
    }

    void note_out_of_memory(int device, size_t size, uint64_t device_free) {
        std::lock_guard lock(mutex_);
        stats_.num_ooms++;
        append(TraceEntry::OOM, bare_piece(device, device_free, size), size);
    }

    // The fast path keeps no count of split bytes, so their peak is that of the readings.
    DeviceStats read_stats(int device) {
        kintsu_spare spare = kintsu_framework_spare(device);
        DeviceStats copy;
        with_counts(device, [&] {
            set_stat(stats_.inactive_split[0], spare.split_runs);
            set_stat(stats_.inactive_split_bytes[0], spare.split_bytes);
            copy = stats_;
        });
        return copy;
    }

    void reset_peaks(int device) {
        with_counts(device, [&] { for_each_stat([](Stat &stat) { stat.reset_peak(); }); });
    }

    void reset_accumulated(int device) {
        with_counts(device, [&] {
            for_each_stat([](Stat &stat) { stat.reset_accumulated(); });
            stats_.num_alloc_retries = stats_.num_ooms = 0;
            stats_.num_device_alloc = stats_.num_device_free = 0;
        });
    }

    // `skipped` has a bit for each action to leave out.
    void set_recording(bool enabled, size_t max_entries, uint32_t skipped, bool clear) {
        std::lock_guard lock(mutex_);
        recording_ = enabled;
        max_entries_ = std::max<size_t>(max_entries, 1);
        skipped_ = skipped;
        if (!enabled || clear) entries_.clear();
        update_wants_pieces();
    }

    void add_tracker(theirs::AllocatorTraceTracker tracker) {
        std::lock_guard lock(mutex_);
        trackers_.push_back(std::move(tracker));
        update_wants_pieces();
    }

    void record(TraceEntry::Action action, const kintsu_piece &piece) {
        std::lock_guard lock(mutex_);
        append(action, piece, piece.requested);
    }

    Context context_of(uint64_t address) {
        std::lock_guard lock(mutex_);
        auto found = contexts_.find(address);
        return found == contexts_.end() ? nullptr : found->second;
    }

    void set_context(uint64_t address, Context context) {
        std::lock_guard lock(mutex_);
        if (context) contexts_[address] = std::move(context);
        update_wants_pieces();
    }

    // Gives the history so far, and then marks the moment of the snapshot in it, as PyTorch does.
    std::vector<TraceEntry> read_history(int device) {
        std::lock_guard lock(mutex_);
        std::vector<TraceEntry> history(entries_.begin(), entries_.end());
        append(TraceEntry::SNAPSHOT, bare_piece(device, 0, 0),
               static_cast<size_t>(stats_.active_bytes[0].current));
        return history;
    }

    // Whether blocks' stacks go into the history too, and not only into snapshots.
    std::atomic<bool> stacks_in_history{false};

  private:
    static constexpr uint64_t small_block_bytes = 1 << 20;

    static kintsu_piece bare_piece(int device, uint64_t address, uint64_t size) {
        kintsu_piece piece{};
        piece.device = device;
        piece.address = address;
        piece.size = size;
        return piece;
    }

    void update_wants_pieces() {
        wants_pieces_ = recording_ || !trackers_.empty() || !contexts_.empty();
    }

    // The counts of blocks change under the core's lock alone. What `action` throws must not unwind
    // through the core.
    template <class Action> void with_counts(int device, Action action) {
        std::exception_ptr failure;
        std::function<void()> guarded = [&] {
            std::lock_guard lock(mutex_);
            try {
                action();
            } catch (...) {
                failure = std::current_exception();
            }
        };
        auto call = [](void *user) { (*static_cast<std::function<void()> *>(user))(); };
        check(kintsu_framework_between_events(device, call, &guarded));
        if (failure) std::rethrow_exception(failure);
    }

    C10_ALWAYS_INLINE static void change(StatArray &stats, bool small, bool up, uint64_t amount) {
        Stat &own = stats[2 - static_cast<size_t>(small)];
        up ? stats[0].increase(amount) : stats[0].decrease(amount);
        up ? own.increase(amount) : own.decrease(amount);
    }

    C10_ALWAYS_INLINE void count_live(uint64_t size, bool up) {
        change(stats_.allocation, size <= small_block_bytes, up, 1);
        change(stats_.allocated_bytes, size <= small_block_bytes, up, size);
    }

    C10_ALWAYS_INLINE void count_active(uint64_t size, uint64_t requested, bool up) {
        change(stats_.active, size <= small_block_bytes, up, 1);
        change(stats_.active_bytes, size <= small_block_bytes, up, size);
        change(stats_.requested_bytes, size <= small_block_bytes, up, requested);
    }

    template <class Action> void for_each_stat(Action action) {
        for (auto member : all_stat_arrays)
            std::for_each((stats_.*member).begin(), (stats_.*member).end(), action);
#if TORCH_SINCE(13)
        for (auto &pool : stats_.reserved_bytes_by_private_pools)
            std::for_each(pool.second.begin(), pool.second.end(), action);
#endif
    }

    void count_pages(const kintsu_piece &piece, bool up) {
        change(stats_.reserved_bytes, piece.in_small_heap, up, piece.size);
        (up ? stats_.num_device_alloc : stats_.num_device_free)++;
#if TORCH_SINCE(13)
        if (PoolId id = id_of(piece.pool); id != PoolId{}) {
            StatArray &pool = stats_.reserved_bytes_by_private_pools[id];
            change(pool, false, up, piece.size);
            if (!pool[0].current) stats_.reserved_bytes_by_private_pools.erase(id);
        }
#endif
    }

    void count(const kintsu_piece &piece) {
        bool born = piece.kind == KINTSU_PIECE_LIVE;
        if (born || piece.kind == KINTSU_PIECE_HELD) {
            count_live(piece.size, born);
            auto size = static_cast<int64_t>(piece.size);
            c10::reportMemoryUsageToProfiler(
                reinterpret_cast<void *>(piece.address), born ? size : -size,
                static_cast<size_t>(stats_.allocated_bytes[0].current),
                static_cast<size_t>(stats_.reserved_bytes[0].current),
                c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(piece.device)));
        }
        if (born || piece.kind == KINTSU_PIECE_FREE)
            count_active(piece.size, piece.requested, born);
        if (piece.kind == KINTSU_PIECE_MAPPED || piece.kind == KINTSU_PIECE_UNMAPPED)
            count_pages(piece, piece.kind == KINTSU_PIECE_MAPPED);
    }

    // To a reader of the history, stitching moves memory: it is unmapped where it was free and
    // mapped where the block is. So segments always add up to what is reserved.
    void trace(const kintsu_piece &piece) {
        kintsu_piece view = bare_piece(piece.device, piece.address, piece.size);
        switch (piece.kind) {
        case KINTSU_PIECE_LIVE:
            if (piece.stitched) append(TraceEntry::SEGMENT_MAP, view, piece.size);
            if (piece.serial == last_freed_.first)
                contexts_[piece.address] = last_freed_.second;
            else if (current_occasion && current_occasion->context)
                contexts_[piece.address] = current_occasion->context;
            return append(TraceEntry::ALLOC, piece, piece.requested);
        case KINTSU_PIECE_HELD:
            return append(TraceEntry::FREE_REQUESTED, piece, piece.requested);
        case KINTSU_PIECE_FREE:
            append(TraceEntry::FREE_COMPLETED, piece, piece.requested);
            if (piece.stitched) append(TraceEntry::SEGMENT_UNMAP, view, piece.size);
            return;
        case KINTSU_PIECE_MAPPED:
        case KINTSU_PIECE_RETURNED:
            return append(TraceEntry::SEGMENT_MAP, piece, piece.size);
        default:
            return append(TraceEntry::SEGMENT_UNMAP, piece, piece.size);
        }
    }

    // A free shows the stack of its allocation unless its own was asked for.
    Context context_for(TraceEntry::Action action, uint64_t address) {
        if (!stacks_in_history) return nullptr;
        Context own = current_occasion ? current_occasion->context : nullptr;
        bool is_free = action == TraceEntry::FREE_REQUESTED || action == TraceEntry::FREE_COMPLETED;
        if (action != TraceEntry::ALLOC && (own || !is_free)) return own;
        auto found = contexts_.find(address);
        return found == contexts_.end() ? nullptr : found->second;
    }

    void append(TraceEntry::Action action, const kintsu_piece &piece, size_t size) {
        TraceEntry entry(action, static_cast<c10::DeviceIndex>(piece.device), piece.address, size,
                         piece.stream, id_of(piece.pool), c10::getApproximateTime(),
                         context_for(action, piece.address));
        if (current_occasion) {
            entry.compile_context_ = current_occasion->compile_context;
#if TORCH_SINCE(10)
            entry.user_metadata_ = current_occasion->user_metadata;
#endif
        }
        for (const auto &tracker : trackers_)
            tracker(entry);
        if (!recording_ || (skipped_ >> action & 1)) return;
        entry.time_.t_ = c10::getTime() / 1000;
        while (entries_.size() >= max_entries_)
            entries_.pop_front();
        entries_.push_back(std::move(entry));
    }

    std::mutex mutex_; // Taken inside the core's lock, so never held across a call to the core.
    DeviceStats stats_;
    std::atomic<bool> wants_pieces_{false};
    bool recording_ = false;
    size_t max_entries_ = 1;
    uint32_t skipped_ = 0;
    std::deque<TraceEntry> entries_;
    std::unordered_map<uint64_t, Context> contexts_; // Of live and held blocks.
    std::pair<uint64_t, Context> last_freed_; // A block that moves comes back with its serial.
    std::vector<theirs::AllocatorTraceTracker> trackers_;
};

} // namespace kintsu
