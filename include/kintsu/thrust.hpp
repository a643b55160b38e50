// Thrust's containers and temporary storage, on kintsu. It does not need <kintsu/cuda_compat.h>.
//
//     kintsu::device_vector<int> keys(count);
//     thrust::sort(kintsu::par(stream), keys.begin(), keys.end());
#ifndef KINTSU_THRUST_HPP
#define KINTSU_THRUST_HPP

#include "kintsu.h"

#include <thrust/device_malloc_allocator.h>
#include <thrust/device_vector.h>
#include <thrust/system/cuda/execution_policy.h>

#include <new>
#include <stdexcept>

namespace kintsu {

// Thrown for any request that fails. what() is kintsu's message.
class bad_alloc : public std::bad_alloc {
  public:
    bad_alloc(kintsu_status status, const char *message) : status_(status), message_(message) {
    }
    const char *what() const noexcept override {
        return message_.what();
    }
    kintsu_status status() const noexcept {
        return status_;
    }

  private:
    kintsu_status status_;
    std::runtime_error message_; // A string that is copied without throwing.
};

namespace detail {

// Managed, since its owner frees it even after kintsu_generation_free. No stream means any.
inline void *allocate(size_t count, size_t each, size_t alignment, kintsu_stream stream) {
    kintsu_request request = {};
    request.struct_size = sizeof request;
    request.flags = KINTSU_REQUEST_MANAGED | (stream ? KINTSU_REQUEST_ASYNC : 0);
    request.size = count > SIZE_MAX / each ? SIZE_MAX : count * each;
    request.alignment = alignment;
    request.stream = stream;
    void *ptr;
    kintsu_status status = (kintsu_allocate)(&ptr, &request);
    if (status != KINTSU_OK) throw bad_alloc(status, kintsu_last_error());
    return ptr;
}

} // namespace detail

// For containers. Like Thrust's own, its memory serves any stream, and freeing waits for the
// device.
//
// Neither allocator's deallocate throws, since destructors call it. It fails only once the device
// has, which the next CUDA call reports.
template <class T> class device_allocator : public thrust::device_malloc_allocator<T> {
  public:
    template <class U> struct rebind { using other = device_allocator<U>; };

    device_allocator() = default;
    template <class U> __host__ __device__ device_allocator(const device_allocator<U> &) {
    }

    thrust::device_ptr<T> allocate(size_t count) {
        void *ptr = detail::allocate(count, sizeof(T), alignof(T), nullptr);
        return thrust::device_ptr<T>(static_cast<T *>(ptr));
    }
    void deallocate(thrust::device_ptr<T> ptr, size_t) noexcept {
        (void)kintsu_free(ptr.get());
    }
};

template <class T> using device_vector = thrust::device_vector<T, device_allocator<T>>;

// What stream 0 means depends on the file's flags, so the linker must keep both kinds.
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define KINTSU_THRUST_STREAM_0 cudaStreamPerThread
inline namespace per_thread {
#else
#define KINTSU_THRUST_STREAM_0 cudaStreamLegacy
inline namespace legacy {
#endif

// For an algorithm's temporary storage, in the order of a stream. It never waits to free, so the
// algorithm must run on that same stream.
class stream_allocator {
  public:
    using value_type = char;

    explicit stream_allocator(cudaStream_t stream = nullptr)
        : stream_(stream ? stream : KINTSU_THRUST_STREAM_0) {
    }
    char *allocate(size_t bytes) {
        return static_cast<char *>(detail::allocate(bytes, 1, 0, stream_));
    }
    void deallocate(char *ptr, size_t) noexcept {
        (void)(kintsu_free_async)(ptr, stream_);
    }
    cudaStream_t stream() const noexcept {
        return stream_;
    }

  private:
    cudaStream_t stream_;
};

// thrust::cuda::par and par_nosync on a stream, with their temporary storage in its order.
inline auto par(cudaStream_t stream = nullptr) {
    return thrust::cuda::par(stream_allocator(stream)).on(stream_allocator(stream).stream());
}

inline auto par_nosync(cudaStream_t stream = nullptr) {
    return thrust::cuda::par_nosync(stream_allocator(stream)).on(stream_allocator(stream).stream());
}

} // namespace per_thread or legacy
#undef KINTSU_THRUST_STREAM_0

} // namespace kintsu

#endif
