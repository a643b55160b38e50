#include "emulator.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ucontext.h>

// Callers must not assume that these keep a register or leave memory alone.
#ifdef __clang__
#define SWITCHES [[gnu::noinline, gnu::no_sanitize_address]]
#else
#define SWITCHES [[gnu::noipa, gnu::no_sanitize_address]]
#endif

namespace emulator {
namespace {

constexpr unsigned LANES = 32;
constexpr size_t STACK_BYTES = 64 << 10;

enum class State {
    AT_EXCHANGE,
    AT_BARRIER,
    DONE
};

using Jump = void *[5];

struct Thread {
    Jump resume;
    State state;
    bool started;
    unsigned exchanges;
};

Thread all[MAX_THREADS];
alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
// A lane may make its next offer while others still read this one.
Words offers[2][MAX_THREADS];
Jump scheduler;
const std::function<void()> *body;
bool reversed;

void expect(bool holds, const char *what) {
    if (holds) return;
    (void)std::fprintf(stderr, "block %u: %s\n", blockIdx.x, what);
    std::abort();
}

// swapcontext would make a system call at each of many millions of switches.
SWITCHES void jump(Jump to) {
    __builtin_longjmp(to, 1);
}

SWITCHES void pause(State state) {
    all[threadIdx.x].state = state;
    if (!__builtin_setjmp(all[threadIdx.x].resume)) jump(scheduler);
}

void live() {
    for (;;) {
        (*body)();
        pause(State::DONE);
    }
}

SWITCHES void start(unsigned index) {
    static ucontext_t context;
    expect(getcontext(&context) == 0, "cannot make a coroutine");
    context.uc_stack = {stacks[index], 0, STACK_BYTES};
    makecontext(&context, live, 0);
    all[index].started = true;
    setcontext(&context);
}

SWITCHES void resume(unsigned index) {
    threadIdx = index;
    if (__builtin_setjmp(scheduler)) return;
    if (all[index].started) jump(all[index].resume);
    start(index);
}

unsigned in_order(unsigned index, unsigned count) {
    return reversed ? count - 1 - index : index;
}

unsigned count(unsigned first, unsigned threads, State state) {
    return unsigned(std::count_if(all + first, all + first + threads,
                                  [&](const Thread &thread) { return thread.state == state; }));
}

void run_warp(unsigned first) {
    for (unsigned waiting = LANES; waiting;) {
        for (unsigned lane = 0; lane < LANES; lane++)
            resume(first + in_order(lane, LANES));
        waiting = count(first, LANES, State::AT_EXCHANGE);
        expect(waiting % LANES == 0, "only some lanes reached a warp's instruction");
    }
}

void run_block(unsigned threads) {
    for (unsigned i = 0; i < threads; i++)
        all[i].exchanges = 0;
    for (unsigned waiting = threads; waiting;) {
        for (unsigned warp = 0; warp < threads / LANES; warp++)
            run_warp(in_order(warp, threads / LANES) * LANES);
        waiting = count(0, threads, State::AT_BARRIER);
        expect(waiting % threads == 0, "only some threads reached a barrier");
    }
}

} // namespace

void reverse_order() {
    reversed = !reversed;
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &before_block,
              const std::function<void()> &kernel) {
    expect(blocks && threads && threads <= MAX_THREADS && threads % LANES == 0, "a bad launch");
    body = &kernel;
    gridDim = blocks;
    for (unsigned block = 0; block < blocks; block++) {
        blockIdx = in_order(block, blocks);
        before_block();
        run_block(threads);
    }
    body = nullptr;
}

void block_barrier() {
    pause(State::AT_BARRIER);
}

const Words *exchange(const Words &offered) {
    Words *round = offers[all[threadIdx.x].exchanges++ % 2];
    round[threadIdx.x] = offered;
    pause(State::AT_EXCHANGE);
    return round + threadIdx.x / LANES * LANES;
}

} // namespace emulator
