// As much of CUDA as the projectors' kernels use, over emulator.hpp.
#pragma once

#include "emulator.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

extern "C" {
#include "elements.h"
}

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __maxnreg__(count)
// Like __shared__, this implies static storage, and may follow `extern`.
#define __shared__ thread_local

// Their alignment lets UndefinedBehaviorSanitizer see an access that would fault on a GPU.
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

using std::min;

template <class T> T __ldg(const T *from) {
    return *from;
}
#define __ldcs __ldg
inline float __uint_as_float(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}
inline uint32_t __float_as_uint(float value) {
    return __builtin_bit_cast(uint32_t, value);
}
inline float __fmul_rn(float a, float b) {
    return a * b;
}
inline float __fmul_rz(float a, float b) {
    double exact = double(a) * double(b);
    auto near = float(exact);
    return std::abs(double(near)) > std::abs(exact) ? std::nextafter(near, 0.0F) : near;
}

inline float widen(kintsu_dtype dtype, uint16_t bits) {
    return float(element_get(&bits, dtype, 0));
}
inline uint16_t shorten(kintsu_dtype dtype, float value) {
    uint16_t bits;
    element_set(&bits, dtype, 0, value);
    return bits;
}
#define __half2float(bits) widen(KINTSU_FLOAT16, bits)
#define __float2half_rn(value) shorten(KINTSU_FLOAT16, value)
#define __float2bfloat16_rn(value) shorten(KINTSU_BFLOAT16, value)
#define __ushort_as_half(bits) (bits)
#define __half_as_ushort(bits) (bits)
#define __bfloat16_as_ushort(bits) (bits)

#define __syncthreads() emulator::block_barrier()

inline float __shfl_xor_sync(unsigned, float value, int distance) {
    const emulator::Words *lanes = emulator::exchange({{__float_as_uint(value)}});
    return __uint_as_float(lanes[threadIdx.x % 32 ^ unsigned(distance)].at[0]);
}

// mma.m16n8k16. Lane 4g + q has rows g and g + 8 of A, column g of B, and of those the positions
// 2q, 2q + 1, 2q + 8 and 2q + 9. It gets columns 2q and 2q + 1 of its rows.
// In TF32 it is m16n8k8, a word is one position, and the lowest 13 bits are ignored.
inline void emulate_mma(const char *text, float (&c)[4], uint4 a, uint2 b) {
    bool tf32 = std::strstr(text, "tf32"), bfloat16 = std::strstr(text, "bf16");
    const emulator::Words *lanes = emulator::exchange({{a.x, a.y, a.z, a.w, b.x, b.y}});
    auto value = [&](unsigned group, unsigned word, unsigned k) {
        uint32_t bits = lanes[4 * group + k % 8 / 2].at[word] >> k % 2 * 16;
        if (tf32) return __uint_as_float(bits & ~0x1fffU);
        return bfloat16 ? __uint_as_float(bits << 16) : widen(KINTSU_FLOAT16, uint16_t(bits));
    };
    unsigned g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    for (unsigned k = 0; k < 16; k += tf32 ? 2 : 1) {
        const float rows[] = {value(g, k / 8 * 2, k), value(g, 1 + k / 8 * 2, k)};
        const float columns[] = {value(2 * q, 4 + k / 8, k), value(2 * q + 1, 4 + k / 8, k)};
        for (unsigned i = 0; i < 4; i++)
            c[i] += rows[i / 2] * columns[i % 2];
    }
}
// That is the only assembly before compute capability 9.0, and these are its operands' names.
#define asm(...) emulate_mma(#__VA_ARGS__, c, a, b)

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue
};
enum {
    cudaLaunchAttributeProgrammaticStreamSerialization,
    cudaFuncAttributeMaxDynamicSharedMemorySize
};

struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    kintsu_stream stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

inline const char *cudaGetErrorString(cudaError_t) {
    return "more shared memory was asked for or used than is allowed";
}

namespace projection {
namespace {

thread_local float4 shared[SHARED_BYTES / sizeof(float4)];

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel, int, int bytes) {
    return size_t(bytes) <= sizeof shared ? cudaSuccess : cudaErrorInvalidValue;
}

// A block finds NaNs in its shared memory, and must leave those beyond its size.
template <class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Arguments...),
                               Arguments... arguments) {
    if (config->dynamicSmemBytes > sizeof shared) return cudaErrorInvalidValue;
    auto *bytes = reinterpret_cast<unsigned char *>(shared);
    std::memset(bytes, 0xff, sizeof shared);
    emulator::run_grid(
        config->gridDim.x, config->blockDim.x,
        [&] { std::memset(bytes, 0xff, config->dynamicSmemBytes); }, [&] { kernel(arguments...); });
    bool kept = std::all_of(bytes + config->dynamicSmemBytes, bytes + sizeof shared,
                            [](unsigned char byte) { return byte == 0xff; });
    return kept ? cudaSuccess : cudaErrorInvalidValue;
}

} // namespace
} // namespace projection
