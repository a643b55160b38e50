#include "status.h"

#include "base/bits.h"
#include "base/timing.h"
#include "base/units.h"
#include "recording_stacks.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    ENOUGH_STEPS = 4,
    FRESH_SECONDS = 2
};

struct reader {
    struct status *status;
    struct recording_stacks stacks;
    struct record record;
    struct records records;
};

static void read_head(struct status *status, const uint64_t *fields) {
    status->has_rank = fields[0] != 0;
    status->rank = fields[0] - 1;
    status->steps = fields[1];
    status->host_bytes = fields[2];
    status->has_host_trend = fields[3] && fields[1] >= fields[3] + ENOUGH_STEPS &&
                             (fields[1] | fields[2] | fields[4]) < SNAPSHOT_MAX_ADDRESS;
    if (status->has_host_trend)
        status->host_per_step =
            ((int64_t)fields[2] - (int64_t)fields[4]) / (int64_t)(fields[1] - fields[3]);
}

static bool read_record(struct reader *reader, struct problem *problem) {
    struct status *status = reader->status;
    const struct record *record = &reader->record;
    const uint64_t *fields = record->fields;
    enum record_kind kind = record->kind;
    if (kind <= RECORD_STACK) return recording_stacks_define(&reader->stacks, record);
    if (kind == RECORD_STATUS) read_head(status, fields);
    if (kind == RECORD_PINNED) {
        status->pinned_reserved = fields[0];
        status->pinned_requested = fields[1];
    }
    if (kind == RECORD_END) status->is_cut = fields[0] == RECORD_BROKEN;
    if (kind != RECORD_SNAPSHOT && kind != RECORD_ROOM && kind != RECORD_TALLY) return true;
    uint64_t index = fields[kind == RECORD_SNAPSHOT ? 1 : kind == RECORD_ROOM ? 0 : 4];
    if (index >= STATUS_DEVICES) return record_corrupt(record, problem, "it names no device");
    struct status_device *device = &status->devices[index];
    status->device_mask |= bit((int)index);
    if (kind == RECORD_SNAPSHOT) {
        device->pinned = fields[9];
        device->sheet = (kintsu_sheet){.reserved = fields[2] - fields[9],
                                       .requested = fields[3],
                                       .rounding = fields[4],
                                       .pooled = fields[5],
                                       .pending = fields[6],
                                       .idle = fields[7],
                                       .split = fields[8]};
    } else if (kind == RECORD_ROOM) {
        device->room = fields[1];
        device->peak = fields[2];
        device->asleep = fields[3];
        device->backup = fields[4];
    } else {
        struct status_block block = {fields[2], min_u64(excess(fields[3], 1), status->steps),
                                     .device = (uint32_t)index};
        return recording_stack(&reader->stacks, record, fields[0], &block.stack) &&
               (ARRAY_PUSH(status->blocks, block) || no_host_memory(problem));
    }
    return true;
}

static bool read_records(struct builder *builder, struct status *status, struct source *source) {
    struct problem *problem = builder->problem;
    struct reader *reader = calloc(1, sizeof *reader);
    if (!reader) return no_host_memory(problem);
    reader->status = status;
    reader->stacks.builder = builder;
    bool good = records_begin(&reader->records, source, problem);
    while (good && (good = records_next(&reader->records, &reader->record, problem)) &&
           reader->record.kind != RECORD_NONE)
        good = read_record(reader, problem);
    status->time_ns = reader->records.header.began_ns;
    builder->snapshot->program = recording_stacks_program(&reader->stacks);
    recording_stacks_destroy(&reader->stacks);
    free(reader);
    return good;
}

struct reading {
    struct status *status;
    struct source *source;
};

static bool read_alone(struct builder *builder, void *user) {
    const struct reading *reading = user;
    return read_records(builder, reading->status, reading->source);
}

bool status_read(struct status *status, struct source *source, struct problem *problem) {
    status->snapshot = snapshot_build(read_alone, &(struct reading){status, source}, problem);
    return status->snapshot != NULL;
}

void status_destroy(struct status *status) {
    ARRAY_FREE(status->blocks);
    snapshot_destroy(status->snapshot);
}

/* ---- As a history ---- */

static int by_device_and_step(const void *left, const void *right) {
    const struct status_block *a = left;
    const struct status_block *b = right;
    if (a->device != b->device) return a->device < b->device ? -1 : 1;
    return (a->step > b->step) - (a->step < b->step);
}

/* Each step gets an event, since a mark needs one. */
static bool end_steps(struct builder *builder, uint32_t device, uint64_t *ended, uint64_t until) {
    for (; *ended < until; ++*ended)
        if (!builder_skip(builder, device) || !builder_mark_step(builder, device, NEVER))
            return false;
    return true;
}

static bool build_history(struct builder *builder, struct status *status) {
    bool has_steps = status->steps >= ENOUGH_STEPS;
    uint64_t ended = 0;
    ARRAY_SORT(status->blocks, by_device_and_step);
    for (uint32_t i = 0; i < status->blocks.count; i++) {
        const struct status_block *each = &status->blocks.items[i];
        struct new_block block = {.address = (i + UINT64_C(1)) * SNAPSHOT_MAX_SIZE,
                                  .size = each->size,
                                  .stack = each->stack};
        bool is_last = i + 1 == status->blocks.count || each[1].device != each->device;
        bool built = has_steps
                         ? end_steps(builder, each->device, &ended, each->step) &&
                               builder_allocate(builder, each->device, block) &&
                               (!is_last || end_steps(builder, each->device, &ended, status->steps))
                         : builder_older_block(builder, each->device, block);
        if (!built) return false;
        if (is_last) ended = 0;
    }
    return true;
}

static bool add_notes(struct builder *builder, const struct status *status) {
    uint64_t age_s = excess(timing_wall_ns(), status->time_ns) / 1000000000;
    bool noted =
        age_s < FRESH_SECONDS ||
        builder_note(builder, "The job does not answer, so this is as of %" PRIu64 " s ago.",
                     age_s);
    if (status->is_cut)
        noted = noted && builder_note(builder, "It has too many blocks to list them all.");
    if (status->has_host_trend && status->host_per_step > 0)
        noted =
            noted &&
            builder_note(
                builder, "It has %s of the host's memory, and lately took %s more in each step.",
                units(status->host_bytes).text, units((uint64_t)status->host_per_step).text);
    for (uint64_t mask = status->device_mask; noted && mask; mask &= mask - 1) {
        int index = lowest_bit(mask);
        const struct status_device *device = &status->devices[index];
        builder->snapshot->devices[index].capacity = device->room;
        builder->snapshot->devices[index].stated_peak = device->peak;
        noted = builder_note(builder, "GPU %d has %s reserved, and at its peak had %s live.", index,
                             units(device->sheet.reserved).text, units(device->peak).text);
        if (noted && device->asleep)
            noted = builder_note(builder, "%s more is asleep, and is not counted as live.",
                                 units(device->asleep).text);
    }
    return noted;
}

static bool read_as_history(struct builder *builder, const struct input *input) {
    struct status *status = calloc(1, sizeof *status);
    if (!status) return no_host_memory(builder->problem);
    builder->snapshot->has_only_survivors = builder->snapshot->knows_allocator = true;
    builder->snapshot->allocator = ALLOCATOR_KINTSU;
    bool done = read_records(builder, status, input->source) && build_history(builder, status) &&
                add_notes(builder, status);
    status_destroy(status);
    free(status);
    return done;
}

const struct format format_status = {NULL, read_as_history};
