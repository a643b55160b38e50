#include "pass.h"

#include "elements.h"
#include "numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum block {
    BLOCK_READ,
    BLOCK_CONVERTED,
    BLOCK_FIRST_BAD,
    BLOCK_RESULTS
};

struct slot {
    struct chunk chunk;
    struct scope scope;
    struct transfer in, out[PASS_OUTLETS];
};

/* Chunk n has slot n % CHUNKS_IN_FLIGHT. The counts only grow, and retired <= worked <= fetched. */
struct flow {
    const struct pass *pass;
    struct slot slots[CHUNKS_IN_FLIGHT];
    uint64_t retired, worked, fetched;
    uint64_t retired_rows, fetched_rows;
    uint64_t resumed_rows;
    double began;
};

_Static_assert(CHUNKS_IN_FLIGHT < BACKEND_MARKS, "each slot has a mark, and the device has one");

kintsu_status write_rows(struct file *file, uint64_t first, uint64_t pitch, uint64_t width,
                         const struct piece *piece) {
    for (uint64_t done = 0; done < piece->count;) {
        uint64_t at = piece->first + done;
        uint64_t length =
            pitch == width ? piece->count : min_u64(piece->count - done, width - at % width);
        CHECK(file_write(file, (first + at / width * pitch + at % width) * sizeof(float),
                         (const float *)piece->data + done, length * sizeof(float)));
        done += length;
    }
    return KINTSU_OK;
}

kintsu_status check_finite(const struct chunk *chunk, const struct piece *piece, uint64_t width) {
    for (uint64_t i = 0; i < piece->count; i++)
        if (!isfinite(((const float *)piece->data)[i]))
            return FAIL(KINTSU_ERR_DATA, "a result for row %" PRIu64 " of %s overflows float32",
                        chunk->first_row + (piece->first + i) / width, chunk->pass->store->name);
    return KINTSU_OK;
}

struct pass training_pass(struct run *run, const struct group *group, uint64_t chunk_rows) {
    const struct request *request = &run->request;
    return (struct pass){.run = run,
                         .store = &request->train,
                         .window = {request->first_row, group ? group->first_column : 0,
                                    group ? group->width : request->train.width},
                         .rows = request->end_row - request->first_row,
                         .chunk_rows = chunk_rows,
                         .dtype = request->work_dtype,
                         .is_training = true,
                         .group = group};
}

/* ---- A chunk's life ---- */

static kintsu_status read_piece(const struct transfer *transfer, const struct piece *piece) {
    const struct chunk *chunk = transfer->user;
    struct window window = chunk->pass->window;
    window.first_row = chunk->first_row;
    return store_read(chunk->pass->store, piece->reader, window, piece->first, piece->count,
                      piece->data);
}

static kintsu_status take_piece(const struct transfer *transfer, const struct piece *piece) {
    const struct slot *slot = transfer->user;
    return slot->chunk.pass->outlets[transfer - slot->out].take(&slot->chunk, piece);
}

/* Every chunk takes the memory of the largest, so that each fits the holes that the last one left.
 */
static kintsu_status fetch(struct flow *flow) {
    const struct pass *pass = flow->pass;
    const kintsu_attribution *job = &pass->run->request.job;
    struct slot *slot = &flow->slots[flow->fetched % CHUNKS_IN_FLIGHT];
    uint64_t rows = pass->is_training && job->chunk_rows_count
                        ? job->chunk_rows[flow->fetched % job->chunk_rows_count]
                        : pass->chunk_rows;
    rows = min_u64(rows, pass->rows - flow->fetched_rows);
    uint64_t most_rows = min_u64(pass->chunk_rows, pass->rows);
    uint64_t count = most_rows * pass->window.width;
    bool converts = pass->dtype != pass->store->dtype;
    uint64_t sizes[SCOPE_MAX_BLOCKS] = {[BLOCK_READ] = count * dtype_bytes(pass->store->dtype),
                                        [BLOCK_CONVERTED] =
                                            converts ? count * dtype_bytes(pass->dtype) : 0,
                                        [BLOCK_FIRST_BAD] = sizeof(uint64_t)};
    for (int i = 0; i < PASS_OUTLETS; i++)
        sizes[BLOCK_RESULTS + i] = most_rows * pass->outlets[i].width * sizeof(float);
    CHECK(scope_open(&pass->run->device, &slot->scope, sizes));
    void **blocks = slot->scope.blocks;
    slot->chunk = (struct chunk){
        pass,
        pass->window.first_row + flow->fetched_rows,
        rows,
        {blocks[converts ? BLOCK_CONVERTED : BLOCK_READ], pass->dtype, pass->window.width},
        {blocks[BLOCK_RESULTS], blocks[BLOCK_RESULTS + 1]}};
    slot->in = (struct transfer){.array = blocks[BLOCK_READ],
                                 .count = rows * pass->window.width,
                                 .element_bytes = dtype_bytes(pass->store->dtype),
                                 .to_device = true,
                                 .is_elastic = true,
                                 .handle = read_piece,
                                 .user = &slot->chunk};
    io_threads_submit(&pass->run->io, &slot->in);
    flow->fetched++;
    flow->fetched_rows += rows;
    return KINTSU_OK;
}

static kintsu_status work(struct flow *flow) {
    const struct pass *pass = flow->pass;
    const struct device *device = &pass->run->device;
    uint32_t index = (uint32_t)(flow->worked++ % CHUNKS_IN_FLIGHT);
    struct slot *slot = &flow->slots[index];
    void **blocks = slot->scope.blocks;
    uint64_t width = pass->window.width;
    struct conversion conversion = {.from = {blocks[BLOCK_READ], pass->store->dtype, width},
                                    .to = {blocks[BLOCK_CONVERTED], pass->dtype, width},
                                    .rows = slot->chunk.rows,
                                    .width = width,
                                    .scale = 1,
                                    .first_bad = blocks[BLOCK_FIRST_BAD]};
    CHECK(io_threads_wait(&pass->run->io, &slot->in));
    CHECK(ON(device, fill, conversion.first_bad, 0xff, sizeof(uint64_t)));
    CHECK(ON(device, convert, &conversion));
    CHECK(pass->work(&slot->chunk));
    return ON(device, mark, index);
}

static kintsu_status refuse_element(const struct slot *slot, uint64_t index) {
    const struct pass *pass = slot->chunk.pass;
    const struct store *train = &pass->run->request.train;
    uint64_t column = pass->window.first_column + index % pass->window.width;
    size_t size = dtype_bytes(pass->store->dtype);
    double stored = 0;
    size_t layer = 0;
    while (column >= train->layers[layer].start + train->layers[layer].width)
        layer++;
    CHECK(ON(&pass->run->device, copy, OWN_EVENT, &stored,
             (char *)slot->scope.blocks[BLOCK_READ] + index * size, size, false));
    return FAIL(KINTSU_ERR_DATA, "%s has %g in row %" PRIu64 ", at column %" PRIu64 " of %s",
                pass->store->name, element_get(&stored, pass->store->dtype, 0),
                slot->chunk.first_row + index / pass->window.width,
                column - train->layers[layer].start, layer_text(train, layer).text);
}

static kintsu_status retire(struct flow *flow) {
    const struct pass *pass = flow->pass;
    struct run *run = pass->run;
    uint32_t index = (uint32_t)(flow->retired % CHUNKS_IN_FLIGHT);
    struct slot *slot = &flow->slots[index];
    uint64_t first_bad;
    CHECK(ON(&run->device, wait, index));
    CHECK(ON(&run->device, copy, OWN_EVENT, &first_bad, slot->scope.blocks[BLOCK_FIRST_BAD],
             sizeof first_bad, false));
    if (first_bad != NO_BAD_ELEMENT) return refuse_element(slot, first_bad);
    for (int i = 0; i < PASS_OUTLETS; i++) {
        if (!pass->outlets[i].take) continue;
        slot->out[i] = (struct transfer){.array = slot->chunk.results[i],
                                         .count = slot->chunk.rows * pass->outlets[i].width,
                                         .element_bytes = sizeof(float),
                                         .handle = take_piece,
                                         .user = slot};
        io_threads_submit(&run->io, &slot->out[i]);
    }
    for (int i = 0; i < PASS_OUTLETS; i++)
        CHECK(io_threads_wait(&run->io, &slot->out[i]));
    scope_close(&run->device, &slot->scope);
    flow->retired++;
    flow->retired_rows += slot->chunk.rows;
    return files_relieve_cache(&run->files);
}

/* ---- The pass ---- */

static void show(const struct flow *flow) {
    const struct pass *pass = flow->pass;
    kintsu_progress progress = pass->progress;
    progress.done = flow->retired_rows;
    progress.total = pass->rows;
    progress.bytes = (flow->retired_rows - flow->resumed_rows) * pass->window.width *
                     dtype_bytes(pass->store->dtype);
    progress.seconds = clock_seconds() - flow->began;
    if (pass->is_training) report_progress(pass->run, progress);
}

static kintsu_status fill_slots(struct flow *flow) {
    uint64_t before = flow->fetched;
    while (flow->fetched - flow->retired < CHUNKS_IN_FLIGHT &&
           flow->fetched_rows < flow->pass->rows)
        CHECK(fetch(flow));
    if (flow->fetched > before) show(flow);
    return KINTSU_OK;
}

static kintsu_status retire_until(struct flow *flow, uint64_t left_in_work) {
    while (flow->worked - flow->retired > left_in_work)
        CHECK(retire(flow));
    return KINTSU_OK;
}

/* The ranks decide together whether to save, stop or go on, so one that has finished keeps asking.
 */
static kintsu_status confer(struct flow *flow, bool *goes_on) {
    const struct pass *pass = flow->pass;
    struct run *run = pass->run;
    *goes_on = flow->worked < flow->fetched || flow->fetched_rows < pass->rows;
    if (!pass->is_training) return KINTSU_OK;
    double votes[] = {*goes_on, run->is_cancelled, clock_seconds() >= run->checkpoints.due};
    CHECK(team_sum(&run->request.team, votes, 3));
    *goes_on = votes[0] > 0;
    if (votes[1] + votes[2] == 0) return KINTSU_OK;
    CHECK(retire_until(flow, 0));
    CHECK(checkpoint_save(run, (struct cursor){pass->phase, flow->retired_rows, flow->retired},
                          pass->held));
    return votes[1] > 0 ? FAIL(KINTSU_ERR_CANCELLED, "stopped. The same job goes on from here")
                        : KINTSU_OK;
}

static kintsu_status flow_through(struct flow *flow) {
    const struct pass *pass = flow->pass;
    struct cursor cursor = {.phase = pass->phase};
    if (pass->is_training) CHECK(checkpoint_restore(pass->run, &cursor, pass->held));
    if (pass->is_training) CHECK(device_trim(&pass->run->device));
    flow->retired = flow->worked = flow->fetched = cursor.chunk;
    flow->retired_rows = flow->fetched_rows = flow->resumed_rows = cursor.row;
    flow->began = clock_seconds();
    for (bool goes_on = true; goes_on;) {
        CHECK(fill_slots(flow));
        if (flow->worked < flow->fetched) CHECK(work(flow));
        CHECK(retire_until(flow, 1));
        CHECK(confer(flow, &goes_on));
    }
    if (pass->queue_more) CHECK(pass->queue_more(pass));
    CHECK(retire_until(flow, 0));
    show(flow);
    return KINTSU_OK;
}

kintsu_status pass_run(const struct pass *pass) {
    struct run *run = pass->run;
    struct flow *flow = calloc(1, sizeof *flow);
    if (!flow) return FAIL_NO_HOST_MEMORY();
    flow->pass = pass;
    kintsu_status status = flow_through(flow);
    for (struct slot *slot = flow->slots; slot < flow->slots + CHUNKS_IN_FLIGHT; slot++) {
        io_threads_cancel(&run->io, &slot->in);
        for (int i = 0; i < PASS_OUTLETS; i++)
            io_threads_cancel(&run->io, &slot->out[i]);
    }
    if (status != KINTSU_OK) device_settle(&run->device);
    for (int i = 0; i < CHUNKS_IN_FLIGHT; i++)
        scope_close(&run->device, &flow->slots[i].scope);
    free(flow);
    return status;
}
