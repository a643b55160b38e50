// A block's tile of a matrix product whose operands come in packs, straight from memory. Every warp
// computes the whole tile over its own chunks of the summed axis. The order along that axis is free
// as long as both operands agree on it, so a pack serves as a tensor core's fragment as it is.
#pragma once

#include "project.cuh"

namespace projection {

template <class E, int Rows, int Columns, int Warps> struct Tile {
    static constexpr int rows = Rows, columns = Columns, warps = Warps, threads = Warps * 32;
    // The rows that a thread reads: row(0), row(1) and so on.
    static constexpr int own_rows = Rows / 8;

    // sums[i][j][2 * h + c] is at row(2 * i + h), and column 8 * j + 2 * pair() + c.
    float sums[Rows / 16][Columns / 8][4] = {};

    __device__ static int warp() {
        return int(threadIdx.x / 32);
    }
    __device__ static int pair() {
        return int(threadIdx.x % 4);
    }
    __device__ static int row(int own) {
        return 8 * own + int(threadIdx.x % 32 / 4);
    }

    // left(own, pack) gives a pack of row(own), and right(column, pack) one of that column.
    template <class Left, class Right> __device__ void add(uint64_t chunk, Left left, Right right) {
#if __CUDA_ARCH__ >= 800
        constexpr bool on_tensor_cores = !E::wide;
#else
        constexpr bool on_tensor_cores = false;
#endif
        if constexpr (on_tensor_cores) {
            add_fragments(chunk * CHUNK_PACKS + pair(), left, right);
        } else {
#pragma unroll 2
            for (int pack = 0; pack < CHUNK_PACKS; pack++)
                add_scalars(chunk * CHUNK_PACKS + pack, left, right);
        }
    }

    // Adds the warps' sums in order, and calls take(row, column, sum) once for each place.
    template <class Take> __device__ void finish(Take take) const {
        __shared__ __align__(8) float shares[Warps][16][Columns + 8];
#pragma unroll
        for (int i = 0; i < Rows / 16; i++) {
            if (i > 0) __syncthreads();
#pragma unroll
            for (int j = 0; j < Columns / 8; j++) {
#pragma unroll
                for (int h = 0; h < 2; h++)
                    *reinterpret_cast<float2 *>(&shares[warp()][row(h)][8 * j + 2 * pair()]) = {
                        sums[i][j][2 * h], sums[i][j][2 * h + 1]};
            }
            __syncthreads();
            for (int at = int(threadIdx.x); at < 16 * Columns; at += threads) {
                float sum = 0;
#pragma unroll
                for (int other = 0; other < Warps; other++)
                    sum += shares[other][at / Columns][at % Columns];
                take(16 * i + at / Columns, at % Columns, sum);
            }
        }
    }

  private:
    __device__ static void multiply(float (&c)[4], uint4 a, uint2 b) {
#define KINTSU_MMA(type)                                                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
        if constexpr (std::is_same_v<E, Element<KINTSU_BFLOAT16>>)
            KINTSU_MMA("bf16");
        else
            KINTSU_MMA("f16");
#undef KINTSU_MMA
    }

    template <class Left, class Right>
    __device__ void add_fragments(uint64_t pack, Left left, Right right) {
        uint4 a[own_rows], b[Columns / 8];
#pragma unroll
        for (int own = 0; own < own_rows; own++)
            a[own] = left(own, pack);
#pragma unroll
        for (int j = 0; j < Columns / 8; j++)
            b[j] = right(row(j), pack);
#pragma unroll
        for (int j = 0; j < Columns / 8; j++) {
#pragma unroll
            for (int i = 0; i < Rows / 16; i++) {
                uint4 top = a[2 * i], bottom = a[2 * i + 1];
                multiply(sums[i][j], {top.x, bottom.x, top.y, bottom.y}, {b[j].x, b[j].y});
                multiply(sums[i][j], {top.z, bottom.z, top.w, bottom.w}, {b[j].z, b[j].w});
            }
        }
    }

    template <class Left, class Right>
    __device__ void add_scalars(uint64_t pack, Left left, Right right) {
        uint4 a[own_rows];
#pragma unroll
        for (int own = 0; own < own_rows; own++)
            a[own] = left(own, pack);
#pragma unroll
        for (int j = 0; j < Columns / 4; j++) {
            uint4 b = right(j / 2 * 8 + 2 * pair() + j % 2, pack);
#pragma unroll
            for (int own = 0; own < own_rows; own++) {
#pragma unroll
                for (int k = 0; k < E::per_pack; k++)
                    sums[own / 2][j / 2][own % 2 * 2 + j % 2] +=
                        E::unpack(a[own], k) * E::unpack(b, k);
            }
        }
    }
};

} // namespace projection
