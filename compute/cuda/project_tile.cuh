// A warp's tile of a matrix product whose operands come in packs. The order along the summed axis
// is free as long as both operands agree on it, so a pack serves as a tensor core's fragment.
#pragma once

#include "project.cuh"

// Whether three products in TF32 take less time than one in float32. Other GPUs have slower tensor
// cores, or share their code with some that do.
#ifndef FAST_TF32
#define FAST_TF32 (__CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000)
#endif

namespace projection {

#if FAST_TF32
template <class E> constexpr bool on_tensor_cores = true;
#elif __CUDA_ARCH__ >= 800
template <class E> constexpr bool on_tensor_cores = !E::wide;
#else
template <class E> constexpr bool on_tensor_cores = false;
#endif

template <class E, int Rows, int Columns> struct Tile {
    // left(row, pack) and right(column, pack) give the packs from `first`: `count` of them, and
    // zeros after those up to CHUNK_PACKS.
    template <class Left, class Right>
    __device__ void add(uint32_t first, uint32_t count, Left left, Right right) {
        if constexpr (on_tensor_cores<E> && E::wide) {
            add_halves(first + pair(), left, right);
        } else if constexpr (on_tensor_cores<E>) {
            add_fragments(first + pair(), left, right);
        } else {
            // In a smaller tile, registers are needed for reads that are on their way.
#pragma unroll(Rows > 32 && E::wide ? 2 : 1)
            for (uint32_t pack = first; pack < first + count; pack++)
                add_scalars(pack, left, right);
        }
    }

    // Calls take(row, column, sums) for the thread's sums: those of an even column and the next.
    template <class Take> __device__ void finish(Take take) const {
#pragma unroll
        for (int own = 0; own < own_rows; own++) {
#pragma unroll
            for (int j = 0; j < Columns / 8; j++) {
                const float *two = sums[own / 2][j] + own % 2 * 2;
                take(row(own), 8 * j + 2 * pair(), float2{two[0], two[1]});
            }
        }
    }

  private:
    // The rows that a thread reads: row(0), row(1) and so on.
    static constexpr int own_rows = Rows / 8;

    // sums[i][j][2 * h + c] is at row(2 * i + h), and column 8 * j + 2 * pair() + c.
    float sums[Rows / 16][Columns / 8][4] = {};

    __device__ static uint32_t pair() {
        return threadIdx.x % 4;
    }
    __device__ static uint32_t row(int own) {
        return 8 * own + threadIdx.x % 32 / 4;
    }

    __device__ static void multiply(float (&c)[4], uint4 a, uint2 b) {
#define KINTSU_MMA(shape, type)                                                                    \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                            \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
        if constexpr (E::wide)
            KINTSU_MMA("m16n8k8", "tf32");
        else if constexpr (std::is_same_v<E, Element<KINTSU_BFLOAT16>>)
            KINTSU_MMA("m16n8k16", "bf16");
        else
            KINTSU_MMA("m16n8k16", "f16");
#undef KINTSU_MMA
    }

    __device__ static void multiply(float (&c)[4], uint4 top, uint4 bottom, uint4 b) {
        multiply(c, {top.x, bottom.x, top.y, bottom.y}, {b.x, b.y});
        multiply(c, {top.z, bottom.z, top.w, bottom.w}, {b.z, b.w});
    }

    // Float32 values, each as the sum of two in TF32, which has 11 of its 24 bits.
    struct Halves {
        uint4 high, low;

        __device__ static void split(uint32_t bits, uint32_t &high, uint32_t &low) {
            // Adding about half of the last place rounds it, and this way cannot overflow.
            high = __float_as_uint(__fmul_rz(__uint_as_float(bits), 1.00035F)) & ~0x1fffU;
            low = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
        }

        __device__ void set(uint4 pack) {
            split(pack.x, high.x, low.x);
            split(pack.y, high.y, low.y);
            split(pack.z, high.z, low.z);
            split(pack.w, high.w, low.w);
        }
    };

    // Tensor cores round their sums toward zero, which would add up. So the long sum is made here.
    template <class Left, class Right>
    __device__ void add_halves(uint32_t pack, Left left, Right right) {
        Halves b[Columns / 8];
#pragma unroll
        for (int j = 0; j < Columns / 8; j++)
            b[j].set(right(row(j), pack));
#pragma unroll
        for (int i = 0; i < Rows / 16; i++) {
            Halves top, bottom;
            top.set(left(row(2 * i), pack));
            bottom.set(left(row(2 * i + 1), pack));
#pragma unroll
            for (int j = 0; j < Columns / 8; j++) {
                float few[4] = {};
                multiply(few, top.low, bottom.low, b[j].high);
                multiply(few, top.high, bottom.high, b[j].low);
                multiply(few, top.high, bottom.high, b[j].high);
#pragma unroll
                for (int k = 0; k < 4; k++)
                    sums[i][j][k] += few[k];
            }
        }
    }

    template <class Left, class Right>
    __device__ void add_fragments(uint32_t pack, Left left, Right right) {
        uint4 b[Columns / 8];
#pragma unroll
        for (int j = 0; j < Columns / 8; j++)
            b[j] = right(row(j), pack);
#pragma unroll
        for (int i = 0; i < Rows / 16; i++) {
            uint4 top = left(row(2 * i), pack), bottom = left(row(2 * i + 1), pack);
#pragma unroll
            for (int j = 0; j < Columns / 8; j++)
                multiply(sums[i][j], top, bottom, b[j]);
        }
    }

    template <class Left, class Right>
    __device__ void add_scalars(uint32_t pack, Left left, Right right) {
        uint4 a[own_rows];
#pragma unroll
        for (int own = 0; own < own_rows; own++)
            a[own] = left(row(own), pack);
#pragma unroll
        for (int j = 0; j < Columns / 4; j++) {
            uint4 b = right(j / 2 * 8 + 2 * pair() + j % 2, pack);
#pragma unroll
            for (int k = 0; k < E::per_pack; k++) {
#pragma unroll
                for (int own = 0; own < own_rows; own++)
                    sums[own / 2][j / 2][own % 2 * 2 + j % 2] +=
                        E::unpack(a[own], k) * E::unpack(b, k);
            }
        }
    }
};

} // namespace projection
