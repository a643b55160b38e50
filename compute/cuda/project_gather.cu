// The kernels in which each column of the result collects its own terms.
#include "project.cuh"

namespace projection {
namespace {

constexpr int THREADS = 256;
// The parts that a thread reads at once.
constexpr int LOADS = 24;
// The samples that share one reading of the entries, unless they are bundled.
constexpr int ROWS = 4;

// With so few registers, a block can wait beside one of product_kernel.
__global__ __maxnreg__(48) void total_kernel(const total_job job, uint32_t across) {
    let_next_start();
    uint64_t sample = blockIdx.x / across, at = blockIdx.x % across * THREADS + threadIdx.x;
    uint64_t column = job.columns && at < job.width ? __ldg(job.columns + at) : at;
    wait_for_earlier();
    if (at >= job.width) return;
    const float *from = job.from + sample * job.width + at;
    float sum = 0;
    for (uint64_t first = 0; first < job.parts; first += LOADS) {
        int count = int(min(job.parts - first, uint64_t(LOADS)));
        float terms[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++, from += job.samples * job.width)
            if (i < count) terms[i] = *from;
        float few = 0;
#pragma unroll
        for (float term : terms)
            few += term;
        sum += few;
    }
    deliver(job.to, sample, column, sum);
}

template <class E> __global__ __launch_bounds__(THREADS) void bundle_kernel(const bundle_job job) {
    uint64_t position = uint64_t(blockIdx.x) * (THREADS / job.packs) + threadIdx.x / job.packs;
    uint32_t pack = threadIdx.x % job.packs;
    if (position >= job.length) return;
    const auto *from = static_cast<const typename E::Bits *>(job.from.data) + position;
    uint32_t bits[E::per_pack];
#pragma unroll
    for (uint32_t i = 0; i < E::per_pack; i++) {
        uint32_t sample = pack * E::per_pack + i;
        bits[i] = sample < job.samples ? __ldg(from + sample * job.from.sample_stride) : 0;
    }
    static_cast<uint4 *>(job.to)[position * job.packs + pack] = E::pack(bits);
}

// Neighbouring threads have the packs of a bundle, and then the lanes of a column.
template <class E, bool Bundled>
__global__ __launch_bounds__(THREADS) void gather_kernel(const gather_job job, uint32_t across) {
    constexpr int rows = Bundled ? E::per_pack : ROWS;
    uint32_t packs = Bundled ? job.packs : 1, pack = threadIdx.x % packs;
    uint32_t team = job.lanes * packs, lane = threadIdx.x % team / packs;
    uint64_t sample = uint64_t(Bundled ? pack : blockIdx.x / across) * rows;
    uint64_t column = uint64_t(blockIdx.x % across) * (THREADS / team) + threadIdx.x / team;
    bool inside = column < job.width;
    uint64_t at = inside ? job.starts[column] + lane : 0;
    uint64_t end = inside ? job.starts[column + 1] : 0;
    uint64_t next = at < end ? job.entries[at] : 0;
    wait_for_earlier();

    float sums[rows] = {};
    while (at < end) {
        uint64_t entry = next;
        at += job.lanes;
        if (at < end) next = job.entries[at];
        float sign = entry & 1 ? -1.0F : 1.0F;
        if constexpr (Bundled) {
            uint4 values = static_cast<const uint4 *>(job.from)[entry / 2 * packs + pack];
#pragma unroll
            for (int row = 0; row < rows; row++)
                sums[row] += sign * E::unpack(values, row);
        } else {
            auto *from = static_cast<const typename E::Bits *>(job.from) +
                         sample * job.sample_stride + entry / 2;
            for (uint64_t part = 0; part < job.parts; part++, from += job.part_stride) {
                uint32_t bits[rows];
#pragma unroll
                for (int row = 0; row < rows; row++)
                    bits[row] = sample + row < job.samples ? from[row * job.sample_stride] : 0;
#pragma unroll
                for (int row = 0; row < rows; row++)
                    sums[row] += sign * E::value(bits[row]);
            }
        }
    }
    for (uint32_t distance = team / 2; distance >= packs; distance /= 2) {
#pragma unroll
        for (float &sum : sums)
            sum += __shfl_xor_sync(~0U, sum, int(distance));
    }
#pragma unroll
    for (int row = 0; row < rows; row++)
        if (inside && lane == 0 && sample + row < job.samples)
            deliver(job.to, sample + row, column, sums[row]);
}

} // namespace

const char *total(const total_job *job, launch how) {
    uint64_t across = divide_up(job->width, THREADS);
    return start(total_kernel, job->samples * across, THREADS, 0, how, *job, uint32_t(across));
}

const char *bundle(const bundle_job *job, launch how) {
    auto kernel = how.dtype == KINTSU_FLOAT32 ? bundle_kernel<Element<KINTSU_FLOAT32>>
                                              : bundle_kernel<Element<KINTSU_FLOAT16>>;
    return start(kernel, divide_up(job->length * job->packs, THREADS), THREADS, 0, how, *job);
}

const char *gather(const gather_job *job, launch how) {
    uint64_t across = divide_up(job->width * job->lanes * (job->packs ? job->packs : 1), THREADS);
    uint64_t down = job->packs ? 1 : divide_up(job->samples, ROWS);
    return with_element(how.dtype, [&](auto element) {
        using E = decltype(element);
        return start(job->packs ? gather_kernel<E, true> : gather_kernel<E, false>, across * down,
                     THREADS, 0, how, *job, uint32_t(across));
    });
}

} // namespace projection
