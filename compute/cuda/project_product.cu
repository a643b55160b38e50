// The product of a layer's compressed factors. A block takes one tile of it over some of a sample's
// tokens. In each round its threads read packs into shared memory, and its warps multiply those.
#include "project_tile.cuh"

namespace projection {
namespace {

constexpr uint32_t WARP_TILE = 32;
constexpr uint32_t THREADS = PRODUCT_TILE / WARP_TILE * (PRODUCT_TILE / WARP_TILE) * 32;
// The packs that a thread reads in a round, all of one column.
constexpr uint32_t READS = 4;
// The tokens that it asks the cache for before it may read them. More would slow the earlier
// kernel.
constexpr uint32_t ANNOUNCED = 3;
// After each line of columns, so that no read of a Tile meets a bank twice.
constexpr uint32_t PADDING = 2;
constexpr uint32_t LEAST_SPAN = 2 * WARP_TILE;
constexpr size_t ROUND_BYTES = READS * THREADS / LEAST_SPAN * (LEAST_SPAN + PADDING) * PACK_BYTES;
constexpr size_t TILE_BYTES = PRODUCT_TILE * PRODUCT_TILE * sizeof(float);
// The lists that a thread reads at once.
constexpr uint32_t LISTS = 8;

// A column of a factor. Both kinds read packs `first`, `first + apart` and so on, and give zeros
// from token `end`, which is zero for a thread that has no column.

// Every token's value in the bias's column.
template <class E> __device__ const typename E::Bits BIAS = E::one;

// Nearly all of FactGraSS's time goes to these scattered reads, so a round's are in flight at once.
template <class Of> struct MaskedColumn {
    using E = Of;
    // Without tensor cores the multiplying takes long enough to hide the next round's reads.
    static constexpr bool reads_ahead = E::wide && !on_tensor_cores<E>;
    const typename E::Bits *from = &BIAS<E>;
    uint64_t stride = 0;

    __device__ MaskedColumn(const layer_job &, const factor &side, uint64_t column, uint64_t sample,
                            uint64_t pack) {
        uint64_t position = __ldg(side.mask + column);
        if (position == side.length) return;
        stride = side.from.token_stride;
        from = static_cast<const typename E::Bits *>(side.from.data) +
               sample * side.from.sample_stride + pack * E::per_pack * stride + position;
    }

    // Keeps memory busy while the kernel before this one ends.
    __device__ void announce(uint32_t first, uint32_t end) const {
#pragma unroll 1
        for (uint32_t token = first * E::per_pack;
             token < min(first * E::per_pack + ANNOUNCED, end); token++)
            prefetch(from + token * stride);
    }

    __device__ void read(uint32_t (&bits)[READS][E::per_pack], uint32_t first, uint32_t apart,
                         uint32_t end) const {
#pragma unroll
        for (uint32_t turn = 1; turn <= READS; turn++) {
            uint32_t i = turn % READS; // What was announced comes last.
            uint32_t token = (first + i * apart) * E::per_pack;
            const typename E::Bits *at = from + token * stride;
            int left = int(end - token);
#pragma unroll
            for (int k = 0; k < E::per_pack; k++, at += stride) {
                bits[i][k] = 0;
                if (k < left) bits[i][k] = __ldcs(at);
            }
        }
    }
};

struct SlicedColumn {
    using E = Element<KINTSU_FLOAT32>;
    static constexpr bool reads_ahead = false;
    const float4 *from;
    uint64_t kept, slice_stride;
    uint32_t slices;

    __device__ SlicedColumn(const layer_job &job, const factor &side, uint64_t column,
                            uint64_t sample, uint64_t pack)
        : from(static_cast<const float4 *>(side.sliced) + (sample * job.packs + pack) * side.kept +
               column),
          kept(side.kept), slice_stride(job.samples * job.packs * side.kept), slices(side.slices) {
    }

    __device__ void announce(uint32_t, uint32_t) const {
    }

    __device__ void read(uint32_t (&bits)[READS][E::per_pack], uint32_t first, uint32_t apart,
                         uint32_t end) const {
        float sums[READS][E::per_pack] = {};
#pragma unroll 2
        for (uint32_t slice = 0; slice < slices; slice++) {
#pragma unroll
            for (uint32_t i = 0; i < READS; i++) {
                uint32_t pack = first + i * apart;
                float4 four = {};
                if (pack * E::per_pack < end) four = from[slice * slice_stride + pack * kept];
                sums[i][0] += four.x;
                sums[i][1] += four.y;
                sums[i][2] += four.z;
                sums[i][3] += four.w;
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < READS; i++) {
#pragma unroll
            for (uint32_t k = 0; k < E::per_pack; k++)
                bits[i][k] = (first + i * apart) * E::per_pack + k < end ? E::round(sums[i][k]) : 0;
        }
    }
};

// Adds a list's terms to `sum`, and gives whether the list was full.
__device__ bool add_list(float &sum, uint4 list, const float *products) {
    auto term = [&](uint32_t code) {
        uint32_t bits = __float_as_uint(products[code >> LIST_PLACE_SHIFT]);
        return __uint_as_float(bits ^ (code & LIST_NEGATIVE) * (0x80000000 / LIST_NEGATIVE));
    };
    const uint32_t pairs[] = {list.x, list.y, list.z, list.w};
#pragma unroll
    for (uint32_t pair : pairs) {
        if (!pair) return false;
        sum += term(pair & 0xffff);
        if (pair >> 16) sum += term(pair >> 16);
    }
    return list.w >> 16;
}

// SJLT. It waits for the other warps' products only once its first lists are on their way.
__device__ void sketch(const layer_job &job, const float *products, float *to) {
    const auto *table = static_cast<const uint4 *>(job.lists);
    for (uint32_t first = 0; first < job.width; first += LISTS * THREADS) {
        uint4 lists[LISTS];
#pragma unroll
        for (uint32_t i = 0; i < LISTS; i++)
            lists[i] = __ldg(table + min(first + i * THREADS + threadIdx.x, job.width - 1));
        if (first == 0) __syncthreads();
#pragma unroll
        for (uint32_t i = 0; i < LISTS; i++) {
            uint32_t rank = first + i * THREADS + threadIdx.x;
            if (rank >= job.width) break;
            float sum = 0;
            uint4 list = lists[i];
            for (uint32_t plane = 1; add_list(sum, list, products) && plane < job.planes; plane++)
                list = __ldg(table + plane * job.width + rank);
            to[rank] = sum;
        }
    }
}

// The registers that this leaves let the next kernel wait beside it.
template <class Column> __global__ __maxnreg__(104) void product_kernel(const layer_job job) {
    using E = typename Column::E;
    extern __shared__ float4 shared[];
    let_next_start();
    uint32_t outputs = uint32_t(job.outputs.kept), inputs = uint32_t(job.inputs.kept);
    uint32_t across = uint32_t(divide_up(inputs, PRODUCT_TILE));
    uint32_t tiles = across * uint32_t(divide_up(outputs, PRODUCT_TILE));
    uint32_t first_row = blockIdx.x % tiles / across * PRODUCT_TILE;
    uint32_t first_column = blockIdx.x % across * PRODUCT_TILE;
    uint32_t slab = blockIdx.x / tiles, sample = slab % uint32_t(job.samples);
    uint64_t first_pack = uint64_t(slab / uint32_t(job.samples)) * job.part_packs;
    uint32_t tokens = uint32_t(
        min(job.tokens - first_pack * E::per_pack, uint64_t(job.part_packs) * E::per_pack));
    uint32_t packs = uint32_t(divide_up(tokens, E::per_pack));

    // A line has one pack of each of the tile's outputs, and then of each of its inputs.
    auto extent = [](uint32_t left) {
        return uint32_t(divide_up(min(left, uint32_t(PRODUCT_TILE)), WARP_TILE)) * WARP_TILE;
    };
    uint32_t height = extent(outputs - first_row), breadth = extent(inputs - first_column);
    uint32_t span = LEAST_SPAN;
    while (span < height + breadth)
        span *= 2;
    uint32_t apart = THREADS / span, pitch = span + PADDING;
    uint32_t own_line = threadIdx.x / span, in_line = threadIdx.x % span;
    bool of_inputs = in_line >= height;
    uint32_t index = of_inputs ? first_column + in_line - height : first_row + in_line;
    bool reads = in_line < height + breadth && index < (of_inputs ? inputs : outputs);
    const Column column(job, of_inputs ? job.inputs : job.outputs, reads ? index : 0, sample,
                        first_pack);
    uint32_t end = reads ? tokens : 0;

    Tile<E, WARP_TILE, WARP_TILE> tile;
    uint32_t top = threadIdx.x / 32 / (breadth / WARP_TILE) * WARP_TILE;
    uint32_t left = threadIdx.x / 32 % (breadth / WARP_TILE) * WARP_TILE;
    auto *lines = reinterpret_cast<uint4 *>(shared);
    uint32_t bits[READS][E::per_pack];
    column.announce(own_line, end);
    wait_for_earlier();
    if (Column::reads_ahead) column.read(bits, own_line, apart, end);
    for (uint32_t done = 0; done < packs; done += READS * apart) {
        if (!Column::reads_ahead) column.read(bits, done + own_line, apart, end);
#pragma unroll
        for (uint32_t i = 0; i < READS; i++)
            lines[(own_line + i * apart) * pitch + in_line] = E::pack(bits[i]);
        uint32_t count = min(packs - done, READS * apart);
        // A cache line has LISTS lists, so this asks for all that `sketch` starts with.
        if (done + count == packs && threadIdx.x * LISTS < job.planes * job.width)
            prefetch(static_cast<const uint4 *>(job.lists) + threadIdx.x * LISTS);
        if (Column::reads_ahead) column.read(bits, done + READS * apart + own_line, apart, end);
        __syncthreads();
#pragma unroll 1
        for (uint32_t chunk = 0; top < height && chunk < count; chunk += CHUNK_PACKS)
            tile.add(
                chunk, min(count - chunk, uint32_t(CHUNK_PACKS)),
                [&](uint32_t i, uint32_t pack) { return lines[pack * pitch + top + i]; },
                [&](uint32_t i, uint32_t pack) { return lines[pack * pitch + height + left + i]; });
        __syncthreads();
    }

    if (job.lists) {
        auto *products = reinterpret_cast<float *>(shared);
        if (top < height)
            tile.finish([&](uint32_t i, uint32_t j, float2 sums) {
                *reinterpret_cast<float2 *>(products + LIST_PLACE(top + i, left + j)) = sums;
            });
        sketch(job, products, job.to + uint64_t(slab) * job.width);
    } else if (top < height) {
        float *to = job.to + uint64_t(slab) * outputs * inputs;
        tile.finish([&](uint32_t i, uint32_t j, float2 sums) {
            uint32_t row = first_row + top + i, even = first_column + left + j;
            if (row < outputs && even < inputs) to[row * inputs + even] = sums.x;
            if (row < outputs && even + 1 < inputs) to[row * inputs + even + 1] = sums.y;
        });
    }
}

auto masking_kernel(uint32_t dtype) {
    return with_element(
        dtype, [](auto element) { return product_kernel<MaskedColumn<decltype(element)>>; });
}

} // namespace

const char *prepare_product() {
    return allow_shared(masking_kernel, TILE_BYTES);
}

const char *product(const layer_job *job, launch how) {
    uint64_t tiles =
        divide_up(job->outputs.kept, PRODUCT_TILE) * divide_up(job->inputs.kept, PRODUCT_TILE);
    return start(job->inputs.mask ? masking_kernel(how.dtype) : product_kernel<SlicedColumn>,
                 job->parts * job->samples * tiles, THREADS, job->lists ? TILE_BYTES : ROUND_BYTES,
                 how, *job);
}

} // namespace projection
