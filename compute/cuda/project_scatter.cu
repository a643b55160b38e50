// SJLT over whole gradients. Each block streams one segment of up to four samples from memory into
// registers, and adds it to sums in shared memory. The codes' turns stand in for atomics.
#include "project.cuh"

namespace projection {
namespace {

// Side by side, a slot's sums take one access.
template <int Rows> struct alignas(Rows * sizeof(float)) Slot { float sums[Rows]; };

// One thread's share of `Count` steps.
template <class E, int Rows, int Count> struct Steps {
    uint32_t codes[Count];
    uint32_t bits[Count][Rows];

    __device__ void load(const uint32_t *table, const typename E::Bits *const (&rows)[Rows],
                         uint32_t at) {
#pragma unroll
        for (int step = 0; step < Count; step++) {
            codes[step] = __ldg(table + at + step * SCATTER_STEP);
#pragma unroll
            for (int row = 0; row < Rows; row++)
                bits[step][row] = __ldg(rows[row] + at + step * SCATTER_STEP);
        }
    }

    // `meanwhile` starts the next loads. It comes after the first step, because a warp waits for
    // all its loads as one: any sooner, and waiting for these would be waiting for those too.
    template <class Meanwhile>
    __device__ void add_to(Slot<Rows> *slots, Meanwhile meanwhile) const {
#pragma unroll
        for (int step = 0; step < Count; step++) {
            if (step == 1) meanwhile();
            Slot<Rows> *place = slots + (codes[step] & CODE_SLOT_MASK);
            float sign = __uint_as_float((codes[step] & CODE_NEGATIVE) | 0x3f800000);
            int turn = int(codes[step] >> CODE_TURN_SHIFT & CODE_TURN_MASK);
            do {
                if (--turn == 0) {
                    Slot<Rows> slot = *place;
#pragma unroll
                    for (int row = 0; row < Rows; row++)
                        slot.sums[row] += sign * E::value(bits[step][row]);
                    *place = slot;
                }
            } while (__syncthreads_or(turn > 0));
        }
    }
};

// One run of steps is added while the next is on its way. The two nearly fill a thread's registers.
template <class E, int Rows>
__device__ void add_segment(Slot<Rows> *slots, const uint32_t *table,
                            const typename E::Bits *const (&rows)[Rows], uint32_t length) {
    constexpr int steps = Rows == 4 ? 4 : Rows == 2 ? 6 : 8;
    constexpr uint32_t run = steps * SCATTER_STEP;
    uint32_t whole = length - length % run;
    if (whole) {
        // They swap roles, because copying one to the other would wait for its loads.
        Steps<E, Rows, steps> even, odd;
        even.load(table, rows, threadIdx.x);
        uint32_t at = run;
#pragma unroll 1
        for (; at + run < whole; at += 2 * run) {
            even.add_to(slots, [&] { odd.load(table, rows, at + threadIdx.x); });
            odd.add_to(slots, [&] { even.load(table, rows, at + run + threadIdx.x); });
        }
        even.add_to(slots, [&] {
            if (at < whole) odd.load(table, rows, at + threadIdx.x);
        });
        if (at < whole) odd.add_to(slots, [] {});
    }
#pragma unroll 1
    for (uint32_t at = whole; at < length; at += SCATTER_STEP) {
        Steps<E, Rows, 1> last = {}; // A code of zero never has a turn.
        if (at + threadIdx.x < length) last.load(table, rows, at + threadIdx.x);
        last.add_to(slots, [] {});
    }
}

template <class E, int Rows>
__global__ __launch_bounds__(SCATTER_STEP, 2) void scatter_kernel(const scatter_job job) {
    extern __shared__ float4 shared[];
    auto *slots = reinterpret_cast<Slot<Rows> *>(shared);
    let_next_start();
    for (uint32_t i = threadIdx.x; i < job.replicas * job.width; i += SCATTER_STEP)
        slots[i] = {};
    __syncthreads();

    // Neighbouring blocks have the same segment, so its codes come from memory once.
    uint32_t groups = gridDim.x / job.segments;
    uint32_t segment = blockIdx.x / groups;
    uint64_t sample = uint64_t(blockIdx.x % groups) * Rows;
    uint64_t begin = segment * job.segment_length;
    uint32_t length = uint32_t(min(job.segment_length, job.length - begin));
    // Rows beyond the batch read its last one, and are dropped at the end.
    const typename E::Bits *rows[Rows];
#pragma unroll
    for (int row = 0; row < Rows; row++)
        rows[row] = static_cast<const typename E::Bits *>(job.from.data) + begin +
                    min(sample + row, job.samples - 1) * job.from.sample_stride;
    for (uint32_t copy = 0; copy < job.copies; copy++)
        add_segment<E>(slots, job.codes + copy * job.length + begin, rows, length);

    for (uint32_t column = threadIdx.x; column < job.width; column += SCATTER_STEP) {
        Slot<Rows> all = slots[column];
        for (uint32_t replica = 1; replica < job.replicas; replica++) {
            Slot<Rows> slot = slots[replica * job.width + column];
#pragma unroll
            for (int row = 0; row < Rows; row++)
                all.sums[row] += slot.sums[row];
        }
#pragma unroll
        for (int row = 0; row < Rows; row++)
            if (sample + row < job.samples)
                deliver(job.to, segment * job.samples + sample + row, column, all.sums[row]);
    }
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

const char *prepare_scatter() {
    const char *why = nullptr;
    for (uint32_t rows = 1; rows <= SCATTER_MAX_ROWS && !why; rows *= 2)
        why = allow_shared([&](uint32_t dtype) { return kernel_for(dtype, rows); },
                           SCATTER_FLOATS * sizeof(float));
    return why;
}

const char *scatter(const scatter_job *job, launch how) {
    return start(kernel_for(how.dtype, job->rows),
                 divide_up(job->samples, job->rows) * job->segments, SCATTER_STEP,
                 job->replicas * job->width * job->rows * sizeof(float), how, *job);
}

} // namespace projection
