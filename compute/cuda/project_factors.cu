// LoGra and FactGraSS: compressing a layer's two factors, and the product of what is left.
#include "project_tile.cuh"

namespace projection {
namespace {

constexpr int THREADS = 256;

// A thread makes one pack. Nearly all of FactGraSS's time goes to these scattered reads, so the
// kernel does nothing else, and has them all in flight at once.
template <class E> __global__ __launch_bounds__(THREADS) void mask_kernel(const factor_job job) {
    let_next_start();
    uint32_t outputs = uint32_t(job.outputs.kept), columns = outputs + uint32_t(job.inputs.kept);
    uint32_t at = blockIdx.x * THREADS + threadIdx.x;
    uint32_t pack = at / columns, column = at % columns;
    uint32_t sample = pack / uint32_t(job.packs);
    uint64_t token = uint64_t(pack % uint32_t(job.packs)) * E::per_pack;
    if (sample >= job.samples) return;
    bool of_inputs = column >= outputs;
    const factor side = of_inputs ? job.inputs : job.outputs;
    uint64_t position = __ldg(side.mask + (of_inputs ? column - outputs : column));
    auto *from = static_cast<const typename E::Bits *>(side.from.data) +
                 sample * side.from.sample_stride + token * side.from.token_stride + position;
    int tokens = int(min(job.tokens - token, uint64_t(E::per_pack)));
    int reads = position < side.length ? tokens : 0;
    uint32_t bits[E::per_pack];
#pragma unroll
    for (int i = 0; i < E::per_pack; i++, from += side.from.token_stride) {
        bits[i] = i < tokens ? E::one : 0;
        if (i < reads) bits[i] = __ldg(from);
    }
    static_cast<uint4 *>(job.to)[at] = E::pack(bits);
}

template <class E>
__global__ __launch_bounds__(THREADS) void narrow_kernel(void *to, const float *from,
                                                         uint64_t count) {
    uint64_t at = uint64_t(blockIdx.x) * THREADS + threadIdx.x;
    if (at < count) static_cast<typename E::Bits *>(to)[at] = E::round(from[at]);
}

template <class E> using MatrixTile = Tile<E, 32, E::wide ? 32 : 64, 8>;
constexpr int FLOATS_PER_PACK = Element<KINTSU_FLOAT32>::per_pack;

// A tile's rows are tokens, counted through all samples, with each sample padded to whole packs.
// Rows and columns beyond the edge read the last one, and are dropped at the end.
template <class E>
__global__ __launch_bounds__(MatrixTile<E>::threads, 2) void matrix_kernel(const factor_job job,
                                                                           uint32_t output_blocks) {
    using Bits = typename E::Bits;
    MatrixTile<E> tile;
    let_next_start();
    bool of_inputs = blockIdx.x >= output_blocks;
    const factor side = of_inputs ? job.inputs : job.outputs;
    uint32_t block = of_inputs ? blockIdx.x - output_blocks : blockIdx.x;
    uint32_t kept = uint32_t(side.kept), across = uint32_t(divide_up(kept, tile.columns));
    uint64_t first_row = uint64_t(block / across) * tile.rows;
    uint32_t first_column = block % across * tile.columns;
    uint64_t padded = job.packs * FLOATS_PER_PACK;

    const Bits *rows[tile.own_rows];
#pragma unroll
    for (int own = 0; own < tile.own_rows; own++) {
        uint64_t row = first_row + tile.row(own);
        rows[own] = static_cast<const Bits *>(side.from.data) +
                    min(row / padded, job.samples - 1) * side.from.sample_stride +
                    min(row % padded, job.tokens - 1) * side.from.token_stride;
    }
    auto whole = [&](int own, uint64_t pack) {
        return __ldg(reinterpret_cast<const uint4 *>(rows[own]) + pack);
    };
    auto piecemeal = [&](int own, uint64_t pack) {
        uint32_t bits[E::per_pack];
#pragma unroll
        for (int i = 0; i < E::per_pack; i++) {
            uint64_t at = pack * E::per_pack + i;
            bits[i] = side.bias && at == side.length ? E::one : 0;
            if (at < side.length) bits[i] = __ldg(rows[own] + at);
        }
        return E::pack(bits);
    };
    auto matrix = [&](int column, uint64_t pack) {
        constexpr int per_run = MATRIX_RUN / E::per_pack;
        uint64_t run = pack / per_run * kept + min(first_column + column, kept - 1);
        return __ldg(static_cast<const uint4 *>(side.matrix) + run * per_run + pack % per_run);
    };

    constexpr int per_chunk = CHUNK_PACKS * E::per_pack;
    bool aligned = (uintptr_t(side.from.data) |
                    (side.from.sample_stride | side.from.token_stride) * sizeof(Bits)) %
                       PACK_BYTES ==
                   0;
    uint64_t chunk = tile.warp();
    for (; aligned && chunk < side.length / per_chunk; chunk += tile.warps)
        tile.add(chunk, whole, matrix);
    for (; chunk < divide_up(side.length + side.bias, per_chunk); chunk += tile.warps)
        tile.add(chunk, piecemeal, matrix);

    uint64_t columns = job.outputs.kept + job.inputs.kept;
    uint64_t before = (of_inputs ? job.outputs.kept : 0) + first_column;
    tile.finish([&](int in_tile, int column, float sum) {
        uint64_t row = first_row + in_tile;
        if (row >= job.samples * padded || first_column + column >= kept) return;
        uint64_t pack = row / FLOATS_PER_PACK * columns + before + column;
        static_cast<float *>(job.to)[pack * FLOATS_PER_PACK + row % FLOATS_PER_PACK] =
            row % padded < job.tokens ? sum : 0;
    });
}

template <class E> using ProductTile = Tile<E, PRODUCT_TILE, PRODUCT_TILE, PRODUCT_WARPS>;

template <class E>
__global__ __launch_bounds__(ProductTile<E>::threads) void product_kernel(const product_job job) {
    ProductTile<E> tile;
    let_next_start();
    uint32_t outputs = uint32_t(job.outputs), inputs = uint32_t(job.inputs);
    uint32_t across = uint32_t(divide_up(inputs, tile.columns));
    uint32_t tiles = across * uint32_t(divide_up(outputs, tile.rows));
    uint32_t first_row = blockIdx.x % tiles / across * tile.rows;
    uint32_t first_column = blockIdx.x % across * tile.columns;
    uint32_t slab = blockIdx.x / tiles;
    uint32_t part = slab / uint32_t(job.samples), sample = slab % uint32_t(job.samples);

    uint64_t columns = outputs + inputs;
    const uint4 *packs = static_cast<const uint4 *>(job.from) + sample * job.packs * columns;
    auto read = [&](uint32_t column, uint64_t pack) {
        uint4 found = {};
        if (pack < job.packs) found = packs[pack * columns + column];
        return found;
    };
    auto left = [&](int own, uint64_t pack) {
        return read(min(first_row + tile.row(own), outputs - 1), pack);
    };
    auto right = [&](int column, uint64_t pack) {
        return read(outputs + min(first_column + column, inputs - 1), pack);
    };
    wait_for_earlier();
    for (uint64_t chunk = part * tile.warps + tile.warp(); chunk * CHUNK_PACKS < job.packs;
         chunk += job.parts * tile.warps)
        tile.add(chunk, left, right);

    float *to = job.to + slab * job.outputs * job.inputs;
    tile.finish([&](int row, int column, float sum) {
        if (first_row + row < outputs && first_column + column < inputs)
            to[(first_row + row) * inputs + first_column + column] = sum;
    });
}

} // namespace

const char *mask_factors(const factor_job *job, launch how) {
    uint64_t packs = job->samples * job->packs * (job->outputs.kept + job->inputs.kept);
    if (packs > UINT32_MAX) return TOO_LARGE;
    return with_element(how.dtype, [&](auto element) {
        return start(mask_kernel<decltype(element)>, divide_up(packs, THREADS), THREADS, 0, how,
                     *job);
    });
}

const char *narrow(void *to, const float *from, uint64_t count, launch how) {
    auto kernel = how.dtype == KINTSU_BFLOAT16 ? narrow_kernel<Element<KINTSU_BFLOAT16>>
                                               : narrow_kernel<Element<KINTSU_FLOAT16>>;
    return start(kernel, divide_up(count, THREADS), THREADS, 0, how, to, from, count);
}

const char *multiply_factors(const factor_job *job, launch how) {
    return with_element(how.dtype, [&](auto element) {
        using E = decltype(element);
        using T = MatrixTile<E>;
        uint64_t down = divide_up(job->samples * job->packs * FLOATS_PER_PACK, T::rows);
        uint64_t output_blocks = down * divide_up(job->outputs.kept, T::columns);
        uint64_t input_blocks = down * divide_up(job->inputs.kept, T::columns);
        return start(matrix_kernel<E>, output_blocks + input_blocks, T::threads, 0, how, *job,
                     uint32_t(output_blocks));
    });
}

const char *product(const product_job *job, launch how) {
    uint64_t tiles = divide_up(job->outputs, PRODUCT_TILE) * divide_up(job->inputs, PRODUCT_TILE);
    return with_element(how.dtype, [&](auto element) {
        using E = decltype(element);
        return start(product_kernel<E>, job->parts * job->samples * tiles, ProductTile<E>::threads,
                     0, how, *job);
    });
}

} // namespace projection
