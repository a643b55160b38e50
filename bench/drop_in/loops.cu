// Loops that know nothing of kintsu. Prints each one's microseconds a round, and what it computed.
#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace {

constexpr int PASSES = 7;

void must(cudaError_t error) {
    if (error == cudaSuccess) return;
    std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
    std::exit(1);
}

struct Scramble {
    __host__ __device__ unsigned operator()(unsigned index) const {
        return index * 2654435761U;
    }
};

// The median of several passes, after one to warm up.
template <class Round> void time_loop(const char *name, int rounds, Round round) {
    double times[PASSES + 1];
    unsigned result = 0;
    for (double &time : times) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < rounds; i++)
            result = round(i == rounds - 1);
        must(cudaDeviceSynchronize());
        time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                   .count();
    }
    std::sort(times + 1, times + PASSES + 1);
    std::printf("%s\t%f\t%u\n", name, times[1 + PASSES / 2] / rounds, result);
}

unsigned pair(size_t bytes) {
    void *block;
    must(cudaMalloc(&block, bytes));
    must(cudaFree(block));
    return 0;
}

} // namespace

int main() {
    time_loop("Build a `thrust::device_vector` of 4 MiB, and sort it", 300, [](bool is_last) {
        thrust::device_vector<unsigned> keys(1 << 20);
        thrust::tabulate(keys.begin(), keys.end(), Scramble());
        thrust::sort(keys.begin(), keys.end());
        return is_last ? unsigned(keys[12345]) : 0;
    });
    time_loop("`cudaMalloc` and `cudaFree` of 64 MiB", 300, [](bool) { return pair(64 << 20); });

    // CUDA is quick with small blocks only while another keeps their page.
    void *kept;
    must(cudaMalloc(&kept, 4096));
    time_loop("The same of 4 KiB", 5000, [](bool) { return pair(4096); });
    must(cudaFree(kept));

    cudaStream_t stream;
    must(cudaStreamCreate(&stream));
    time_loop("`cudaMallocAsync` and `cudaFreeAsync` of 1 MiB", 20000, [=](bool) {
        void *block;
        must(cudaMallocAsync(&block, 1 << 20, stream));
        must(cudaFreeAsync(block, stream));
        return 0U;
    });
    must(cudaStreamDestroy(stream));
}
