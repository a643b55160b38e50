// What the projectors' kernels share: the number types, the sink, and launching.
#pragma once

#include "project/kernels.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <type_traits>

namespace projection {

// Elements travel as bits in whole registers, so that a load is not waited for until it is used.
template <int Dtype> struct Element {
    static constexpr bool wide = Dtype == KINTSU_FLOAT32;
    using Bits = std::conditional_t<wide, uint32_t, uint16_t>;
    static constexpr int per_pack = PACK_BYTES / sizeof(Bits);
    static constexpr uint32_t one = wide ? 0x3f800000 : Dtype == KINTSU_BFLOAT16 ? 0x3f80 : 0x3c00;

    __device__ static float value(uint32_t bits) {
        if (Dtype == KINTSU_FLOAT16) return __half2float(__ushort_as_half(uint16_t(bits)));
        return __uint_as_float(wide ? bits : bits << 16);
    }

    __device__ static Bits round(float value) {
        if (Dtype == KINTSU_FLOAT16) return __half_as_ushort(__float2half_rn(value));
        if (Dtype == KINTSU_BFLOAT16) return __bfloat16_as_ushort(__float2bfloat16_rn(value));
        return Bits(__float_as_uint(value));
    }

    __device__ static uint4 pack(const uint32_t (&bits)[per_pack]) {
        if constexpr (wide)
            return {bits[0], bits[1], bits[2], bits[3]};
        else
            return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16, bits[4] | bits[5] << 16,
                    bits[6] | bits[7] << 16};
    }

    __device__ static float unpack(uint4 pack, int index) {
        const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
        return value(wide ? words[index] : words[index / 2] >> index % 2 * 16);
    }
};

// Calls `body` with the Element of `dtype`.
template <class Body> auto with_element(uint32_t dtype, Body body) {
    if (dtype == KINTSU_BFLOAT16) return body(Element<KINTSU_BFLOAT16>());
    if (dtype == KINTSU_FLOAT16) return body(Element<KINTSU_FLOAT16>());
    return body(Element<KINTSU_FLOAT32>());
}

template <class E> __device__ void deliver_as(const sink &to, uint64_t at, float value) {
    auto *place = static_cast<typename E::Bits *>(to.data) + at;
    *place = E::round(to.add ? value + E::value(*place) : value);
}

__device__ inline void deliver(const sink &to, uint64_t row, uint64_t column, float sum) {
    uint64_t at = row * to.stride + column;
    float value = __fmul_rn(sum, to.scale);
    if (to.dtype == KINTSU_FLOAT32)
        deliver_as<Element<KINTSU_FLOAT32>>(to, at, value);
    else if (to.dtype == KINTSU_BFLOAT16)
        deliver_as<Element<KINTSU_BFLOAT16>>(to, at, value);
    else
        deliver_as<Element<KINTSU_FLOAT16>>(to, at, value);
}

// A kernel that starts early must call wait_for_earlier before it touches anything but the tables.
// All its blocks must, because the next kernel waits only for this one.
__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_earlier() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Into the L2 cache, which every write goes through, so it may come before the wait.
__device__ inline void prefetch([[maybe_unused]] const void *address) {
#if __CUDA_ARCH__ >= 900
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

__host__ __device__ inline uint64_t divide_up(uint64_t count, uint64_t unit) {
    return (count + unit - 1) / unit;
}

constexpr const char *TOO_LARGE = "the batch is too large for one call";

inline const char *trouble(cudaError_t error) {
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class... Arguments>
const char *start(void (*kernel)(Arguments...), uint64_t blocks, unsigned threads,
                  size_t shared_bytes, launch how, Arguments... arguments) {
    if (blocks > INT32_MAX) return TOO_LARGE;
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {
        dim3(unsigned(blocks)),    dim3(threads), shared_bytes, how.stream, &early,
        how.starts_early ? 1U : 0U};
    return trouble(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// For the kernel that kernel_for gives for each type.
template <class Choice> const char *allow_shared(Choice kernel_for, size_t bytes) {
    cudaError_t error = cudaSuccess;
    for (uint32_t dtype : {KINTSU_FLOAT32, KINTSU_BFLOAT16, KINTSU_FLOAT16})
        if (error == cudaSuccess)
            error = cudaFuncSetAttribute(kernel_for(dtype),
                                         cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes));
    return trouble(error);
}

const char *prepare_scatter(size_t shared_bytes);
const char *prepare_product();

inline const char *prepare_kernels(const device_traits &traits) {
    const char *why = prepare_scatter(traits.shared_bytes);
    return why ? why : prepare_product();
}

const char *scatter(const scatter_job *job, launch how);
const char *total(const total_job *job, launch how);
const char *bundle(const bundle_job *job, launch how);
const char *gather(const gather_job *job, launch how);
const char *narrow(void *to, const float *from, uint64_t count, launch how);
const char *multiply_factors(const layer_job *job, launch how);
const char *product(const layer_job *job, launch how);

} // namespace projection
