// Runs a kernel's source on the CPU, one block at a time, with a coroutine for each thread. That
// tests indices, plans and barriers. It says nothing of streams, the memory model or speed.
//
// Every other call of kintsu_project runs blocks and threads in reverse order, so that a missing
// barrier changes the bits. A barrier that only some threads reach aborts.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
    unsigned x;
    constexpr dim3(unsigned count = 0) noexcept : x(count) {
    }
};

inline dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr unsigned MAX_THREADS = 1024;

void reverse_order();

// `before_block` runs ahead of each block's threads.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &before_block,
              const std::function<void()> &kernel);

void block_barrier();

struct Words {
    uint32_t at[6];
};

// Gives what each of the warp's 32 lanes offered. It lasts until the next exchange.
const Words *exchange(const Words &offered);

} // namespace emulator
