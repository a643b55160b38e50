// Which of one device's saved tensors go to the host, and when they come back. The oldest go, since
// the backward pass needs them last. Whatever moves needs a Bus::Access.
#pragma once

#include "forecast.hpp"
#include "saved.hpp"

namespace kintsu {

// What moves aim to leave free, so that placement has some choice.
inline uint64_t slack_in(kintsu_room room) {
    return room.total / 100;
}

inline uint64_t usable_in(kintsu_room room) {
    return room.total - slack_in(room);
}

class Schedule {
  public:
    Schedule(int device, SavedTable &table, Forecast &forecast)
        : device_(device), table_(table), forecast_(forecast) {
    }

    uint64_t shortfall(uint64_t size) const {
        kintsu_room room = kintsu_framework_room(device_, false);
        return excess(room.taken + size, usable_in(room));
    }

    // Gives whether anything went to the host in the pass.
    bool end_pass() {
        is_host_full_ = false;
        return std::exchange(has_moved_, false);
    }

    // ---- Going out ----

    // What is still to be copied out ahead of need.
    uint64_t backlog() const {
        const SavedTable::Totals &totals = table_.totals();
        if (forecast_.is_in_backward() || is_host_full_) return 0;
        return excess(forecast_.expected_away(), totals.away + totals.leaving);
    }

    // Where the bus sets the pace, each byte too many costs time twice. So the last bytes come from
    // smaller tensors, if the next few include some and there is room to wait for them.
    void copy_ahead() {
        const SavedTable::Queue &queue = table_.taking_room();
        Saved *least_excessive = nullptr;
        size_t passed_over = 0;
        for (auto next = queue.begin(); next != queue.end() && backlog();) {
            Saved &saved = **next++;
            if (saved.twin) continue;
            if (saved.bytes - saved.bytes / overshoot_divisor <= backlog()) {
                start_ahead(saved);
            } else if (table_.may_move(saved)) {
                if (!least_excessive || saved.bytes < least_excessive->bytes)
                    least_excessive = &saved;
                if (++passed_over == most_passed_over || spare() < 2 * least_excessive->bytes)
                    return start_ahead(*least_excessive);
            }
        }
    }

    // Frees `bytes` of the device, or as much as it can, from the tensors that are needed last,
    // those with a twin first. It leaves those whose next use is `before` or sooner. Gives whether
    // it freed any.
    bool evict(uint64_t bytes, uint64_t before) {
        // All the copies start before the first wait, which every later copy would follow.
        std::vector<Saved *> chosen;
        uint64_t wanted = table_.totals().away - table_.totals().returning + bytes;
        const SavedTable::Queue &queue = table_.taking_room();
        for (bool has_twin : {true, false}) {
            for (auto next = queue.begin(); next != queue.end() && bytes;) {
                Saved &saved = **next++;
                if (saved.next_use >= before) break;
                if (has_twin != (saved.twin != nullptr)) continue;
                if (!has_twin && table_.start_copy(saved) != SavedTable::Start::done) continue;
                chosen.push_back(&saved);
                bytes = excess(bytes, saved.bytes);
            }
        }
        bool has_freed = false;
        for (Saved *saved : chosen) {
            bool was_returning = saved->is_on_host;
            if (was_returning) table_.cancel_copy(*saved);
            bool has_left = !was_returning && table_.finish_move(*saved);
            has_moved_ |= has_left;
            has_freed |= was_returning || has_left;
        }
        forecast_.note_away(wanted, table_.totals().away);
        return has_freed;
    }

    // ---- Coming back ----

    void fetch_for(const Saver &saver) {
        std::vector<Saved *> needed;
        for (void *address : saver.addresses)
            if (Saved *saved = table_.find(address)) needed.push_back(saved);
        if (saver.has_hooks)
            if (Saved *input = checkpoint_input_before(saver.sequence)) needed.push_back(input);
        for (Saved *saved : needed) {
            if (saved->takes_room() || !table_.may_move(*saved)) continue;
            if (uint64_t missing = shortfall(saved->bytes)) (void)evict(missing, saved->next_use);
            while (table_.start_copy(*saved) == SavedTable::Start::no_room)
                if (!evict(saved->bytes, saved->next_use)) break;
        }
        for (Saved *saved : needed) {
            if (!saved->twin) continue;
            if (saved->is_on_host)
                (void)table_.finish_move(*saved);
            else
                table_.cancel_copy(*saved);
        }
        fetch_ahead(saver.sequence);
    }

  private:
    static constexpr uint64_t overshoot_divisor = 4; // Of a tensor.
    static constexpr size_t most_passed_over = 4;

    void start_ahead(Saved &saved) {
        is_host_full_ = table_.start_copy(saved) == SavedTable::Start::no_room;
    }

    uint64_t spare() const {
        kintsu_room room = kintsu_framework_room(device_, false);
        return excess(usable_in(room), room.taken);
    }

    // A node with hooks may compute a checkpointed region again. That region's input is saved by a
    // node that was made just before the region, and that never runs.
    Saved *checkpoint_input_before(uint64_t sequence) const {
        Saved *newest = nullptr;
        for (const auto *queue : {&table_.taking_room(), &table_.wholly_away()}) {
            Saved *last = last_before(*queue, sequence);
            if (last && (!newest || last->next_use > newest->next_use)) newest = last;
        }
        return newest;
    }

    static SavedTable::Queue::const_iterator first_from(const SavedTable::Queue &queue,
                                                        uint64_t sequence) {
        Saved bound{};
        bound.next_use = sequence;
        return queue.lower_bound(&bound);
    }

    static Saved *last_before(const SavedTable::Queue &queue, uint64_t sequence) {
        auto place = first_from(queue, sequence);
        return place == queue.begin() || !(*--place)->next_use ? nullptr : *place;
    }

    void fetch_ahead(uint64_t sequence) {
        const SavedTable::Queue &queue = table_.wholly_away();
        for (auto after = first_from(queue, sequence); after != queue.begin();) {
            Saved &saved = **std::prev(after);
            uint64_t free_bytes = spare();
            if (!saved.next_use) return;
            if (!table_.may_move(saved)) {
                --after;
                continue;
            }
            if (saved.bytes > free_bytes ||
                !forecast_.leaves_enough(free_bytes - saved.bytes, saved.next_use))
                return;
            SavedTable::Start start = table_.start_copy(saved);
            if (start == SavedTable::Start::no_room) return;
            if (start == SavedTable::Start::refused) --after;
        }
    }

    const int device_;
    SavedTable &table_;
    Forecast &forecast_;
    bool has_moved_ = false, is_host_full_ = false; // In this pass.
};

} // namespace kintsu
