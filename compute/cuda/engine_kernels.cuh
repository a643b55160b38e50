// The engine's own kernels: see backend.h. Every sum has a fixed order.
#pragma once

#include "engine/backend.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace engine {

constexpr int THREADS = 256;

// Each thread converts this many elements, whose loads are all in flight together.
constexpr int UNROLL = 4;
constexpr uint64_t TILE = THREADS * UNROLL;

// Arithmetic is in Real, which is double only if a double is read or written.
template <class Real> __device__ Real load(const matrix &from, uint64_t index) {
    switch (from.dtype) {
    case KINTSU_FLOAT32:
        return static_cast<const float *>(from.data)[index];
    case KINTSU_BFLOAT16:
        return __bfloat162float(static_cast<const __nv_bfloat16 *>(from.data)[index]);
    case KINTSU_FLOAT16:
        return __half2float(static_cast<const __half *>(from.data)[index]);
    default:
        return static_cast<Real>(static_cast<const double *>(from.data)[index]);
    }
}

// Gives the value as it was stored.
template <class Real> __device__ Real store(const matrix &to, uint64_t index, Real value) {
    auto single = static_cast<float>(value);
    switch (to.dtype) {
    case KINTSU_FLOAT32:
        return static_cast<float *>(to.data)[index] = single;
    case KINTSU_BFLOAT16:
        return __bfloat162float(static_cast<__nv_bfloat16 *>(to.data)[index] =
                                    __float2bfloat16(single));
    case KINTSU_FLOAT16:
        return __half2float(static_cast<__half *>(to.data)[index] = __float2half(single));
    default:
        static_cast<double *>(to.data)[index] = value;
        return value;
    }
}

template <class Real> __global__ void __launch_bounds__(THREADS) convert(conversion what) {
    uint64_t tiles_per_row = (what.width + TILE - 1) / TILE;
    for (uint64_t tile = blockIdx.x; tile < what.rows * tiles_per_row; tile += gridDim.x) {
        uint64_t row = what.rows == 1 ? 0 : tile / tiles_per_row;
        uint64_t first = (tile - row * tiles_per_row) * TILE + threadIdx.x;
        Real values[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            uint64_t column = first + i * THREADS;
            values[i] = column < what.width && what.from.data
                            ? load<Real>(what.from, row * what.from.pitch + column)
                            : 1;
        }
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            uint64_t column = first + i * THREADS;
            if (column >= what.width) break;
            uint64_t at = row * what.to.pitch + column;
            Real value = values[i] * static_cast<Real>(what.scale);
            if (what.adds) value += load<Real>(what.to, at);
            if (what.to.data) value = store(what.to, at, value);
            if (what.first_bad && !isfinite(value))
                atomicMin(reinterpret_cast<unsigned long long *>(what.first_bad),
                          row * what.width + column);
        }
    }
}

// Knuth's error-free sum. The intrinsics keep the compiler from rearranging it.
__global__ void __launch_bounds__(THREADS)
    fold(float *__restrict__ total, float *__restrict__ recent, uint64_t count) {
#pragma unroll 4
    for (uint64_t i = blockIdx.x * uint64_t{THREADS} + threadIdx.x; i < count;
         i += gridDim.x * uint64_t{THREADS}) {
        float a = total[i];
        float b = recent[i];
        float sum = __fadd_rn(a, b);
        float b_part = __fsub_rn(sum, a);
        total[i] = sum;
        recent[i] = __fadd_rn(__fsub_rn(a, __fsub_rn(sum, b_part)), __fsub_rn(b, b_part));
    }
}

__global__ void __launch_bounds__(THREADS)
    sum_slices(const float *__restrict__ slices, uint64_t slice_count, uint64_t count, float *to) {
    for (uint64_t i = blockIdx.x * uint64_t{THREADS} + threadIdx.x; i < count;
         i += gridDim.x * uint64_t{THREADS}) {
        double sum = 0;
#pragma unroll 8
        for (uint64_t slice = 0; slice < slice_count; slice++)
            sum += slices[slice * count + i];
        to[i] = static_cast<float>(sum);
    }
}

// A block for each row. A thread sums a few products in float32, and those sums in float64.
constexpr int DOT_THREADS = 1024;

__global__ void __launch_bounds__(DOT_THREADS)
    dot_rows(matrix a, matrix b, uint64_t rows, uint64_t width, float *to, uint64_t to_pitch) {
    __shared__ double sums[DOT_THREADS];
    for (uint64_t row = blockIdx.x; row < rows; row += gridDim.x) {
        double sum = 0;
        for (uint64_t first = threadIdx.x; first < width; first += DOT_THREADS * UNROLL) {
            float few = 0;
#pragma unroll
            for (int i = 0; i < UNROLL; i++) {
                uint64_t column = first + i * DOT_THREADS;
                if (column < width)
                    few += load<float>(a, row * a.pitch + column) *
                           load<float>(b, row * b.pitch + column);
            }
            sum += few;
        }
        sums[threadIdx.x] = sum;
        for (unsigned half = DOT_THREADS / 2; half; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
        }
        if (!threadIdx.x) to[row * to_pitch] = static_cast<float>(sums[0]);
        __syncthreads();
    }
}

} // namespace engine
