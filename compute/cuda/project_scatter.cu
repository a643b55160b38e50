// SJLT over whole gradients. A block keeps one part of the sums of up to four samples in shared
// memory, and streams a segment of their values through it, a tile at a time.
#include "project.cuh"

#include <cuda_pipeline_primitives.h>

namespace projection {
namespace {

// Side by side, a slot's sums take one access.
template <int Rows> struct alignas(Rows * sizeof(float)) Slot { float sums[Rows]; };

// The samples' values. A stage has a line for each, which is copied in aligned packs, and so has
// its tile's first value where the sample has its first in a pack.
template <class E, int Rows> struct Lines {
    using Bits = typename E::Bits;
    const Bits *rows[Rows];
    uint32_t shifts[Rows];
    uint64_t length;
    uint32_t pitch; // In packs.

    // Rows beyond the batch read its last one, and are dropped at the end.
    __device__ Lines(const scatter_job &job, uint64_t sample)
        : length(job.length), pitch(job.schedule.tile_length / E::per_pack + 1) {
#pragma unroll
        for (int row = 0; row < Rows; row++) {
            rows[row] = static_cast<const Bits *>(job.from.data) +
                        min(sample + row, job.samples - 1) * job.from.sample_stride;
            shifts[row] = uint32_t(uintptr_t(rows[row]) % PACK_BYTES / sizeof(Bits));
        }
    }

    __device__ void fill(uint4 *stage, uint64_t start, uint64_t end) const {
        constexpr uint32_t apart = SCATTER_THREADS * E::per_pack;
        uint32_t own = threadIdx.x * E::per_pack;
        if (start && end + E::per_pack <= length) {
#pragma unroll
            for (int row = 0; row < Rows; row++) {
                auto *to = reinterpret_cast<Bits *>(stage + row * pitch) + own;
                const Bits *from = rows[row] + (start + own - shifts[row]);
                int left = int(uint32_t(end - start) + shifts[row] - own);
#pragma unroll
                for (int at = 0; at < SCATTER_MAX_TILE && at < left; at += apart)
                    __pipeline_memcpy_async(to + at, from + at, PACK_BYTES);
            }
            return;
        }
#pragma unroll
        for (int row = 0; row < Rows; row++) {
#pragma unroll 1
            for (uint32_t at = own; at < uint32_t(end - start) + shifts[row]; at += apart)
                copy_within(reinterpret_cast<Bits *>(stage + row * pitch) + at, rows[row],
                            int64_t(start + at) - shifts[row]);
        }
    }

    // A pack may reach beyond the sample's ends.
    __device__ void copy_within(Bits *to, const Bits *row, int64_t at) const {
        if (at >= 0 && uint64_t(at) + E::per_pack <= length)
            return __pipeline_memcpy_async(to, row + at, PACK_BYTES);
#pragma unroll
        for (int i = 0; i < E::per_pack; i++)
            if (uint64_t(at + i) < length) to[i] = row[at + i];
    }

    __device__ float value(const uint4 *stage, int row, uint32_t place) const {
        return E::value((reinterpret_cast<const Bits *>(stage + row * pitch) + shifts[row])[place]);
    }
};

// All the reads come before any write, so a code goes on from the one before it in the same slot.
template <class E, int Rows>
__device__ void add_tile(Slot<Rows> *slots, const Lines<E, Rows> &lines, const uint4 *stage,
                         uint4 first, uint4 second) {
    const uint32_t codes[SCATTER_CODES] = {first.x,  first.y,  first.z,  first.w,
                                           second.x, second.y, second.z, second.w};
    Slot<Rows> *places[SCATTER_CODES], terms[SCATTER_CODES], sums[SCATTER_CODES];
#pragma unroll
    for (int i = 0; i < SCATTER_CODES; i++) {
#pragma unroll
        for (int row = 0; row < Rows; row++)
            terms[i].sums[row] = lines.value(stage, row, CODE_PLACE(codes[i]));
        places[i] = slots + (codes[i] >> CODE_SLOT_SHIFT);
        sums[i] = *places[i];
    }
#pragma unroll
    for (int i = 0; i < SCATTER_CODES; i++) {
        float sign = __uint_as_float(codes[i] * (0x80000000 / CODE_NEGATIVE) + 0x3f800000);
        if (i && places[i] == places[i - 1]) sums[i] = sums[i - 1];
#pragma unroll
        for (int row = 0; row < Rows; row++)
            sums[i].sums[row] += sign * terms[i].sums[row];
        *places[i] = sums[i];
    }
}

template <int Rows>
__device__ void deliver_slots(const scatter_job &job, const Slot<Rows> *slots, uint32_t part,
                              uint32_t segment, uint64_t sample) {
    uint32_t width = job.schedule.part_width, first = part * width;
    for (uint32_t column = threadIdx.x; column < min(width, job.width - first);
         column += SCATTER_THREADS) {
        Slot<Rows> all = slots[column];
        for (uint32_t replica = 1; replica < job.schedule.replicas; replica++) {
            Slot<Rows> slot = slots[replica * width + column];
#pragma unroll
            for (int row = 0; row < Rows; row++)
                all.sums[row] += slot.sums[row];
        }
#pragma unroll
        for (int row = 0; row < Rows; row++)
            if (sample + row < job.samples)
                deliver(job.to, segment * job.samples + sample + row, first + column,
                        all.sums[row]);
    }
}

template <class E, int Rows>
__global__ __launch_bounds__(SCATTER_THREADS, 1) void scatter_kernel(const scatter_job job) {
    extern __shared__ float4 shared[];
    const schedule &plan = job.schedule;
    let_next_start();
    // Neighbouring blocks have the same segment, so its values and codes come from memory once.
    uint32_t blocks = gridDim.x / job.segments;
    uint32_t segment = blockIdx.x / blocks, part = blockIdx.x % plan.parts;
    uint64_t sample = uint64_t(blockIdx.x % blocks / plan.parts) * Rows;
    uint64_t first = uint64_t(segment) * job.segment_tiles;
    uint32_t tiles = uint32_t(min(uint64_t(job.segment_tiles), plan.tiles - first));

    const Lines<E, Rows> lines(job, sample);
    auto *stages = reinterpret_cast<uint4 *>(shared);
    auto *slots = reinterpret_cast<Slot<Rows> *>(stages + job.stages * Rows * lines.pitch);
    const uint64_t *starts = job.starts + first;
    auto start_of = [&](uint32_t tile) { return __ldg(starts + min(tile, tiles)); };
    auto fill = [&](uint32_t stage, uint64_t start, uint64_t end) {
        if (start < end) lines.fill(stages + stage * Rows * lines.pitch, start, end);
        __pipeline_commit();
    };
    const uint4 *codes = static_cast<const uint4 *>(job.codes) +
                         (first * plan.parts + part) * 2 * SCATTER_THREADS + threadIdx.x;
    // The codes, and the end of the tile that is to be filled, are read a turn before their use.
    uint4 next[] = {__ldg(codes), __ldg(codes + SCATTER_THREADS)};
    uint64_t start = start_of(job.stages - 1), next_end = start_of(job.stages);
#pragma unroll 1
    for (uint32_t tile = 0; tile + 1 < job.stages; tile++)
        fill(tile, start_of(tile), start_of(tile + 1));
    for (uint32_t i = threadIdx.x; i < plan.replicas * plan.part_width; i += SCATTER_THREADS)
        slots[i] = {};

#pragma unroll 1
    for (uint32_t tile = 0, stage = 0, spare = job.stages - 1; tile < tiles; tile++) {
        uint4 now[] = {next[0], next[1]};
        uint64_t end = next_end;
        if (tile + 1 < tiles) {
            codes += plan.parts * 2 * SCATTER_THREADS;
            next[0] = __ldg(codes);
            next[1] = __ldg(codes + SCATTER_THREADS);
            next_end = start_of(tile + job.stages + 1);
        }
        if (job.stages == SCATTER_MAX_STAGES)
            __pipeline_wait_prior(SCATTER_MAX_STAGES - 2);
        else
            __pipeline_wait_prior(0);
        __syncthreads();
        fill(spare, start, end);
        add_tile(slots, lines, stages + stage * Rows * lines.pitch, now[0], now[1]);
        start = end;
        spare = stage;
        stage = stage + 1 == job.stages ? 0 : stage + 1;
    }
    __syncthreads();
    deliver_slots(job, slots, part, segment, sample);
}

auto kernel_for(uint32_t dtype, uint32_t rows) {
    return with_element(dtype, [&](auto element) {
        using E = decltype(element);
        return rows == 4   ? scatter_kernel<E, 4>
               : rows == 2 ? scatter_kernel<E, 2>
                           : scatter_kernel<E, 1>;
    });
}

} // namespace

const char *prepare_scatter(size_t shared_bytes) {
    const char *why = nullptr;
    for (uint32_t rows = 1; rows <= SCATTER_MAX_ROWS && !why; rows *= 2)
        why = allow_shared([&](uint32_t dtype) { return kernel_for(dtype, rows); }, shared_bytes);
    return why;
}

const char *scatter(const scatter_job *job, launch how) {
    size_t size = how.dtype == KINTSU_FLOAT32 ? 4 : 2;
    return start(kernel_for(how.dtype, job->rows),
                 divide_up(job->samples, job->rows) * job->schedule.parts * job->segments,
                 SCATTER_THREADS,
                 scatter_shared_bytes(&job->schedule, job->rows, job->stages, size), how, *job);
}

} // namespace projection
