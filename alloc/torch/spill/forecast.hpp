// What one device's last passes say about the next. A *pass* is a forward and a backward pass
// together. *Demand* is what the device would hold if no saved tensor were on the host.
//
// Whatever this says only changes when copies start, and never whether they are right.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace kintsu {

inline uint64_t excess(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

class Forecast {
  public:
    // Whole tensors move, so more than was `wanted` may be away.
    void note_away(uint64_t wanted, uint64_t away) {
        most_wanted_ = std::max(most_wanted_, wanted);
        most_away_ = std::max(most_away_, away);
    }

    // `demand` includes the request.
    void note_request(uint64_t size, uint64_t demand) {
        largest_ = std::max(largest_, size);
        now_.peak = std::max(now_.peak, demand);
        if (nodes_.empty()) return;
        nodes_.back().peak = std::max(nodes_.back().peak, demand);
        lowest_ = std::min(lowest_, demand);
        steepest_ = std::max(steepest_, demand - lowest_);
    }

    // What came before, such as loading the model, is no part of a pass.
    void begin_forward() {
        if (nodes_.empty()) now_.peak = largest_ = 0;
    }

    // `movable` is the part of the demand that could be on the host.
    void begin_node(uint64_t sequence, uint64_t demand, uint64_t movable) {
        if (nodes_.empty()) first_sequence_ = sequence;
        if (nodes_.size() < most_nodes) nodes_.push_back({depth_of(sequence), demand, demand});
        now_.between_nodes = std::max(now_.between_nodes, demand);
        now_.fixed = std::max(now_.fixed, excess(demand, movable));
        note_request(0, demand);
    }

    bool is_in_backward() const {
        return !nodes_.empty();
    }

    bool has_seen_pass() const {
        return passes_ != 0;
    }

    void end_pass(uint64_t demand, uint64_t usable_room) {
        uint64_t lacked = std::max(most_wanted_, excess(now_.peak, usable_room));
        away_[passes_++ % away_.size()] = std::min(lacked, most_away_);
        now_.rise = excess(now_.peak, demand);
        needs_ = std::exchange(now_, {});
        last_nodes_.swap(nodes_);
        nodes_.clear();
        most_wanted_ = most_away_ = steepest_ = largest_ = 0;
        lowest_ = UINT64_MAX;
        blocked_until_ = 0;
    }

    // How much to copy out ahead of need. The median leaves a lone spike out.
    uint64_t expected_away() const {
        auto sorted = away_;
        std::sort(sorted.begin(), sorted.end());
        return sorted[sorted.size() / 2];
    }

    // Whether `spare` bytes are likely to cover the rise in demand from the start of this node
    // until the one with that sequence number starts. Fetching sooner would only be undone.
    bool leaves_enough(uint64_t spare, uint64_t sequence) {
        size_t now = nodes_.size() - 1;
        // A node commonly holds one gradient while it makes the next.
        if (now >= last_nodes_.size() || !is_like_last_pass())
            return std::max(steepest_, 2 * largest_) <= spare;
        if (now < blocked_until_ && spare <= spare_when_blocked_) return false;
        for (size_t i = now; i < last_nodes_.size(); i++) {
            if (last_nodes_[i].depth >= depth_of(sequence)) break;
            if (excess(last_nodes_[i].peak, last_nodes_[now].start) <= spare) continue;
            blocked_until_ = i + 1;
            spare_when_blocked_ = spare;
            return false;
        }
        return true;
    }

    struct Needs {
        uint64_t peak;
        uint64_t between_nodes; // The highest demand at the start of a node.
        uint64_t fixed;         // The same with every movable tensor on the host.
        uint64_t rise;          // From the demand after the pass to its peak.
    };

    // Of the last pass.
    Needs needs() const {
        return needs_;
    }

    static constexpr size_t remembered_passes = 3;

  private:
    struct Visit {
        int64_t depth; // How many nodes before the pass's last this one was made.
        uint64_t start, peak;
    };

    static constexpr size_t most_nodes = 1 << 20;
    static constexpr uint64_t likeness_divisor = 16;

    bool is_like_last_pass() const {
        return excess(now_.peak, needs_.peak) <= now_.peak / likeness_divisor;
    }

    int64_t depth_of(uint64_t sequence) const {
        // The nodes that accumulate gradients have the highest number that there is.
        return sequence == UINT64_MAX ? 0 : static_cast<int64_t>(first_sequence_ - sequence);
    }

    std::vector<Visit> nodes_, last_nodes_;
    uint64_t first_sequence_ = 0;
    uint64_t most_wanted_ = 0, most_away_ = 0, largest_ = 0;
    uint64_t lowest_ = UINT64_MAX, steepest_ = 0; // Demand and its largest rise, in this backward.
    size_t blocked_until_ = 0;
    uint64_t spare_when_blocked_ = 0;
    std::array<uint64_t, remembered_passes> away_{};
    uint64_t passes_ = 0;
    Needs now_{}, needs_{};
};

} // namespace kintsu
