/* PyTorch's memory snapshots, as a pickle or as JSON. */
#include "base/bits.h"
#include "common/match.h"
#include "formats.h"
#include "json_data.h"
#include "pickle.h"
#include "replay/pytorch/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Of the key that `kintsu record` adds. */
#define RECORD_VERSION 1

/* Larger dicts are no records of PyTorch's, and sharing one could make lookups take for ever. */
#define MAX_RECORD_FIELDS 64

// clang-format off
#define TORCH_WORDS(X)                                                                             \
    X(segments) X(device_traces) X(device) X(address) X(total_size) X(segment_pool_id)             \
    X(is_expandable) X(blocks) X(size) X(requested_size) X(state) X(frames) X(history)             \
    X(real_size) X(filename) X(line) X(name) X(action) X(addr) X(active_allocated) X(inactive)     \
    X(alloc) X(free_requested) X(free_completed) X(oom) X(stream) X(segment_alloc)                 \
    X(segment_free) X(segment_map) X(segment_unmap) X(time_us) X(device_free) X(stage) X(END)      \
    X(external_annotations) X(allocator_settings) X(max_split_size) X(kintsu) X(version)           \
    X(devices) X(total) X(cap) X(samples) X(backend) X(holders) X(graph_bytes)
// clang-format on

#define DECLARE_WORD(word) data_value word;
struct torch_words {
    TORCH_WORDS(DECLARE_WORD)
};

/* DATA_OTHER if `record` is no such dict, or lacks the key. */
static inline data_value field_of(const struct data *data, data_value record, data_value key) {
    uint32_t count;
    const data_value *items = data_items(data, record, DATA_DICT, &count);
    for (uint32_t i = count <= 2 * MAX_RECORD_FIELDS ? count : 0; i; i -= 2)
        if (items[i - 2] == key) return items[i - 1];
    return DATA_OTHER;
}

struct reader {
    struct data data;
    struct torch_words words;
    struct builder *builder;
    struct problem *problem;
    uint32_t *known;    /* For each dict its frame, and for each list its stack, plus one. */
    struct table texts; /* By the string's value. */
    uint64_t records;
};

#define FIELD(record, word) field_of(&reader->data, record, reader->words.word)

/* A log may be JSON too, so it takes one of a snapshot's own keys. */
static bool recognise(const char *start, size_t size) {
    if (pickle_recognise(start, size)) return true;
    struct ascii_start ascii = ascii_start(start, size);
    const char *text = ascii.text + strspn(ascii.text, " \t\r\n");
    return STARTS_WITH(text, "{", "[") &&
           HAS_ANY(text, "\"segments\"", "\"device_traces\"", "\"total_size\"",
                   "\"allocator_settings\"", "\"external_annotations\"");
}

static uint64_t number_or(const struct reader *reader, data_value value, uint64_t otherwise) {
    (void)data_number(&reader->data, value, &otherwise);
    return otherwise;
}

static bool read_size(const struct reader *reader, data_value value, const char *what,
                      uint64_t *size) {
    if (!data_number(&reader->data, value, size))
        return bad_input(reader->problem, "%s is missing, or is no count of bytes", what);
    return *size <= SNAPSHOT_MAX_SIZE ||
           bad_input(reader->problem, "%s is %" PRIu64 " bytes, over the limit of %s", what, *size,
                     units(SNAPSHOT_MAX_SIZE).text);
}

/* Lists can be shared, so a small file could stand for very many records. Past the limit there are
 * none, and the problem is set. */
static const data_value *records_of(struct reader *reader, data_value list, uint32_t *count) {
    const data_value *items = data_items(&reader->data, list, DATA_LIST, count);
    reader->records += *count;
    if (!builder_within_limit(reader->builder, reader->records)) *count = 0;
    return items;
}

/* ---- Stacks ---- */

static bool read_text(struct reader *reader, data_value value, uint32_t *offset) {
    return table_get_index(&reader->texts, value, offset) ||
           (stacks_add_text(&reader->builder->snapshot->stacks, data_string(&reader->data, value),
                            offset) &&
            table_put_index(&reader->texts, value, *offset));
}

static bool learn_frame(struct reader *reader, data_value frame) {
    struct stacks *stacks = &reader->builder->snapshot->stacks;
    uint64_t line = number_or(reader, FIELD(frame, line), 0);
    struct code_line at = {.line = line <= UINT32_MAX ? (uint32_t)line : 0};
    uint32_t index;
    if (!read_text(reader, FIELD(frame, filename), &at.file) ||
        !read_text(reader, FIELD(frame, name), &at.function) ||
        !stacks_add_frame(stacks, at, FRAME_BY_NAMES, &index))
        return false;
    reader->known[data_index(frame)] = index + 1;
    return true;
}

static bool read_stack(struct reader *reader, data_value record, uint32_t *stack) {
    data_value list = FIELD(record, frames);
    uint32_t count;
    const data_value *items = data_items(&reader->data, list, DATA_LIST, &count);
    *stack = STACK_NONE;
    if (!count) return true;
    uint32_t *known = &reader->known[data_index(list)];
    if (!*known) {
        uint32_t frames[STACKS_MAX_DEPTH];
        uint32_t depth = 0;
        for (uint32_t i = 0; i < count && i < STACKS_MAX_DEPTH; i++) {
            if (data_kind(items[i]) != DATA_DICT) continue;
            if (!reader->known[data_index(items[i])] && !learn_frame(reader, items[i]))
                return no_host_memory(reader->problem);
            frames[depth++] = reader->known[data_index(items[i])] - 1;
        }
        if (!stacks_add(&reader->builder->snapshot->stacks, frames, depth, known))
            return no_host_memory(reader->problem);
        ++*known;
    }
    *stack = *known - 1;
    return true;
}

/* ---- The history ---- */

static bool read_event(struct reader *reader, uint32_t device, data_value event, uint32_t number,
                       data_value freeing) {
    struct builder *builder = reader->builder;
    const struct torch_words *words = &reader->words;
    data_value action = FIELD(event, action);
    if (data_kind(action) != DATA_STRING)
        return bad_input(reader->problem, "event %" PRIu32 " has no action", number);
    builder->time_us = number_or(reader, FIELD(event, time_us), 0);
    struct new_block block = {.stream = number_or(reader, FIELD(event, stream), 0)};
    if (action == words->oom) {
        block.size = number_or(reader, FIELD(event, size), 0);
        return read_stack(reader, event, &block.stack) &&
               builder_fail(builder, device, block,
                            number_or(reader, FIELD(event, device_free), UINT64_MAX));
    }
    bool frees = action == freeing || action == words->free_requested;
    bool paged = action == words->segment_map || action == words->segment_unmap;
    bool fetches = action == words->segment_alloc || action == words->segment_map;
    if (!frees && !paged && !fetches && action != words->alloc && action != words->segment_free)
        return builder_skip(builder, device);
    if (!data_number(&reader->data, FIELD(event, addr), &block.address))
        return bad_input(reader->problem, "event %" PRIu32 " has no address", number);
    if (!read_size(reader, FIELD(event, size), "an event's size", &block.size)) return false;
    if (frees)
        return (action == freeing ? builder_free : builder_request_free)(builder, device, block);
    if (!read_stack(reader, event, &block.stack)) return false;
    if (action == words->alloc) return builder_allocate(builder, device, block);
    struct new_segment segment = {block.address, block.size, block.stream, block.stack,
                                  .expandable = paged};
    return (fetches ? builder_fetch : builder_release)(builder, device, segment);
}

static bool read_history(struct reader *reader, uint32_t device, data_value list) {
    uint32_t count;
    const data_value *events = records_of(reader, list, &count);
    /* Memory is free once the free is complete, but `skip_actions` may have dropped those. */
    data_value freeing = reader->words.free_requested;
    for (uint32_t i = 0; i < count && freeing != reader->words.free_completed; i++)
        if (FIELD(events[i], action) == reader->words.free_completed)
            freeing = reader->words.free_completed;
    for (uint32_t i = 0; i < count; i++)
        if (!read_event(reader, device, events[i], i + 1, freeing)) return false;
    builder_list_nothing(reader->builder, device);
    return true;
}

static bool read_annotations(struct reader *reader, data_value list) {
    static const char step[] = "Optimizer.step#";
    uint32_t count;
    const data_value *items = records_of(reader, list, &count);
    for (uint32_t i = 0; i < count; i++) {
        const char *name = data_string(&reader->data, FIELD(items[i], name));
        uint64_t device = number_or(reader, FIELD(items[i], device), 0);
        if (!name || strncmp(name, step, sizeof step - 1) != 0 ||
            FIELD(items[i], stage) != reader->words.END || device >= SNAPSHOT_MAX_DEVICES)
            continue;
        struct snapshot_device *own = &reader->builder->snapshot->devices[device];
        uint32_t after = moment_at_time(own, number_or(reader, FIELD(items[i], time_us), 0));
        own->marks_are_hints = true;
        if (after && !builder_mark_step(reader->builder, device, after)) return false;
    }
    return true;
}

/* ---- The segments ---- */

/* Moves the block on to the next address. */
static bool read_block(struct reader *reader, uint64_t device, data_value record,
                       struct new_block *block, struct segment_holes *holes) {
    block->address += block->held;
    if (!read_size(reader, FIELD(record, size), "a block's size", &block->held)) return false;
    data_value state = FIELD(record, state);
    if (data_kind(state) != DATA_STRING) return bad_input(reader->problem, "a block has no state");
    if (state == reader->words.inactive) {
        holes->bytes += block->held;
        holes->largest = max_u64(holes->largest, block->held);
        holes->count++;
        return true;
    }
    /* Before 2.1, the frames and perhaps the size are in the block's own history. */
    uint32_t count;
    const data_value *history =
        data_items(&reader->data, FIELD(record, history), DATA_LIST, &count);
    data_value origin = count ? history[0] : record;
    uint64_t requested = number_or(reader, FIELD(record, requested_size),
                                   number_or(reader, FIELD(origin, real_size), block->held));
    block->size = min_u64(requested, block->held);
    return read_stack(reader, origin, &block->stack) &&
           builder_list_block(reader->builder, device, *block,
                              state != reader->words.active_allocated);
}

static bool read_segment(struct reader *reader, data_value record) {
    uint64_t device = number_or(reader, FIELD(record, device), 0);
    uint32_t count;
    const data_value *pool =
        data_items(&reader->data, FIELD(record, segment_pool_id), DATA_LIST, &count);
    struct new_segment segment = {
        .address = number_or(reader, FIELD(record, address), 0),
        .stream = number_or(reader, FIELD(record, stream), 0),
        .pooled = count == 2 && (number_or(reader, pool[0], 0) || number_or(reader, pool[1], 0)),
        .expandable = number_or(reader, FIELD(record, is_expandable), 0) != 0};
    if (segment.pooled)
        segment.pool =
            (uint32_t)(number_or(reader, pool[0], 0) << 16 ^ number_or(reader, pool[1], 0));
    if (!read_size(reader, FIELD(record, total_size), "a segment's total_size", &segment.size))
        return false;
    struct new_block block = {.address = segment.address, .stream = segment.stream};
    struct segment_holes holes = {0};
    const data_value *blocks = records_of(reader, FIELD(record, blocks), &count);
    for (uint32_t i = 0; i < count; i++)
        if (!read_block(reader, device, blocks[i], &block, &holes)) return false;
    struct snapshot *snapshot = reader->builder->snapshot;
    if (segment.expandable && !ran_on_kintsu(snapshot))
        snapshot->allocator = ALLOCATOR_PYTORCH_EXPANDABLE;
    if (!read_stack(reader, record, &segment.stack) ||
        !builder_list_segment(reader->builder, device, segment, holes))
        return false;
    uint64_t sum = block.address + block.held - segment.address;
    return sum == segment.size || bad_input(reader->problem,
                                            "the blocks of the segment at %#" PRIx64
                                            " add up to %" PRIu64 " bytes, not to its %" PRIu64,
                                            segment.address, sum, segment.size);
}

/* ---- What `kintsu record` adds ---- */

static bool read_watched_device(struct reader *reader, data_value record) {
    uint64_t device = number_or(reader, FIELD(record, device), 0);
    if (device >= SNAPSHOT_MAX_DEVICES) return true;
    struct snapshot_device *own = &reader->builder->snapshot->devices[device];
    uint64_t capacity = number_or(reader, FIELD(record, total), 0);
    uint32_t count;
    const data_value *samples = records_of(reader, FIELD(record, samples), &count);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t length;
        const data_value *row = data_items(&reader->data, samples[i], DATA_LIST, &length);
        if (length < 4) return bad_input(reader->problem, "a sample has under four numbers");
        struct gauge gauge = {number_or(reader, row[0], 0), number_or(reader, row[1], 0),
                              number_or(reader, row[2], 0), number_or(reader, row[3], 0)};
        if (!builder_gauge(reader->builder, device, gauge)) return false;
    }
    if (own->gauges.count) {
        const struct gauge *last = &own->gauges.items[own->gauges.count - 1];
        capacity = excess(capacity, excess(last->device_used, last->reserved));
    }
    own->capacity = min_u64(capacity, number_or(reader, FIELD(record, cap), capacity));
    return true;
}

static bool read_watched(struct reader *reader, data_value record) {
    uint64_t version = number_or(reader, FIELD(record, version), 0);
    if (version > RECORD_VERSION)
        return builder_note(reader->builder,
                            "A newer kintsu recorded it, so its cap and samples were left out.");
    uint32_t count;
    const data_value *devices = records_of(reader, FIELD(record, devices), &count);
    for (uint32_t i = 0; i < count; i++)
        if (!read_watched_device(reader, devices[i])) return false;
    const char *holders = data_string(&reader->data, FIELD(record, holders));
    return !holders || builder_holders(reader->builder, holders,
                                       number_or(reader, FIELD(record, graph_bytes), 0));
}

/* ---- The whole ---- */

static void read_settings(struct reader *reader, data_value settings) {
    struct snapshot *snapshot = reader->builder->snapshot;
    uint64_t split = number_or(reader, FIELD(settings, max_split_size), 0);
    bool on_kintsu = FIELD(settings, backend) == reader->words.kintsu; /* See kintsu.install(). */
    if (!on_kintsu && split >= MODEL_LEAST_MAX_SPLIT_SIZE && split <= SNAPSHOT_MAX_SIZE)
        snapshot->max_split_size = round_down(split, MIB);
    snapshot->knows_allocator = true;
    snapshot->allocator = on_kintsu ? ALLOCATOR_KINTSU : ALLOCATOR_PYTORCH;
    snapshot->program = PROGRAM_PYTORCH;
}

/* torch.cuda.memory_snapshot() gives the segments alone. */
static bool read_root(struct reader *reader, data_value root) {
    data_value list = data_kind(root) == DATA_LIST ? root : FIELD(root, segments);
    if (data_kind(list) != DATA_LIST)
        return bad_input(reader->problem, "it is no memory snapshot: it has no list of segments");
    read_settings(reader, FIELD(root, allocator_settings));
    uint32_t count;
    const data_value *items = records_of(reader, FIELD(root, device_traces), &count);
    if (count > SNAPSHOT_MAX_DEVICES)
        return bad_input(reader->problem, "it has more than the limit of %d devices",
                         SNAPSHOT_MAX_DEVICES);
    for (uint32_t device = 0; device < count; device++)
        if (!read_history(reader, device, items[device])) return false;
    items = records_of(reader, list, &count);
    for (uint32_t i = 0; i < count; i++)
        if (!read_segment(reader, items[i])) return false;
    return read_annotations(reader, FIELD(root, external_annotations)) &&
           read_watched(reader, FIELD(root, kintsu)) && reader->problem->status == STATUS_OK;
}

static bool learn_words(struct reader *reader) {
#define LEARN_WORD(word)                                                                           \
    &&data_new_string(&reader->data, #word, sizeof #word - 1, &reader->words.word, reader->problem)
    return true TORCH_WORDS(LEARN_WORD);
}

static bool read_snapshot(struct builder *builder, const struct input *input) {
    struct reader reader = {.builder = builder, .problem = builder->problem};
    data_value root = DATA_OTHER;
    bool is_pickle = pickle_recognise(input->start, input->start_size);
    bool read = learn_words(&reader) && (is_pickle ? pickle_read : json_data_read)(
                                            input->source, &reader.data, &root, reader.problem);
    if (read) {
        reader.known = calloc(reader.data.containers.count + (size_t)1, sizeof *reader.known);
        read = (reader.known || no_host_memory(reader.problem)) && read_root(&reader, root);
    }
    free(reader.known);
    table_destroy(&reader.texts);
    data_destroy(&reader.data);
    return read;
}

const struct format format_torch = {recognise, read_snapshot};
