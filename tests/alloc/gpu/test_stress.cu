// Many threads on many streams, whose blocks keep reaching the limit. Kernels fill and check every
// byte of every block.
#include "blocks.cuh"

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <unistd.h>

namespace {

// A thread has `slots` blocks of this class, with sizes that are uniform in their logarithm.
struct SizeClass {
    double least_bytes, most_bytes;
    int slots;
    double weight; // How often one is replaced.
};

struct Load {
    int threads;
    uint64_t operations;
    std::vector<SizeClass> classes;
    unsigned rarity; // Multiplies the steps between the costly things: waits, trims, graphs.
    size_t trim_bytes;
};

struct Counts {
    std::atomic<uint64_t> operations, streams, generations, graphs, trims;
    std::atomic<size_t> least_bytes{SIZE_MAX}, most_bytes;
} counts;

std::atomic<uint32_t> last_tag;

class Worker {
  public:
    Worker(int index, const Load &its_load)
        : load(its_load), kind(index % CREATED_KINDS), random(index), side(kind) {
        own.emplace(kind);
        std::vector<double> weights;
        for (const SizeClass &sizes : load.classes) {
            slots.insert(slots.end(), sizes.slots, {{}, 0, &sizes});
            weights.insert(weights.end(), sizes.slots, sizes.weight / sizes.slots);
        }
        pick = {weights.begin(), weights.end()};
    }

    void run() {
        for (Slot &slot : slots)
            create(slot);
        while (counts.operations < load.operations) {
            Slot &slot = slots[pick(random)];
            retire(slot);
            create(slot);
            if (one_in(50)) use_generation();
            if (rarely(200)) replace_stream();
            if (rarely(1000)) use_graph();
            if (rarely(1000)) trim();
        }
        for (Slot &slot : slots)
            retire(slot);
    }

  private:
    struct Slot {
        Block block;
        uint32_t tag;
        const SizeClass *sizes;
    };

    bool one_in(unsigned count) {
        return random() % count == 0;
    }

    bool rarely(unsigned count) {
        return one_in(count * load.rarity);
    }

    // The ends of the range come up now and then.
    size_t size_in(const SizeClass &sizes) {
        double share = std::uniform_real_distribution<>(-0.02, 1.02)(random);
        double ratio = sizes.most_bytes / sizes.least_bytes;
        return std::lround(sizes.least_bytes * std::pow(ratio, std::fmin(std::fmax(share, 0), 1)));
    }

    // Leaves the slot empty if there is no room.
    void create(Slot &slot, bool may_be_unordered = true) {
        slot.block = {nullptr, size_in(*slot.sizes)};
        slot.tag = ++last_tag % (1U << 23);
        Block &block = slot.block;
        kintsu_status status = may_be_unordered && one_in(20)
                                   ? kintsu_malloc(&block.words, block.bytes)
                                   : kintsu_malloc_async(&block.words, block.bytes, *own);
        if (status == KINTSU_ERR_NO_MEMORY) return;
        KINTSU(status);
        counts.operations++;
        if (block.bytes < counts.least_bytes) counts.least_bytes = block.bytes;
        if (block.bytes > counts.most_bytes) counts.most_bytes = block.bytes;
        fill(block, slot.tag, *own);
    }

    // The last use comes late, so that the block is freed well before the device is done with it.
    void retire(const Slot &slot) {
        if (!slot.block.words) return;
        counts.operations++;
        bool on_side = one_in(4 + load.rarity / 4);
        cudaStream_t user = on_side ? side : *own;
        if (on_side) wait_for(side, *own);
        if (rarely(4)) dawdle(300, user);
        verify(slot.block, slot.tag, user);

        if (rarely(100)) {
            release(slot.block);
        } else if (on_side && one_in(2)) {
            KINTSU(kintsu_record_stream(slot.block.words, side));
            release(slot.block, *own);
        } else {
            release(slot.block, user);
        }
    }

    void replace_stream() {
        wait_for(side, *own);
        own.emplace(kind);
        wait_for(*own, side);
        counts.streams++;
    }

    void use_generation() {
        kintsu_generation generation;
        std::vector<Slot> members(3, {{}, 0, &load.classes.front()});
        KINTSU(kintsu_generation_begin(&generation));
        for (Slot &slot : members)
            create(slot, false);
        for (const Slot &slot : members)
            if (slot.block.words) verify(slot.block, slot.tag, *own);
        KINTSU(kintsu_generation_free(generation));
        counts.generations++;
    }

    // Its pool is released while the replays are still queued.
    void use_graph() {
        kintsu_pool pool = create_pool();
        Graph graph(*own, pool, [&] {
            for (int i = 0; i < 3; i++) {
                Slot slot = {{}, 0, &load.classes[i % 2 % load.classes.size()]};
                create(slot, false);
                dawdle(100, *own);
                if (slot.block.words) verify(slot.block, slot.tag, *own);
                release(slot.block, *own);
            }
        });
        graph.launch(*own);
        graph.launch(*own);
        KINTSU(kintsu_pool_release(pool));
        counts.graphs++;
    }

    void trim() {
        KINTSU(kintsu_trim(0, load.trim_bytes, nullptr));
        counts.trims++;
    }

    const Load &load;
    int kind;
    std::mt19937 random;
    std::discrete_distribution<> pick;
    Stream side;
    std::optional<Stream> own;
    std::vector<Slot> slots;
};

// Fails if no thread gets anywhere for half a minute.
void run(const Load &load) {
    std::vector<std::thread> threads;
    std::atomic<int> running{load.threads};
    for (int i = 0; i < load.threads; i++)
        threads.emplace_back([&, i] {
            // Another thread's capture would otherwise forbid half of CUDA here.
            cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
            CUDA(cudaSetDevice(0));
            CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
            Worker(i, load).run();
            running--;
        });
    for (uint64_t seen = 0, idle_ticks = 0; running; seen = counts.operations) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        idle_ticks = counts.operations == seen ? idle_ticks + 1 : 0;
        EXPECT(idle_ticks < 300);
    }
    for (std::thread &thread : threads)
        thread.join();
    finish_device();
    EXPECT(stats().live_blocks == 0);
}

} // namespace

GPU_TEST(many_threads_on_many_streams_keep_their_data_near_a_limit) {
    constexpr size_t LIMIT_BYTES = 448 * MIB;
    KINTSU(kintsu_set_limit(0, LIMIT_BYTES));
    KINTSU(kintsu_set_option("max_views", "8"));
    run({8, 48000, {{512, 32 * MIB, 16, 1}}, 1, LIMIT_BYTES / 2});

    kintsu_stats end = stats();
    ck_assert_uint_le(end.at_peak.reserved, LIMIT_BYTES);
    ck_assert_uint_gt(end.at_peak.reserved, LIMIT_BYTES / 10 * 9);
    ck_assert_uint_gt(end.views_built, 8);
    ck_assert_uint_gt(end.waits, 0);
}

// KINTSU_TEST_SCALE multiplies its million operations.
GPU_TEST(soak) {
    const char *scale = std::getenv("KINTSU_TEST_SCALE");
    size_t total_bytes = device_free_bytes();
    double largest = std::fmin(8 * GIB, total_bytes / 9);
    Load load = {16,
                 1000000 * (scale ? std::stoull(scale) : 1),
                 {{1, MIB, 200, 1}, {MIB, 64 * MIB, 24, 3e-3}, {64 * MIB, largest, 3, 1e-4}},
                 25,
                 total_bytes / 10 * 8};

    // CUDA keeps what its own streams and graphs have needed, so they come before the baseline.
    run({16, 20000, {{1, MIB, 1, 1}}, 1, 0});
    KINTSU(kintsu_trim(0, 0, nullptr));
    size_t free_before = device_free_bytes();
    counts.operations = counts.streams = counts.generations = counts.graphs = counts.trims = 0;

    std::string own = "$(readlink /proc/" + std::to_string(getpid()) + "/exe)";
    FILE *pipe = popen(("exec \"$(dirname \"" + own + "\")/neighbour\"").c_str(), "w");
    EXPECT(pipe);
    for (int tries = 0; device_free_bytes() + total_bytes / 40 > free_before; tries++) {
        EXPECT(tries < 2000); // Until it has started, and taken its first.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    auto start = std::chrono::steady_clock::now();
    run(load);
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    ck_assert_int_eq(pclose(pipe), 0);
    kintsu_stats end = stats();
    KINTSU(kintsu_trim(0, 0, nullptr));
    long lost_bytes = long(free_before) - long(device_free_bytes());

    std::printf(
        "%lu operations in %.0f s, of %zu to %zu bytes; %lu generations, %lu graphs, %lu new "
        "streams, %lu trims\n%lu MiB at the peak, of %zu; %lu views, %lu waits, %lu requests "
        "out of memory; the driver has %ld bytes less\n",
        counts.operations.load(), seconds.count(), counts.least_bytes.load(),
        counts.most_bytes.load(), counts.generations.load(), counts.graphs.load(),
        counts.streams.load(), counts.trims.load(), end.at_peak.reserved / MIB, free_before / MIB,
        end.views_built, end.waits, end.out_of_memory_errors, lost_bytes);
    std::fflush(stdout);
    ck_assert_uint_eq(stats().now.reserved, 0);
    ck_assert_int_le(lost_bytes, PAGE_TABLE_BYTES);
    // A refusal may come while the neighbour has its quarter.
    ck_assert_uint_gt(end.at_peak.reserved, free_before / 4 * 3 - uint64_t(largest));
    ck_assert_uint_gt(end.out_of_memory_errors, 0);
    ck_assert_uint_gt(counts.graphs, 0);
}
