// Many threads on many streams, under a limit that their blocks keep reaching.
#include "blocks.cuh"

#include <atomic>
#include <cmath>
#include <optional>
#include <random>
#include <thread>

namespace {

constexpr int THREAD_COUNT = 8, STEPS = 3000, SLOTS = 16;
constexpr size_t LIMIT_BYTES = 448 * MIB;

std::atomic<uint32_t> next_tag{1};

class Worker {
  public:
    explicit Worker(int index) : kind(index % CREATED_KINDS), random(index), side(kind) {
        own.emplace(kind);
    }

    void run() {
        for (int step = 0; step < STEPS; step++) {
            Slot &slot = slots[random() % SLOTS];
            if (slot.block.words) retire(slot);
            create(slot);
            if (one_in(200)) replace_stream();
            if (one_in(1000)) KINTSU(kintsu_trim(0, LIMIT_BYTES / 2, nullptr));
        }
        for (Slot &slot : slots)
            if (slot.block.words) retire(slot);
    }

  private:
    struct Slot {
        Block block;
        uint32_t tag;
    };

    bool one_in(unsigned count) {
        return random() % count == 0;
    }

    void create(Slot &slot) {
        double log2_words = std::uniform_real_distribution<>(6, 22)(random); // Up to 32 MiB.
        slot = {{nullptr, static_cast<size_t>(std::exp2(log2_words)) * 8}, next_tag++};
        Block &block = slot.block;
        kintsu_status status = one_in(20) ? kintsu_malloc(&block.words, block.bytes)
                                          : kintsu_malloc_async(&block.words, block.bytes, *own);
        if (status == KINTSU_ERR_NO_MEMORY) return;
        KINTSU(status);
        fill(block, slot.tag, *own);
    }

    // The last use comes late, so that the block is freed well before the device is done with it.
    void retire(const Slot &slot) {
        bool on_side = one_in(4);
        cudaStream_t user = on_side ? side : *own;
        if (on_side) wait_for(side, *own);
        if (one_in(4)) dawdle(300, user);
        verify(slot.block, slot.tag, user);

        if (one_in(100)) {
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
    }

    int kind;
    std::mt19937 random;
    Stream side;
    std::optional<Stream> own;
    Slot slots[SLOTS] = {};
};

} // namespace

GPU_TEST(many_threads_on_many_streams_keep_their_data_near_the_limit) {
    KINTSU(kintsu_set_limit(0, LIMIT_BYTES));
    KINTSU(kintsu_set_option("max_views", "8"));
    std::vector<std::thread> threads;
    for (int i = 0; i < THREAD_COUNT; i++)
        threads.emplace_back([i] {
            CUDA(cudaSetDevice(0));
            Worker(i).run();
        });
    for (std::thread &thread : threads)
        thread.join();
    finish_device();

    kintsu_stats end = stats();
    ck_assert_uint_eq(end.live_blocks, 0);
    ck_assert_uint_le(end.at_peak.reserved, LIMIT_BYTES);
    ck_assert_uint_gt(end.at_peak.reserved, LIMIT_BYTES / 10 * 9);
    ck_assert_uint_gt(end.allocations, THREAD_COUNT * STEPS / 2);
    ck_assert_uint_gt(end.views_built, 8);
    ck_assert_uint_gt(end.waits, 0);
}
