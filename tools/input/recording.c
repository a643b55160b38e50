/* kintsu's own recordings: see docs/file-formats.md. */
#include "base/bits.h"
#include "base/units.h"
#include "formats.h"
#include "recording_pages.h"
#include "recording_sleep.h"
#include "recording_stacks.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum {
    RECORDED_DEVICES = 64,
    MAX_PAGES = 1 << 22, /* Different addresses, on all devices together. */
    ENOUGH_STEPS = 4,
    LISTED_SNAPSHOTS = 6
};

struct recorded_device {
    struct recording_pages pages;
    struct recording_sleep sleep;
    uint64_t reserved, lent;
    uint64_t capacity, device_free; /* By the driver's latest word. */
    uint64_t capacity_at_failure;
    /* Until the next block shows whether the latest failure was final. */
    bool has_just_failed;
    struct failure earlier_failure;
    uint64_t earlier_capacity;
};

/* What can end a step, the most telling first. */
enum {
    BY_PROGRAM,
    BY_OPTIMIZER,
    BY_GENERATION, /* An outermost one. Those inside follow. */
    STEP_SOURCES = BY_GENERATION + 64
};

struct step_end {
    uint32_t after;
    uint16_t device, source;
};

struct reader {
    struct builder *builder;
    struct recording_stacks stacks;
    struct recorded_device devices[RECORDED_DEVICES];
    uint64_t device_mask, stream_count, rescues, page_count;
    bool begun, ended;
    bool is_foreign; /* CUDA allocated the blocks, and `reserved` counts those that are live. */

    ARRAY32(struct step_end) step_ends;
    uint64_t step_counts[STEP_SOURCES];
    uint64_t optimizer;
    bool several_optimizers;

    uint64_t pinned[4]; /* The latest RECORD_PINNED. */
    uint64_t snapshots, last_occasion, last_snapshot_device;
    char snapshot_list[LISTED_SNAPSHOTS * 80];

    struct record record;
    struct records records;
};

#define OR_NO_MEMORY(done) ((done) || no_host_memory(reader->builder->problem))

static bool corrupt(const struct reader *reader, const char *cause) {
    return record_corrupt(&reader->record, reader->builder->problem, cause);
}

/* The device that a field names. NULL on failure. */
static struct recorded_device *device_in(struct reader *reader, int field) {
    uint64_t index = reader->record.fields[field];
    if (index >= RECORDED_DEVICES) {
        (void)corrupt(reader, "it names a device beyond the 64 that kintsu sees");
        return NULL;
    }
    reader->device_mask |= bit((int)index);
    return &reader->devices[index];
}

/* ---- Blocks ---- */

/* From a size, a stack and a stream in a row. */
static bool read_request(struct reader *reader, const uint64_t *fields, struct new_block *block) {
    block->size = fields[0];
    block->stream = fields[2];
    if (!block->size) return corrupt(reader, "a request is for no bytes");
    if (block->stream > reader->stream_count) return corrupt(reader, "a stream is not defined");
    return recording_stack(&reader->stacks, &reader->record, fields[1], &block->stack);
}

static bool read_lend(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct recorded_device *device = device_in(reader, 2);
    if (!device || !builder_lend(reader->builder, fields[2], fields[0], fields[1])) return false;
    device->lent += fields[1];
    return true;
}

/* A callback or a framework frees something, and asks again. */
static void judge_failure(struct reader *reader, uint64_t index, const struct new_block *next) {
    struct recorded_device *device = &reader->devices[index];
    struct failure *failure = &reader->builder->snapshot->devices[index].failure;
    device->has_just_failed = false;
    if (failure->bytes != next->size || failure->stack != next->stack) return;
    *failure = device->earlier_failure;
    device->capacity_at_failure = device->earlier_capacity;
    reader->rescues++;
}

static bool read_allocate(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct recorded_device *device = device_in(reader, 5);
    struct new_block block = {.address = fields[0]};
    if (!device || !read_request(reader, fields + 1, &block)) return false;
    if (builder_life_at(reader->builder, fields[5], block.address))
        return corrupt(reader, "a block is allocated twice");
    if (device->lent && device->lent != round_up(block.size, RECORD_BLOCK_UNIT))
        return corrupt(reader, "a stitched block is not as large as its parts");
    device->lent = 0;
    if (reader->is_foreign) device->reserved += block.held = block.size;
    if (reader->begun && device->has_just_failed) judge_failure(reader, fields[5], &block);
    if (!(reader->begun ? builder_allocate : builder_older_block)(reader->builder, fields[5],
                                                                  block))
        return false;
    struct snapshot_device *own = &reader->builder->snapshot->devices[fields[5]];
    return !fields[6] || OR_NO_MEMORY(ARRAY_PUSH(own->spilled, own->lives.count - 1));
}

/* A free, or the end of a hold. */
static bool read_free(struct reader *reader, bool settles) {
    const uint64_t *fields = reader->record.fields;
    int field = settles ? 1 : 3;
    struct recorded_device *device = device_in(reader, field);
    if (!device) return false;
    const struct life *life = builder_life_at(reader->builder, fields[field], fields[0]);
    if (!life || (life->freed != NEVER) != settles)
        return corrupt(reader, "a block that is not live is freed");
    if (reader->is_foreign && !settles) device->reserved -= life->size;
    return (!settles && fields[1] ? builder_request_free : builder_free)(
        reader->builder, fields[field], (struct new_block){.address = fields[0]});
}

static bool read_sleep(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct recorded_device *device = device_in(reader, 2);
    if (!device) return false;
    const struct life *life =
        fields[1] ? builder_life_at(reader->builder, fields[2], fields[1]) : NULL;
    if (!fields[1] || fields[0] > RECORD_FREED_ASLEEP ||
        !life != (fields[0] == RECORD_FREED_ASLEEP))
        return corrupt(reader, "a block that is not live sleeps or wakes");
    return builder_within_limit(reader->builder, ++reader->builder->records) &&
           OR_NO_MEMORY(recording_sleep_note(&device->sleep,
                                             &reader->builder->snapshot->devices[fields[2]],
                                             (enum record_sleep)fields[0], fields[1], life));
}

static bool read_fail(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct recorded_device *device = device_in(reader, 3);
    struct new_block block = {0};
    if (!device || !read_request(reader, fields, &block)) return false;
    const struct failure *failure = &reader->builder->snapshot->devices[fields[3]].failure;
    if (!device->has_just_failed || failure->bytes != block.size || failure->stack != block.stack) {
        device->earlier_failure = *failure;
        device->earlier_capacity = device->capacity_at_failure;
    }
    device->has_just_failed = true;
    device->capacity_at_failure = device->capacity;
    return builder_fail(reader->builder, fields[3], block,
                        device->capacity ? device->device_free : UINT64_MAX);
}

/* ---- Pages ---- */

static bool read_map(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct builder *builder = reader->builder;
    struct recorded_device *device = device_in(reader, 4);
    if (!device) return false;
    if (reader->is_foreign)
        return corrupt(reader, "it has pages, though CUDA allocated its blocks");
    uint64_t page_bytes = fields[1];
    uint64_t count = fields[2];
    if (!page_bytes || !count || count > SNAPSHOT_MAX_SIZE / page_bytes)
        return corrupt(reader, "the size of some pages is impossible");
    if (reader->page_count + count > MAX_PAGES)
        return bad_input(builder->problem, "the recording has more than the limit of %d pages",
                         MAX_PAGES);
    struct new_segment segment = {.address = fields[0],
                                  .size = page_bytes * count,
                                  .pooled = fields[3] >= RECORD_FIRST_POOL,
                                  .expandable = true};
    device->reserved += segment.size;
    builder->records += count - 1;
    uint64_t known = device->pages.runs_by_address.count;
    if (!(reader->begun ? builder_fetch : builder_older_segment)(builder, fields[4], segment) ||
        !OR_NO_MEMORY(recording_pages_map(&device->pages, fields[0], page_bytes, count, fields[3])))
        return false;
    reader->page_count += device->pages.runs_by_address.count - known;
    return true;
}

static bool read_unmap(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct recorded_device *device = device_in(reader, 2);
    if (!device) return false;
    if (fields[1] > device->reserved) return corrupt(reader, "more is released than was reserved");
    device->reserved -= fields[1];
    struct new_segment segment = {.address = fields[0],
                                  .size = fields[1],
                                  .pooled = recording_pages_pooled(&device->pages, fields[0]),
                                  .expandable = true};
    return builder_release(reader->builder, fields[2], segment);
}

static bool read_release_pool(struct reader *reader) {
    struct recorded_device *device = device_in(reader, 1);
    return device && builder_within_limit(reader->builder, ++reader->builder->records) &&
           OR_NO_MEMORY(recording_pages_release_pool(&device->pages, reader->record.fields[0]));
}

static bool agrees_on_reserved(struct reader *reader, const struct recorded_device *device) {
    return device && (device->reserved == reader->record.fields[2] ||
                      corrupt(reader, "the events do not add up to the reserved bytes"));
}

static bool read_usage(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    struct recorded_device *device = device_in(reader, 4);
    if (!agrees_on_reserved(reader, device)) return false;
    if (fields[0] > SNAPSHOT_MAX_ADDRESS || fields[1] > fields[0] || fields[5] > device->reserved)
        return corrupt(reader, "the driver's figures are impossible");
    uint64_t on_device = device->reserved - fields[5];
    device->sleep.asleep = fields[7];
    device->sleep.most_asleep = max_u64(device->sleep.most_asleep, fields[7]);
    device->sleep.most_backup = max_u64(device->sleep.most_backup, fields[8]);
    device->device_free = fields[1];
    device->capacity = min_u64(fields[1] + on_device, fields[3] ? fields[3] : UINT64_MAX);
    struct gauge gauge = {.time_us = reader->builder->time_us,
                          .device_used = fields[0] - fields[1],
                          .process_used = fields[6],
                          .reserved = on_device};
    return builder_gauge(reader->builder, fields[4], gauge);
}

/* ---- Steps and snapshots ---- */

static bool read_step(struct reader *reader) {
    struct builder *builder = reader->builder;
    uint64_t depth = min_u64(reader->record.fields[0], STEP_SOURCES - BY_GENERATION);
    uint64_t optimizer = reader->record.fields[1];
    uint64_t source = depth ? BY_GENERATION + depth - 1 : optimizer ? BY_OPTIMIZER : BY_PROGRAM;
    reader->step_counts[source]++;
    if (optimizer) {
        reader->several_optimizers |= reader->optimizer && reader->optimizer != optimizer;
        reader->optimizer = optimizer;
    }
    for (uint64_t mask = reader->device_mask; mask; mask &= mask - 1) {
        int device = lowest_bit(mask);
        struct step_end end = {builder->snapshot->devices[device].events.count, (uint16_t)device,
                               (uint16_t)source};
        if (!builder_within_limit(builder, ++builder->records) ||
            !OR_NO_MEMORY(ARRAY_PUSH(reader->step_ends, end)))
            return false;
    }
    return true;
}

/* If no source repeats enough, the report looks for the steps by itself. */
static bool mark_steps(struct reader *reader) {
    int source = 0;
    while (source < STEP_SOURCES && reader->step_counts[source] < ENOUGH_STEPS)
        source++;
    for (uint32_t i = 0; i < reader->step_ends.count; i++) {
        const struct step_end *end = &reader->step_ends.items[i];
        if (end->source != source) continue;
        reader->builder->snapshot->devices[end->device].marks_are_hints =
            source == BY_OPTIMIZER && reader->several_optimizers;
        reader->builder->records--; /* It has been counted. */
        if (!builder_mark_step(reader->builder, end->device, end->after)) return false;
    }
    return true;
}

/* One snapshot has a record for each device, in their order. Those at a failure and at the end need
 * no number, since the report goes there anyway. */
static bool read_snapshot(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    if (!agrees_on_reserved(reader, device_in(reader, 1))) return false;
    if (fields[0] != RECORD_ON_DEMAND && fields[0] != RECORD_ON_SIGNAL) return true;
    bool continues = reader->snapshots && fields[0] == reader->last_occasion &&
                     fields[1] > reader->last_snapshot_device;
    reader->last_occasion = fields[0];
    reader->last_snapshot_device = fields[1];
    if (continues || ++reader->snapshots > LISTED_SNAPSHOTS) return true;
    size_t used = strlen(reader->snapshot_list);
    (void)snprintf(reader->snapshot_list + used, sizeof reader->snapshot_list - used,
                   "%s%" PRIu64 " %s at %.1f s", used ? ", " : "", reader->snapshots,
                   fields[0] == RECORD_ON_SIGNAL ? "on a signal" : "on demand",
                   (double)reader->builder->time_us / 1e6);
    return true;
}

static bool read_host(struct reader *reader) {
    struct builder *builder = reader->builder;
    const uint64_t *counts = reader->step_counts;
    struct host_sample sample = {
        builder->time_us, min_u64(reader->record.fields[0], SNAPSHOT_MAX_ADDRESS),
        (uint32_t)max_u64(max_u64(counts[BY_PROGRAM], counts[BY_OPTIMIZER]),
                          counts[BY_GENERATION])};
    return builder_within_limit(builder, ++builder->records) &&
           OR_NO_MEMORY(ARRAY_PUSH(builder->snapshot->host_samples, sample));
}

static bool read_holders(struct reader *reader) {
    const struct record *record = &reader->record;
    const char *text = recording_text(&reader->stacks, record, record->fields[0]);
    return text && builder_holders(reader->builder, text, record->fields[1]);
}

/* ---- The whole ---- */

static bool read_end(struct reader *reader) {
    const uint64_t *fields = reader->record.fields;
    reader->ended = true;
    if (fields[0] == RECORD_CONTINUED)
        return builder_note(reader->builder, "The recording goes on in a later file.");
    if (fields[0] != RECORD_BROKEN) return true;
    char text[128];
    return builder_note(reader->builder, "The recording failed while the program went on: %s.",
                        strerror_r((int)min_u64(fields[1], INT_MAX), text, sizeof text));
}

static bool read_record(struct reader *reader) {
    const struct record *record = &reader->record;
    if (reader->ended) return corrupt(reader, "it goes on after its end");
    switch (record->kind) {
    case RECORD_STREAM:
        reader->stream_count++;
        return true;
    case RECORD_CLOCK:
        reader->builder->time_us += record->fields[0];
        return (record->fields[0] | reader->builder->time_us) >> 56 == 0 ||
               corrupt(reader, "its clock is centuries ahead");
    case RECORD_BEGIN:
        reader->begun = true;
        return true;
    case RECORD_FOREIGN:
        reader->is_foreign = true;
        reader->builder->snapshot->knows_allocator = false;
        return !reader->device_mask || corrupt(reader, "its blocks change their allocator");
    case RECORD_TALLY:
    case RECORD_STATUS:
    case RECORD_ROOM:
        return true;
    case RECORD_HOST:
        return read_host(reader);
    case RECORD_HOLDERS:
        return read_holders(reader);
    case RECORD_END:
        return read_end(reader);
    case RECORD_ALLOCATE:
        return read_allocate(reader);
    case RECORD_LEND:
        return read_lend(reader);
    case RECORD_FREE:
    case RECORD_SETTLE:
        return read_free(reader, record->kind == RECORD_SETTLE);
    case RECORD_SLEEP:
        return read_sleep(reader);
    case RECORD_PINNED:
        memcpy(reader->pinned, record->fields, sizeof reader->pinned);
        return true;
    case RECORD_MAP:
        return read_map(reader);
    case RECORD_UNMAP:
        return read_unmap(reader);
    case RECORD_RELEASE_POOL:
        return read_release_pool(reader);
    case RECORD_FAIL:
        return read_fail(reader);
    case RECORD_STEP:
        return read_step(reader);
    case RECORD_USAGE:
        return read_usage(reader);
    case RECORD_SNAPSHOT:
        return read_snapshot(reader);
    default:
        return recording_stacks_define(&reader->stacks, record);
    }
}

static bool note_ending(struct reader *reader) {
    static const char *const causes[] = {
        [RECORDS_WHOLE] = "the program was killed or is still running, or the file is truncated",
        [RECORDS_CUT] = "the file is truncated, or its disk was full",
        [RECORDS_ROOM] = "the program was killed, or is still running",
        [RECORDS_GAP] = "the file is being written, or a part of it has been wiped"};
    struct builder *builder = reader->builder;
    const char *cause = causes[reader->records.end];
    if (!reader->begun)
        return bad_input(builder->problem, "the recording breaks off before its first event: %s",
                         cause);
    if (!reader->ended &&
        !builder_note(builder,
                      "The recording has no end, so it was read up to its last whole "
                      "event: %s.",
                      cause))
        return false;
    return !reader->snapshots ||
           builder_note(builder,
                        "It has %" PRIu64 " snapshot%s (%s%s): add --snapshot NUMBER for "
                        "the report as of one.",
                        reader->snapshots, reader->snapshots == 1 ? "" : "s", reader->snapshot_list,
                        reader->snapshots > LISTED_SNAPSHOTS ? ", ..." : "");
}

static bool finish_devices(struct reader *reader) {
    struct builder *builder = reader->builder;
    for (uint64_t mask = reader->device_mask; mask; mask &= mask - 1) {
        int index = lowest_bit(mask);
        const struct recorded_device *device = &reader->devices[index];
        struct snapshot_device *own = &builder->snapshot->devices[index];
        own->capacity = own->failure.moment ? device->capacity_at_failure : device->capacity;
        own->has_history = own->events.count != 0;
        if (!own->has_segments) continue;
        builder_list_nothing(builder, (uint32_t)index);
        if (!OR_NO_MEMORY(recording_pages_finish(&device->pages, own))) return false;
        const struct device_sheet *sheet = &own->sheet;
        if (sheet->reserved != device->reserved ||
            sheet->reserved != sheet->requested + sheet->rounding + sheet->pending + sheet->pooled +
                                   sheet->expandable + sheet->cached)
            return bad_input(
                builder->problem,
                "the recording is corrupt: the blocks of device %d do not fit its pages", index);
    }
    return !reader->rescues ||
           builder_note(builder,
                        "%" PRIu64 " request%s failed at first, and passed when tried again.",
                        reader->rescues, reader->rescues == 1 ? "" : "s");
}

static bool finish_sleep(struct reader *reader) {
    for (uint64_t mask = reader->device_mask; mask; mask &= mask - 1) {
        int index = lowest_bit(mask);
        const struct recording_sleep *sleep = &reader->devices[index].sleep;
        if (!OR_NO_MEMORY(
                recording_sleep_finish(sleep, &reader->builder->snapshot->devices[index])))
            return false;
        if (sleep->most_asleep &&
            !builder_note(reader->builder,
                          "On GPU %d, up to %s was asleep, and %s at the end. That is not counted "
                          "as live. Its backups took up to %s of the host's memory.",
                          index, units(sleep->most_asleep).text, units(sleep->asleep).text,
                          units(sleep->most_backup).text))
            return false;
    }
    return true;
}

static bool note_pinned(const struct reader *reader) {
    const uint64_t *fields = reader->pinned;
    return !fields[2] ||
           builder_note(reader->builder,
                        "Pinned blocks on the host had up to %s live in %s reserved, and at the "
                        "end %s in %s.",
                        units(fields[3]).text, units(fields[2]).text, units(fields[1]).text,
                        units(fields[0]).text);
}

static bool read_all(struct reader *reader, const struct input *input) {
    struct problem *problem = reader->builder->problem;
    uint64_t wanted = input->until_snapshot;
    if (!records_begin(&reader->records, input->source, problem)) return false;
    while (!wanted || reader->snapshots < wanted) {
        if (!records_next(&reader->records, &reader->record, problem)) return false;
        if (reader->record.kind == RECORD_NONE) break;
        if (!read_record(reader)) return false;
    }
    if (reader->snapshots < wanted)
        return bad_input(problem, "there is no snapshot %" PRIu64 ": the recording has %" PRIu64,
                         wanted, reader->snapshots);
    return (wanted || note_ending(reader)) && mark_steps(reader) && finish_devices(reader) &&
           finish_sleep(reader) && note_pinned(reader);
}

static bool read_recording(struct builder *builder, const struct input *input) {
    struct reader reader = {.builder = builder, .stacks.builder = builder};
    builder->time_us = 1;
    builder->snapshot->knows_allocator = true;
    builder->snapshot->allocator = ALLOCATOR_KINTSU;
    bool read = read_all(&reader, input);
    const struct recording_stacks *stacks = &reader.stacks;
    builder->snapshot->program = recording_stacks_program(stacks);
    /* Only a framework's blocks have Python frames. */
    builder->snapshot->made_c_calls = !stacks->saw_pytorch && !stacks->saw_python;
    recording_stacks_destroy(&reader.stacks);
    for (int i = 0; i < RECORDED_DEVICES; i++) {
        recording_pages_destroy(&reader.devices[i].pages);
        recording_sleep_destroy(&reader.devices[i].sleep);
    }
    ARRAY_FREE(reader.step_ends);
    return read;
}

const struct format format_recording = {records_recognise, read_recording};
