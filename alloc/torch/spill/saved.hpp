// The tensors that autograd has saved on one device, and moving them to the host and back.
//
// A move has two parts. First the bytes are copied to a twin of the block, while the tensor stays
// as it is. Later the program's streams are made to wait for that copy, and the storage is given
// the twin's address. Kernels can use either address, so a tensor that is not fetched in time is
// only slow.
//
// Both parts need the graph to be the storage's sole owner (see Ownership). A copy is thrown away
// if anything uses the tensor between the two.
#pragma once

#include "bus.hpp"
#include "custom_functions.hpp"

#include <set>

namespace kintsu {

// Smaller blocks cost more in calls than they give.
constexpr uint64_t least_moved_bytes = (1 << 20) + 1;

// Never zero, which PyTorch gives to each thread's first node. The highest number stays the
// highest.
inline uint64_t sequence_of(const Node &node) {
    return std::min(node.sequence_nr(), UINT64_MAX - 1) + 1;
}

// A node that has been seen.
struct Saver {
    WeakNode node;
    uint64_t sequence;
    const NodeKind *kind = nullptr;                     // Null if its tensors may not be read.
    std::vector<void *> addresses{};                    // Of those that are in the table.
    std::vector<std::pair<WeakNode, size_t>> parents{}; // Each with the index of its edge.
    bool has_hooks = false;
    int runs = 0;                 // That are under way.
    uint64_t ran_in = UINT64_MAX; // The pass.
};

struct Saved {
    void *address;
    uint64_t bytes, serial;
    kintsu_stream stream;
    bool is_on_host;
    std::vector<std::shared_ptr<Saver>> savers{};
    uint64_t next_use = 0; // The highest sequence number of a node that is yet to run, or zero.
    bool counts_as_movable = false;

    void *twin = nullptr;
    cudaEvent_t copied = nullptr;
    uint64_t version = 0; // When the copy began.

    bool takes_room() const {
        return !is_on_host || twin;
    }
};

class SavedTable {
  public:
    // The backward pass runs the newest nodes first, so the last here is needed first.
    struct ByUse {
        bool operator()(const Saved *a, const Saved *b) const {
            return std::tie(a->next_use, a->serial) < std::tie(b->next_use, b->serial);
        }
    };
    using Queue = std::set<Saved *, ByUse>;

    struct Totals {
        uint64_t away, leaving, returning; // `away` includes `returning`.
        uint64_t movable;
    };

    // References that must outlast the caller's lock, since dropping one may free tensors.
    struct Parked {
        std::vector<NodePtr> nodes;
        std::vector<WeakNode> parents;
        std::vector<std::shared_ptr<Saver>> savers;
    };

    SavedTable(int device, Bus &bus) : device_(device), bus_(bus) {
    }

    const Queue &taking_room() const {
        return queues_[1];
    }

    const Queue &wholly_away() const {
        return queues_[0];
    }

    const Totals &totals() const {
        return totals_;
    }

    // Needs no lock.
    bool is_empty() const {
        return !count_.load(std::memory_order_acquire);
    }

    Parked take_parked() {
        return std::exchange(parked_, {});
    }

    Saved *find(void *address) {
        auto found = table_.find(address);
        return found == table_.end() ? nullptr : &found->second;
    }

    // ---- Following the graph ----

    // Enters the node and all before it, as far as they are new. Gives whether it was.
    bool discover(Node *root, bool is_running = false) {
        if (!root || knows(*root)) return false;
        if (savers_.size() >= 2 * savers_after_sweep_ + savers_between_sweeps) sweep();
        enter(*root, !is_running);
        for (std::vector<Node *> stack{root}; !stack.empty();) {
            Node *node = stack.back();
            stack.pop_back();
            for (const auto &edge : node->next_edges()) {
                if (!edge.function || knows(*edge.function)) continue;
                enter(*edge.function, true);
                stack.push_back(edge.function.get());
            }
            note_edges(*node);
        }
        return true;
    }

    void note_edges(Node &parent) {
        const auto &edges = parent.next_edges();
        for (size_t i = 0; i < edges.size(); i++) {
            auto child = savers_.find(edges[i].function.get());
            if (child != savers_.end() && !child->second->addresses.empty())
                add_parent(*child->second, parent, i);
        }
    }

    std::shared_ptr<Saver> saver_of(Node &node) {
        return knows(node) ? savers_[&node] : nullptr;
    }

    // Unless the graph is kept, the engine now drops the node's tensors without a word.
    void end_run(const std::shared_ptr<Saver> &saver, bool keeps_graph) {
        parked_.savers.push_back(saver);
        saver->runs--;
        saver->ran_in = pass_;
        if (!keeps_graph) saver->kind = nullptr;
        for (void *address : saver->addresses)
            if (Saved *saved = find(address)) change(*saved, [&] { rank(*saved); });
        if (!keeps_graph) saver->addresses.clear();
    }

    void give_up(Node &node) {
        discover(&node, true);
        std::shared_ptr<Saver> saver = saver_of(node);
        for (void *address : saver->addresses)
            note_use(address);
        saver->runs++;
        end_run(saver, false);
    }

    // What a kept graph has saved will be needed again.
    void end_pass() {
        pass_++;
        for (auto &each : table_)
            change(each.second, [&] {
                rank(each.second);
                each.second.counts_as_movable = false;
            });
    }

    void count_movable() {
        for (auto &each : table_) {
            bool is_movable = ownership_of(each.second).sole_storage();
            change(each.second, [&] { each.second.counts_as_movable = is_movable; });
        }
    }

    void note_use(void *address) {
        if (!totals_.leaving && !totals_.returning) return;
        if (Saved *saved = find(address)) abandon(*saved);
    }

    void note_free(void *address) {
        if (auto stray = strays_.extract(address))
            (void)kintsu_framework_drop_twin(stray.mapped(), nullptr);
        if (Saved *saved = find(address)) erase(*saved);
        recount();
    }

    // What is on the host stays there.
    void forget_all() {
        while (!table_.empty())
            erase(table_.begin()->second);
        for (auto &each : savers_)
            parked_.savers.push_back(std::move(each.second));
        savers_.clear();
        savers_after_sweep_ = 0;
    }

    // A graph may name any block that was there during its capture.
    void freeze_present_blocks() {
        forget_all();
        last_frozen_serial_ = kintsu_framework_last_serial();
    }

    // ---- Moving. The caller has a Bus::Access. ----

    enum class Start {
        done,
        refused,
        no_room
    };

    bool may_move(Saved &saved) {
        return bus_.knows(saved.stream) && ownership_of(saved).sole_storage();
    }

    Start start_copy(Saved &saved) {
        Ownership ownership = ownership_of(saved);
        if (!bus_.knows(saved.stream) || !ownership.sole_storage()) return Start::refused;
        void *twin = nullptr;
        kintsu_status status = kintsu_framework_make_twin(saved.address, &twin);
        if (status == KINTSU_ERR_BUSY) return Start::refused;
        if (status == KINTSU_ERR_NO_MEMORY) return Start::no_room;
        check(status);
        change(saved, [&] { saved.twin = twin; });
        saved.version = ownership.version();
        try {
            saved.copied = bus_.start({twin, saved.address, saved.bytes, !saved.is_on_host});
        } catch (...) {
            abandon(saved);
            throw;
        }
        return Start::done;
    }

    // Gives whether the tensor has moved. Either way it has no twin afterwards.
    bool finish_move(Saved &saved) {
        bus_.finish(saved.copied, saved.stream);
        Ownership ownership = ownership_of(saved);
        c10::StorageImpl *storage = ownership.sole_storage();
        kintsu_piece block;
        if (!storage || ownership.version() != saved.version ||
            !kintsu_framework_is_movable(saved.address, &block) || block.serial != saved.serial) {
            check(kintsu_framework_drop_twin(detach_twin(saved), nullptr));
            return false;
        }
        void *twin = detach_twin(saved);
        point(*storage, twin);
        // Another thread may have unpacked the tensor meanwhile, and read either address.
        std::atomic_thread_fence(std::memory_order_seq_cst);
        if (!ownership.sole_storage() || kintsu_framework_move(saved.address, twin) != KINTSU_OK) {
            point(*storage, saved.address);
            strays_.emplace(saved.address, twin);
            return false;
        }
        readdress(saved, twin);
        return true;
    }

    void cancel_copy(Saved &saved) {
        bus_.finish(saved.copied, saved.stream);
        check(kintsu_framework_drop_twin(detach_twin(saved), nullptr));
    }

    // Needs no Bus::Access. The core holds both blocks until the copy is over, and the tensor will
    // not move again.
    void abandon(Saved &saved) noexcept {
        if (!saved.twin) return;
        kintsu_device_stream copying = bus_.stream_towards(!saved.is_on_host);
        (void)kintsu_framework_record_stream(saved.address, &copying);
        (void)kintsu_framework_drop_twin(detach_twin(saved), &copying);
    }

  private:
    static constexpr size_t savers_between_sweeps = 1024, most_parents = 8;

    // The address is one word, so that another thread reads the old one or the new one.
    static void point(c10::StorageImpl &storage, void *address) {
        c10::DataPtr &data = data_of(storage);
        c10::DataPtr other(address, address, data.get_deleter(), data.device());
        (void)data.release_context();
        data = std::move(other);
    }

    // A dead node's address may be a new one's.
    bool knows(Node &node) const {
        auto found = savers_.find(&node);
        return found != savers_.end() && !found->second->node.expired();
    }

    void enter(Node &node, bool may_read) {
        auto saver = std::make_shared<Saver>(Saver{weaken(node.getptr()), sequence_of(node)});
        if (auto dead = std::exchange(savers_[&node], saver)) parked_.savers.push_back(dead);
        int device = device_of(node);
        if (!may_read || (device >= 0 && device != device_)) return;
        const NodeKind &kind = kinds_.try_emplace(typeid(node), typeid(node)).first->second;
        THPFunction *function = kind.function_in(node);
        if (function && !lets_tensors_move(*function)) return;
        saver->kind = &kind;
        saver->kind->for_each_saved(node, [&](const SavedVariable &variable) {
            saver->has_hooks |= variable.has_hooks();
            Saved *saved = track(tensor_in(variable));
            if (!saved) return;
            if (!saved->savers.empty() && saved->savers.back() == saver) return;
            saver->addresses.push_back(saved->address);
            saved->savers.push_back(saver);
            change(*saved, [&] { saved->next_use = std::max(saved->next_use, saver->sequence); });
        });
    }

    Saved *track(const at::Tensor &tensor) {
        c10::StorageImpl *storage = cuda_storage_of(tensor);
        if (!storage || storage->nbytes() < least_moved_bytes || is_parameter(tensor))
            return nullptr;
        void *address = data_of(*storage).get();
        if (Saved *known = find(address)) return known;
        kintsu_piece block;
        if (!is_ours(*storage) || !kintsu_framework_is_movable(address, &block) ||
            block.device != device_ || block.serial <= last_frozen_serial_)
            return nullptr;
        Saved fresh{address, block.requested, block.serial, block.stream, block.on_host};
        Saved &saved = table_.emplace(address, std::move(fresh)).first->second;
        account(saved, true);
        recount();
        return &saved;
    }

    // Its node for the gradient holds it, so it could never move.
    static bool is_parameter(const at::Tensor &tensor) {
        const auto *view = torch::autograd::impl::get_view_autograd_meta(tensor);
        const auto *meta = torch::autograd::impl::get_autograd_meta(
            view && view->has_bw_view() ? view->get_backward_view().base_ : tensor);
        return meta && meta->requires_grad_ && !meta->grad_fn_;
    }

    // A node that may not be read counts as someone else.
    Ownership ownership_of(Saved &saved) {
        Ownership ownership(saved.address);
        if (strays_.count(saved.address)) return ownership;
        for (const auto &saver : saved.savers) {
            if (!saver->kind || saver->runs) continue;
            NodePtr node = saver->node.lock();
            if (!node) continue;
            parked_.nodes.push_back(node);
            if (is_whole(*saver, *node))
                saver->kind->for_each_saved(*node, [&](const auto &each) { ownership.add(each); });
        }
        return ownership;
    }

    // When a graph dies, PyTorch takes each node out of its last parent's edge and releases its
    // tensors, while a weak reference still reaches it. Once we hold a node that is still in an
    // edge, that can no longer happen.
    bool is_whole(const Saver &saver, const Node &node) {
        if (!has_parent(node)) return true;
        return std::any_of(saver.parents.rbegin(), saver.parents.rend(), [&](const auto &each) {
            NodePtr parent = each.first.lock();
            if (!parent) return false;
            parked_.nodes.push_back(parent);
            const auto &edges = parent->next_edges();
            return each.second < edges.size() && edges[each.second].function.get() == &node;
        });
    }

    // A node that lives for long may get a parent in every step.
    void add_parent(Saver &saver, Node &parent, size_t edge) {
        if (saver.parents.size() == most_parents) {
            parked_.parents.push_back(std::move(saver.parents.back().first));
            saver.parents.pop_back();
        }
        saver.parents.emplace_back(weaken(parent.getptr()), edge);
    }

    void rank(Saved &saved) {
        auto &savers = saved.savers;
        auto over = std::partition(savers.begin(), savers.end(), [](const auto &saver) {
            return saver->kind && !saver->node.expired();
        });
        std::move(over, savers.end(), std::back_inserter(parked_.savers));
        savers.erase(over, savers.end());
        saved.next_use = 0;
        for (const auto &saver : savers)
            if (saver->ran_in != pass_) saved.next_use = std::max(saved.next_use, saver->sequence);
    }

    void sweep() {
        for (auto each = savers_.begin(); each != savers_.end();) {
            bool is_dead = each->second->node.expired();
            if (is_dead) parked_.savers.push_back(std::move(each->second));
            each = is_dead ? savers_.erase(each) : std::next(each);
        }
        savers_after_sweep_ = savers_.size();
    }

    // One that no node has any more is in no queue, since it cannot move.
    void account(Saved &saved, bool in) {
        uint64_t bytes = in ? saved.bytes : 0 - saved.bytes;
        if (saved.is_on_host) totals_.away += bytes;
        if (saved.twin) (saved.is_on_host ? totals_.returning : totals_.leaving) += bytes;
        if (saved.counts_as_movable) totals_.movable += bytes;
        Queue &queue = queues_.at(saved.takes_room());
        if (!in)
            queue.erase(&saved);
        else if (!saved.savers.empty() || saved.twin)
            queue.insert(&saved);
    }

    template <class Change> void change(Saved &saved, Change make) {
        account(saved, false);
        make();
        account(saved, true);
    }

    void *detach_twin(Saved &saved) {
        void *twin = saved.twin;
        bus_.forget(std::exchange(saved.copied, nullptr));
        change(saved, [&] { saved.twin = nullptr; });
        return twin;
    }

    // The record itself stays where it is.
    void readdress(Saved &saved, void *address) {
        for (const auto &saver : saved.savers)
            std::replace(saver->addresses.begin(), saver->addresses.end(), saved.address, address);
        auto record = table_.extract(saved.address);
        record.key() = address;
        table_.insert(std::move(record));
        change(saved, [&] {
            saved.address = address;
            saved.is_on_host = !saved.is_on_host;
        });
    }

    void erase(Saved &saved) {
        abandon(saved);
        account(saved, false);
        for (auto &saver : saved.savers) {
            auto &addresses = saver->addresses;
            addresses.erase(std::remove(addresses.begin(), addresses.end(), saved.address),
                            addresses.end());
            parked_.savers.push_back(std::move(saver));
        }
        table_.erase(saved.address);
        recount();
    }

    void recount() {
        count_.store(table_.size() + strays_.size(), std::memory_order_release);
    }

    const int device_;
    Bus &bus_;
    std::unordered_map<void *, Saved> table_;
    std::array<Queue, 2> queues_;
    Totals totals_{};
    std::atomic<size_t> count_{0};
    std::unordered_map<void *, void *> strays_; // Twins that a tensor may have been seen in.
    std::unordered_map<Node *, std::shared_ptr<Saver>> savers_;
    size_t savers_after_sweep_ = 0;
    std::unordered_map<std::type_index, NodeKind> kinds_;
    Parked parked_;
    uint64_t pass_ = 0, last_frozen_serial_ = 0;
};

} // namespace kintsu
