// The kernels in which each column of the result collects its own terms.
#include "project.cuh"

namespace projection {
namespace {

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
// The parts that a thread reads at once.
constexpr int LOADS = 4;
// The samples that share one reading of the entries.
constexpr int ROWS = 4;

// A block has 32 columns of one sample, and its warps share the parts out.
__global__ __launch_bounds__(THREADS) void total_kernel(const total_job job) {
    __shared__ float shares[WARPS][32];
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t across = uint32_t(divide_up(job.width, 32));
    uint64_t sample = blockIdx.x / across;
    uint64_t column = blockIdx.x % across * 32 + lane;
    wait_for_earlier();
    float sum = 0;
    for (uint64_t first = warp; column < job.width && first < job.parts; first += LOADS * WARPS) {
        float terms[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            uint64_t part = first + i * WARPS;
            if (part < job.parts)
                terms[i] = job.from[(part * job.samples + sample) * job.width + column];
        }
#pragma unroll
        for (float term : terms)
            sum += term;
    }
    shares[warp][lane] = sum;
    __syncthreads();
    if (warp > 0 || column >= job.width) return;
    for (int other = 1; other < WARPS; other++)
        sum += shares[other][lane];
    deliver(job.to, sample, column, sum);
}

template <class E>
__global__ __launch_bounds__(THREADS) void gather_kernel(const gather_job job, uint32_t across) {
    uint64_t sample = uint64_t(blockIdx.x / across) * ROWS;
    uint64_t column =
        uint64_t(blockIdx.x % across) * (THREADS / job.lanes) + threadIdx.x / job.lanes;
    uint32_t lane = threadIdx.x % job.lanes;
    bool inside = column < job.width;
    uint64_t at = inside ? job.starts[column] + lane : 0;
    uint64_t end = inside ? job.starts[column + 1] : 0;
    uint64_t next = at < end ? job.entries[at] : 0;
    wait_for_earlier();

    float sums[ROWS] = {};
    while (at < end) {
        uint64_t entry = next;
        at += job.lanes;
        if (at < end) next = job.entries[at];
        float sign = entry & 1 ? -1.0F : 1.0F;
        auto *from = static_cast<const typename E::Bits *>(job.from) + sample * job.sample_stride +
                     entry / 2;
        for (uint64_t part = 0; part < job.parts; part++, from += job.part_stride) {
            uint32_t bits[ROWS];
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                bits[row] = sample + row < job.samples ? from[row * job.sample_stride] : 0;
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                sums[row] += sign * E::value(bits[row]);
        }
    }
    for (uint32_t distance = job.lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (float &sum : sums)
            sum += __shfl_xor_sync(~0U, sum, int(distance));
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++)
        if (inside && lane == 0 && sample + row < job.samples)
            deliver(job.to, sample + row, column, sums[row]);
}

} // namespace

const char *total(const total_job *job, launch how) {
    return start(total_kernel, job->samples * divide_up(job->width, 32), THREADS, 0, how, *job);
}

const char *gather(const gather_job *job, launch how) {
    uint64_t across = divide_up(job->width * job->lanes, THREADS);
    return with_element(how.dtype, [&](auto element) {
        return start(gather_kernel<decltype(element)>, across * divide_up(job->samples, ROWS),
                     THREADS, 0, how, *job, uint32_t(across));
    });
}

} // namespace projection
