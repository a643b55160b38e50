// LoGra's large multiplies. A block takes MATRIX_TOKENS tokens and MATRIX_COLUMNS of the matrix
// through one slice of the summed axis, a step at a time. Shared memory has two stages, so that
// one step is on its way while another is multiplied.
#include "project_tile.cuh"

#include <cuda_pipeline_primitives.h>

namespace projection {
namespace {

constexpr int NARROW_THREADS = 256;
constexpr uint32_t WARP_TOKENS = 32, THREADS = MATRIX_TOKENS / WARP_TOKENS * 32;
constexpr uint32_t STEP_PACKS = MATRIX_STEP_BYTES / PACK_BYTES;
constexpr uint32_t STAGE_PACKS = (MATRIX_TOKENS + MATRIX_COLUMNS) * STEP_PACKS;
constexpr uint32_t FLOATS_PER_PACK = Element<KINTSU_FLOAT32>::per_pack;

template <class E>
__global__ __launch_bounds__(NARROW_THREADS) void narrow_kernel(uint4 *to, const float4 *from,
                                                                uint64_t packs) {
    let_next_start();
    uint64_t at = uint64_t(blockIdx.x) * NARROW_THREADS + threadIdx.x;
    uint32_t bits[E::per_pack];
#pragma unroll
    for (int i = 0; i < E::per_pack; i += 4) {
        float4 four = from[(min(at, packs - 1) * E::per_pack + i) / 4];
        bits[i] = E::round(four.x);
        bits[i + 1] = E::round(four.y);
        bits[i + 2] = E::round(four.z);
        bits[i + 3] = E::round(four.w);
    }
    wait_for_earlier();
    if (at < packs) to[at] = E::pack(bits);
}

// A stage has a line for each token, and then one for each column. A line's packs are shuffled so
// that no read of a Tile meets a bank twice.
__device__ uint32_t place(uint32_t line, uint32_t pack) {
    return line * STEP_PACKS + (pack ^ (line % 2 * 4 + line % 8 / 2));
}

// Of a pack that is not needed again, and so should not push the matrix out of the cache.
__device__ void copy_once(uint4 *to, const void *from) {
#if __CUDA_ARCH__ >= 900
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                     uint32_t(__cvta_generic_to_shared(to))),
                 "l"(from), "l"(policy)
                 : "memory");
#else
    __pipeline_memcpy_async(to, from, PACK_BYTES);
#endif
}

// A thread's share of filling a stage: the same pack of several lines. Tokens are counted through
// all samples, each padded to whole packs. Lines beyond an edge repeat the last one.
template <class E> struct Filler {
    using Bits = typename E::Bits;
    static constexpr uint32_t apart = THREADS / STEP_PACKS;

    const Bits *tokens[MATRIX_TOKENS / apart], *columns[MATRIX_COLUMNS / apart];
    uint64_t length;
    bool bias, aligned;

    __device__ Filler(const layer_job &job, const factor &side, uint64_t first_token,
                      uint64_t first_column)
        : length(side.length), bias(side.bias) {
        uint64_t strides = (side.from.sample_stride | side.from.token_stride) * sizeof(Bits);
        aligned = (uintptr_t(side.from.data) | strides) % PACK_BYTES == 0;
        uint64_t padded = job.packs * FLOATS_PER_PACK;
#pragma unroll
        for (uint32_t i = 0; i < MATRIX_TOKENS / apart; i++) {
            uint64_t token = first_token + line(i);
            tokens[i] = static_cast<const Bits *>(side.from.data) +
                        min(token / padded, job.samples - 1) * side.from.sample_stride +
                        min(token % padded, job.tokens - 1) * side.from.token_stride;
        }
#pragma unroll
        for (uint32_t i = 0; i < MATRIX_COLUMNS / apart; i++)
            columns[i] = static_cast<const Bits *>(side.matrix) +
                         min(first_column + line(i), side.kept - 1) * MATRIX_PITCH(length + bias);
    }

    __device__ static uint32_t line(uint32_t i) {
        return threadIdx.x / STEP_PACKS + i * apart;
    }

    __device__ uint4 piecemeal(const Bits *token, uint64_t at) const {
        uint32_t bits[E::per_pack];
#pragma unroll
        for (int i = 0; i < E::per_pack; i++) {
            bits[i] = bias && at + i == length ? E::one : 0;
            if (at + i < length) bits[i] = token[at + i];
        }
        return E::pack(bits);
    }

    // Keeps memory busy while the matrices are rounded. Each thread asks for half a step.
    __device__ void announce(uint64_t step) const {
        uint64_t at = (2 * step + threadIdx.x % STEP_PACKS) * (STEP_PACKS / 2) * E::per_pack;
#pragma unroll
        for (const Bits *token : tokens)
            if (at < length) prefetch(token + at);
    }

    __device__ void fill(uint4 *stage, uint64_t step) const {
        uint32_t pack = threadIdx.x % STEP_PACKS;
        uint64_t at = (step * STEP_PACKS + pack) * E::per_pack;
        if (aligned && at + E::per_pack <= length) {
#pragma unroll
            for (uint32_t i = 0; i < MATRIX_TOKENS / apart; i++) {
                // Arithmetic binds float32, so the hint would only cost it time.
                uint4 *to = stage + place(line(i), pack);
                if constexpr (E::wide)
                    __pipeline_memcpy_async(to, tokens[i] + at, PACK_BYTES);
                else
                    copy_once(to, tokens[i] + at);
            }
        } else {
#pragma unroll
            for (uint32_t i = 0; i < MATRIX_TOKENS / apart; i++)
                stage[place(line(i), pack)] = piecemeal(tokens[i], at);
        }
#pragma unroll
        for (uint32_t i = 0; i < MATRIX_COLUMNS / apart; i++)
            __pipeline_memcpy_async(stage + place(MATRIX_TOKENS + line(i), pack), columns[i] + at,
                                    PACK_BYTES);
    }
};

template <class E>
__global__ __launch_bounds__(THREADS, MATRIX_BLOCKS_PER_MULTIPROCESSOR) void matrix_kernel(
    const layer_job job, uint32_t output_blocks) {
    extern __shared__ float4 shared[];
    auto *stages = reinterpret_cast<uint4(*)[STAGE_PACKS]>(shared);
    let_next_start();
    bool of_inputs = blockIdx.x >= output_blocks;
    const factor side = of_inputs ? job.inputs : job.outputs;
    uint32_t block = of_inputs ? blockIdx.x - output_blocks : blockIdx.x;
    uint32_t across = uint32_t(divide_up(side.kept, MATRIX_COLUMNS));
    uint32_t first_column = block % across * MATRIX_COLUMNS, slice = block / across % side.slices;
    uint64_t first_token = uint64_t(block / across / side.slices) * MATRIX_TOKENS;
    uint64_t steps = divide_up(side.length + side.bias, STEP_PACKS * E::per_pack);
    uint64_t first = steps * slice / side.slices, end = steps * (slice + 1) / side.slices;

    const Filler<E> filler(job, side, first_token, first_column);
    auto fill = [&](uint64_t step) {
        if (step < end) filler.fill(stages[step % 2], step);
        __pipeline_commit();
    };
    Tile<E, MATRIX_COLUMNS, WARP_TOKENS> tile;
    uint32_t own_tokens = threadIdx.x / 32 * WARP_TOKENS;
    if (!E::wide) filler.announce(first);
    wait_for_earlier();
    fill(first);
    for (uint64_t step = first; step < end; step++) {
        __pipeline_wait_prior(0);
        __syncthreads();
        fill(step + 1);
        const uint4 *columns = stages[step % 2] + MATRIX_TOKENS * STEP_PACKS;
        const uint4 *tokens = stages[step % 2] + own_tokens * STEP_PACKS;
#pragma unroll 1
        for (uint32_t chunk = 0; chunk < STEP_PACKS; chunk += CHUNK_PACKS)
            tile.add(
                chunk, CHUNK_PACKS,
                [&](uint32_t line, uint32_t pack) { return columns[place(line, pack)]; },
                [&](uint32_t line, uint32_t pack) { return tokens[place(line, pack)]; });
    }

    uint64_t packs = job.samples * job.packs;
    auto *to = static_cast<float2 *>(side.sliced) + 2 * slice * packs * side.kept;
    tile.finish([&](uint32_t column, uint32_t in_tile, float2 sums) {
        uint64_t token = first_token + own_tokens + in_tile, pack = token / FLOATS_PER_PACK;
        if (pack < packs && first_column + column < side.kept)
            to[2 * (pack * side.kept + first_column + column) + token / 2 % 2] = sums;
    });
}

} // namespace

const char *narrow(void *to, const float *from, uint64_t count, launch how) {
    auto kernel = how.dtype == KINTSU_BFLOAT16 ? narrow_kernel<Element<KINTSU_BFLOAT16>>
                                               : narrow_kernel<Element<KINTSU_FLOAT16>>;
    uint64_t packs = count / Element<KINTSU_FLOAT16>::per_pack;
    return start(kernel, divide_up(packs, NARROW_THREADS), NARROW_THREADS, 0, how,
                 static_cast<uint4 *>(to), reinterpret_cast<const float4 *>(from), packs);
}

const char *multiply_factors(const layer_job *job, launch how) {
    uint64_t down = divide_up(job->samples * job->packs * FLOATS_PER_PACK, MATRIX_TOKENS);
    auto blocks = [&](const factor &side) {
        return down * divide_up(side.kept, MATRIX_COLUMNS) * side.slices;
    };
    auto kernel =
        with_element(how.dtype, [](auto element) { return matrix_kernel<decltype(element)>; });
    return start(kernel, blocks(job->outputs) + blocks(job->inputs), THREADS,
                 2 * STAGE_PACKS * PACK_BYTES, how, *job, uint32_t(blocks(job->outputs)));
}

} // namespace projection
