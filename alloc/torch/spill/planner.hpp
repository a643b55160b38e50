// What one device does about a shortage, and when it looks out for one.
//
// A job that fits should pay nothing. So the planner *watches* operators only while demand is
// higher than any that has gone well, and it is *pressed*, and uses the host, only after a request
// has found the device full. A few passes without a move end both.
#pragma once

#include "lock.hpp"
#include "optimizer_state.hpp"
#include "staging.hpp"
#include "weights.hpp"

namespace kintsu {

// Has the operators' callbacks called, for as long as any planner wants them.
void watch_operators(bool on);

inline void *allocate_in(kintsu_tier tier, size_t size, const kintsu_device_stream &where) {
    void *ptr = nullptr;
    kintsu_status status = kintsu_framework_allocate_in(&ptr, size, &where, tier);
    if (status != KINTSU_ERR_NO_MEMORY) check(status);
    return ptr;
}

class Planner {
  public:
    explicit Planner(int device)
        : device_(device), bus_(device), table_(device, bus_), schedule_(device, table_, forecast_),
          weights_(device) {
    }

    // ---- These need no lock ----

    bool is_watching() const {
        return is_watching_.load(std::memory_order_acquire);
    }

    bool has_tensors() const {
        return !table_.is_empty();
    }

    // Below half of the room, even an optimizer's state would fit beside the pass.
    bool is_calm_with(size_t size, kintsu_room room) const {
        uint64_t calm = calm_.load(std::memory_order_relaxed);
        return room.taken + size <= (calm > room.total ? 0 : calm) ||
               room.taken + size <= room.total / 2;
    }

    // ---- The rest needs this ----

    class Lock {
      public:
        explicit Lock(Planner &planner) : planner_(planner), lock_(planner.mutex_) {
        }
        Lock(const Lock &) = delete;
        Lock &operator=(const Lock &) = delete;
        ~Lock() {
            parked_ = planner_.table_.take_parked();
        }

      private:
        Planner &planner_;
        SavedTable::Parked parked_; // Destroyed after the lock.
        LockBesideGil lock_;
    };

    void watch() {
        if (is_watching_.exchange(true)) return;
        watch_operators(true);
        bus_.note_unseen_work();
        weights_.note_watching();
        idle_operators_ = quiet_passes_ = 0;
        NodePtr running = torch::autograd::get_current_node();
        table_.discover(running.get(), true);
    }

    // For when the option is switched off.
    void reset() {
        weights_.reset();
        is_about_to_bring_back_ = is_pressed_ = false;
        rest();
        forecast_ = {};
        state_ = {};
        (void)schedule_.end_pass();
        calm_ = owed_bytes_ = 0;
    }

    // ---- Requests ----

    // Gives nullptr if the device has no room even so.
    void *take(size_t size, const kintsu_device_stream &where, bool is_state) {
        bool is_large = size >= least_moved_bytes;
        if (is_state && is_large && state_.belongs_on_host(size, forecast_.needs(), room()))
            if (void *ptr = allocate_in(KINTSU_TIER_HOST, size, where)) return ptr;
        uint64_t wanted = demand() + size;
        forecast_.note_request(size, wanted);
        most_demand_ = std::max(most_demand_, wanted);
        if (is_pressed_ && is_large) prepare_for(size);
        void *ptr = allocate_in(KINTSU_TIER_DEVICE, size, where);
        return ptr ? ptr : take_when_full(size, where);
    }

    // For each request while anything is on the host, watching or not. It takes one round with room
    // to start watching, and another to bring anything back.
    void review(size_t size, kintsu_room now) {
        uint64_t free_bytes = excess(now.total, now.taken + 2 * slack_in(now));
        std::optional<uint64_t> spare =
            weights_.note_request(excess(free_bytes, size), is_in_backward());
        if (!spare) return;
        uint64_t beside_pass = std::min(*spare, excess(free_bytes, forecast_.needs().rise));
        Weights::Room room{*spare, beside_pass};
        bool was_ready = std::exchange(is_about_to_bring_back_, false);
        if (*spare < now.total / calm_divisor || !weights_.could_bring_back(room)) return;
        watch();
        if (!was_ready)
            is_about_to_bring_back_ = true;
        else if (Bus::Access access(bus_); access)
            weights_.bring_back(room);
    }

    // Gives nullptr if it is better left on the host.
    void *copy_to_device(const void *from, size_t bytes, const kintsu_device_stream &where) {
        Bus::Access access(bus_);
        if (!access || Bus::is_captured(where.handle)) return nullptr;
        void *ptr = is_watching() ? nullptr : allocate_in(KINTSU_TIER_DEVICE, bytes, where);
        if (!ptr) {
            watch();
            note_stream(where);
            ptr = take(bytes, where, false);
        }
        std::unique_ptr<void, kintsu_status (*)(void *)> guard(ptr, kintsu_framework_free);
        if (ptr) bus_.copy_in_line(ptr, from, bytes, where.handle);
        return guard.release();
    }

    void note_free(void *ptr) {
        table_.note_free(ptr);
    }

    // ---- The program's progress ----

    void note_stream(const kintsu_device_stream &stream) {
        bus_.note_stream(stream);
    }

    void note_operator(bool may_rest) {
        if (!is_in_backward() && !running_nodes_) end_pass();
        if (!may_rest) return;
        uint64_t patience = has_tensors() ? most_idle_beside_graph : most_idle_operators;
        if (++idle_operators_ > patience || quiet_passes_ >= Forecast::remembered_passes) rest();
    }

    void note_input(const at::Tensor &tensor, c10::StorageImpl &storage) {
        table_.note_use(data_of(storage).get());
        // By the operator's own requests, that node has a parent that nobody has seen yet.
        if (!note_node(torch::autograd::impl::grad_fn_unsafe(tensor)) || !is_pressed_) return;
        try {
            copy_ahead();
        } catch (const std::exception &) {
            // The rest of the call must still be noted, and its requests will meet the failure.
        }
    }

    void note_weight(c10::StorageImpl &storage, bool reads_all) {
        weights_.note_use(data_of(storage).get(), reads_all);
    }

    // Something that the caller can count on keeps the node alive. Gives whether it is new.
    bool note_node(Node *node) {
        if (!is_watching() || !table_.discover(node)) return false;
        if (!std::exchange(has_graph_, true)) forecast_.begin_forward();
        idle_operators_ = 0;
        return true;
    }

    // For a node that is not finished yet.
    void note_children(Node &node) {
        for (const auto &edge : node.next_edges())
            note_node(edge.function.get());
        table_.note_edges(node);
    }

    // The caller passes the result to end_node.
    std::shared_ptr<Saver> begin_node(Node &node) {
        note_node(&node);
        std::shared_ptr<Saver> saver = table_.saver_of(node);
        if (!saver) return nullptr;
        idle_operators_ = 0;
        if (!forecast_.is_in_backward()) table_.count_movable();
        forecast_.begin_node(saver->sequence, demand(), table_.totals().movable);
        try {
            note_stream(
                where_of(c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device_))));
            if (table_.totals().away || table_.totals().leaving)
                if (Bus::Access access(bus_); access) schedule_.fetch_for(*saver);
        } catch (const std::exception &) {
            // The failure is CUDA's, and the node's own kernels will meet it too.
        }
        for (void *address : saver->addresses)
            table_.note_use(address);
        saver->runs++;
        running_nodes_++;
        return saver;
    }

    // For one that runs on the CPU, and so on another thread.
    void give_up_node(Node &node) {
        table_.give_up(node);
    }

    void end_node(const std::shared_ptr<Saver> &saver, bool keeps_graph) {
        running_nodes_--;
        table_.end_run(saver, keeps_graph);
    }

    // With the stream that it is about to begin on, or with none at its end.
    void note_capture(std::optional<kintsu_device_stream> stream) {
        table_.freeze_present_blocks();
        weights_.freeze_present_blocks();
        capture_.reset();
        if (stream && stream->lasting) capture_ = {stream->handle, std::this_thread::get_id()};
    }

    void begin_state(uint64_t expected_bytes) {
        state_.begin_step(expected_bytes);
        end_pass();
        if (state_.has_seen_pass()) watch();
    }

    void end_state() {
        state_.end_step();
    }

    void collect_waits(bool all) {
        if (!bus_.has_waits()) return;
        if (Bus::Access access(bus_); access) bus_.collect(all);
    }

  private:
    // Operators that add nothing to a graph. A second model may well run between the two passes.
    static constexpr uint64_t most_idle_operators = 1 << 12;
    static constexpr uint64_t most_idle_beside_graph = 1 << 16;

    // Demand may creep by this share of the room, unwatched.
    static constexpr uint64_t calm_divisor = 64;

    kintsu_room room() const {
        return kintsu_framework_room(device_, false);
    }

    uint64_t demand() const {
        return room().taken + table_.totals().away - table_.totals().returning;
    }

    // ---- Making room ----

    void prepare_for(size_t size) {
        if (owed_bytes_ && !is_in_backward())
            if (Bus::Access access(bus_); access)
                (void)send_weights_away(std::exchange(owed_bytes_, 0));
        uint64_t missing = schedule_.shortfall(size);
        if (missing) weights_.note_shortage();
        if (missing && !table_.taking_room().empty())
            if (Bus::Access access(bus_); access) (void)schedule_.evict(missing, UINT64_MAX);
        copy_ahead();
    }

    void copy_ahead() {
        if (!schedule_.backlog() || table_.taking_room().empty()) return;
        if (Bus::Access access(bus_); access) schedule_.copy_ahead();
    }

    // The sums leave out free bytes that no request can use, so each try frees at least something.
    void *take_when_full(size_t size, const kintsu_device_stream &where) {
        (void)kintsu_framework_room(device_, true);
        is_pressed_ = true;
        weights_.note_shortage();
        begin_staging();
        end_failed_capture();
        if (table_.taking_room().empty() && !weights_.has_any()) return nullptr;
        Bus::Access access(bus_);
        void *ptr = nullptr;
        while (access && !ptr) {
            uint64_t missing = std::max<uint64_t>(schedule_.shortfall(size), 1);
            if (!schedule_.evict(missing, UINT64_MAX) && !send_weights_away(missing)) break;
            ptr = allocate_in(KINTSU_TIER_DEVICE, size, where);
        }
        return ptr;
    }

    // What a backward pass lacks is made up for in the next forward pass.
    bool send_weights_away(uint64_t bytes) {
        uint64_t total = room().total;
        if (!weights_.has_any()) return false;
        if (is_in_backward()) owed_bytes_ = std::max(owed_bytes_, bytes);
        return !is_in_backward() && weights_.send_away(bytes, total);
    }

    // PyTorch never reports the end of a capture that has failed. The thread that began it cannot
    // be between the report of its beginning and CUDA's own.
    void end_failed_capture() {
        if (!capture_ || capture_->thread != std::this_thread::get_id() ||
            Bus::is_captured(capture_->stream))
            return;
        capture_.reset();
        check(kintsu_framework_capture_end(device_));
    }

    // ---- Between passes ----

    void end_pass() {
        if (!forecast_.is_in_backward()) return;
        forecast_.end_pass(demand(), usable_in(room()));
        table_.end_pass();
        state_.note_pass();
        quiet_passes_++;
        if (schedule_.end_pass()) quiet_passes_ = most_demand_ = 0;
        has_graph_ = false;
        if (is_pressed_) (void)kintsu_framework_room(device_, true);
        collect_waits(false);
    }

    void rest() {
        if (!is_watching() || running_nodes_ || (is_about_to_bring_back_ && room().on_host)) return;
        // Training that is only pausing must be watched from the start of its next pass.
        is_pressed_ &= quiet_passes_ < Forecast::remembered_passes;
        bool is_pausing = is_pressed_ && (has_graph_ || forecast_.has_seen_pass());
        uint64_t total = room().total;
        calm_ = is_pausing ? 0 : std::min(most_demand_ + total / calm_divisor, total);
        most_demand_ = 0;
        has_graph_ = false;
        table_.forget_all();
        is_watching_ = false;
        watch_operators(false);
    }

    struct Capture {
        kintsu_stream stream;
        std::thread::id thread;
    };

    const int device_;
    std::mutex mutex_;
    Bus bus_;
    SavedTable table_;
    Forecast forecast_;
    Schedule schedule_;
    Weights weights_;
    OptimizerState state_;

    std::atomic<bool> is_watching_{false};
    std::atomic<uint64_t> calm_{0};
    uint64_t most_demand_ = 0; // Since watching began, or since the last pass with a move.
    uint64_t idle_operators_ = 0, quiet_passes_ = 0;
    bool is_pressed_ = false, is_about_to_bring_back_ = false;
    bool has_graph_ = false; // In this pass.
    int running_nodes_ = 0;
    uint64_t owed_bytes_ = 0;
    std::optional<Capture> capture_;
};

} // namespace kintsu
