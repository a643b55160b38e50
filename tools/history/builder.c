#include "builder.h"

#include "base/bits.h"
#include "base/units.h"
#include "layout.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_ROUNDING 512

#define OR_NO_MEMORY(done) ((done) || no_host_memory(builder->problem))

bool builder_within_limit(struct builder *builder, uint64_t records) {
    return records <= SNAPSHOT_MAX_RECORDS ||
           bad_input(builder->problem,
                     "it has more than the limit of %d segments, blocks and events",
                     SNAPSHOT_MAX_RECORDS);
}

bool builder_note(struct builder *builder, const char *format, ...) {
    struct snapshot *snapshot = builder->snapshot;
    char text[STACKS_MAX_NAME];
    uint32_t offset;
    va_list arguments;
    if (snapshot->note_count == SNAPSHOT_MAX_NOTES) return true;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!OR_NO_MEMORY(stacks_add_text(&snapshot->stacks, text, &offset))) return false;
    for (uint32_t i = 0; i < snapshot->note_count; i++)
        if (snapshot->notes[i] == offset) return true;
    snapshot->notes[snapshot->note_count++] = offset;
    return true;
}

/* Counts one record. NULL if that, or the device, is past a limit. */
static struct snapshot_device *enter(struct builder *builder, uint64_t device) {
    if (!builder_within_limit(builder, ++builder->records)) return NULL;
    if (device < SNAPSHOT_MAX_DEVICES) return &builder->snapshot->devices[device];
    (void)bad_input(builder->problem, "it names device %" PRIu64 ", past the limit of %d", device,
                    SNAPSHOT_MAX_DEVICES);
    return NULL;
}

static bool is_in_range(struct builder *builder, uint64_t address, uint64_t size) {
    if (address > SNAPSHOT_MAX_ADDRESS)
        return bad_input(builder->problem, "%#" PRIx64 " is no address on a GPU", address);
    return size <= SNAPSHOT_MAX_SIZE ||
           bad_input(builder->problem, "a size of %" PRIu64 " bytes is over the limit of %s", size,
                     units(SNAPSHOT_MAX_SIZE).text);
}

static bool number_stream(struct builder *builder, uint64_t device, uint64_t id, uint32_t *stream) {
    struct table *streams = &builder->devices[device].streams;
    if (table_get_index(streams, id, stream)) return true;
    *stream = builder->snapshot->devices[device].stream_count++;
    return OR_NO_MEMORY(table_put_index(streams, id, *stream));
}

static bool add_event(struct builder *builder, struct snapshot_device *own, enum event_kind kind,
                      uint32_t index) {
    uint64_t before = own->events.count ? own->events.items[own->events.count - 1].time_us : 0;
    struct event event = {max_u64(builder->time_us, before), index, kind};
    return OR_NO_MEMORY(ARRAY_PUSH(own->events, event));
}

/* ---- Blocks ---- */

/* NEVER if no block is live there. */
static uint32_t life_at(struct builder *builder, uint64_t device, uint64_t address) {
    uint32_t index;
    return table_get_index(&builder->devices[device].lives, address, &index) &&
                   builder->snapshot->devices[device].lives.items[index].died == NEVER
               ? index
               : NEVER;
}

const struct life *builder_life_at(struct builder *builder, uint64_t device, uint64_t address) {
    uint32_t index = life_at(builder, device, address);
    return index == NEVER ? NULL : &builder->snapshot->devices[device].lives.items[index];
}

bool builder_lend(struct builder *builder, uint64_t device, uint64_t address, uint64_t size) {
    struct snapshot_device *own = enter(builder, device);
    return own && is_in_range(builder, address, size) &&
           OR_NO_MEMORY(ARRAY_PUSH(own->loans, (struct loan){address, size, own->lives.count}));
}

static bool add_life(struct builder *builder, uint64_t device, struct new_block block,
                     uint32_t born) {
    struct snapshot_device *own = &builder->snapshot->devices[device];
    struct life life = {.address = block.address,
                        .size = block.size,
                        .held = max_u64(block.held, block.size),
                        .stack = block.stack,
                        .site = builder->snapshot->stacks.list.items[block.stack].site,
                        .born = born,
                        .died = NEVER,
                        .freed = NEVER};
    if (!is_in_range(builder, life.address, life.held)) return false;
    if (!block.held) life.held = round_up(block.size, USUAL_ROUNDING);
    own->starts_late |= !born;
    return number_stream(builder, device, block.stream, &life.stream) &&
           OR_NO_MEMORY(
               table_put_index(&builder->devices[device].lives, life.address, own->lives.count) &&
               ARRAY_PUSH(own->lives, life));
}

static bool find_or_add_older(struct builder *builder, uint64_t device, struct new_block block,
                              uint32_t *index) {
    *index = life_at(builder, device, block.address);
    if (*index != NEVER) return true;
    *index = builder->snapshot->devices[device].lives.count;
    return add_life(builder, device, block, 0);
}

static bool end_life(struct builder *builder, uint64_t device, struct new_block block,
                     enum event_kind kind) {
    struct snapshot_device *own = enter(builder, device);
    uint32_t index;
    block.stack = STACK_BEFORE_HISTORY;
    if (!own || !find_or_add_older(builder, device, block, &index)) return false;
    struct life *life = &own->lives.items[index];
    uint32_t moment = own->events.count + 1;
    if (kind == EVENT_DIED) life->died = moment;
    if (life->freed == NEVER)
        life->freed = moment;
    else if (kind == EVENT_FREED)
        kind = EVENT_OTHER;
    return add_event(builder, own, kind, index);
}

bool builder_request_free(struct builder *builder, uint64_t device, struct new_block block) {
    return end_life(builder, device, block, EVENT_FREED);
}

bool builder_free(struct builder *builder, uint64_t device, struct new_block block) {
    return end_life(builder, device, block, EVENT_DIED);
}

bool builder_allocate(struct builder *builder, uint64_t device, struct new_block block) {
    struct snapshot_device *own = enter(builder, device);
    if (!own) return false;
    if (life_at(builder, device, block.address) != NEVER && !builder_free(builder, device, block))
        return false;
    own->has_history = true;
    return add_event(builder, own, EVENT_BORN, own->lives.count) &&
           add_life(builder, device, block, own->events.count);
}

bool builder_older_block(struct builder *builder, uint64_t device, struct new_block block) {
    struct snapshot_device *own = enter(builder, device);
    uint32_t index;
    if (own && own->has_history && block.stack == STACK_NONE) block.stack = STACK_BEFORE_HISTORY;
    return own && find_or_add_older(builder, device, block, &index);
}

bool builder_list_block(struct builder *builder, uint64_t device, struct new_block block,
                        bool pending) {
    if (!builder_older_block(builder, device, block) ||
        !is_in_range(builder, block.address, block.held))
        return false;
    struct snapshot_device *own = &builder->snapshot->devices[device];
    struct life *life = &own->lives.items[life_at(builder, device, block.address)];
    life->held = max_u64(block.held, life->size);
    if (pending && life->freed == NEVER) life->freed = life->born;
    layout_count_life(&own->sheet, &(struct life){.size = block.size, .held = block.held}, pending,
                      1);
    return true;
}

/* ---- Segments ---- */

/* NULL on failure. */
static struct snapshot_device *make_segment(struct builder *builder, uint64_t device,
                                            struct new_segment from, struct segment *segment) {
    struct snapshot_device *own = enter(builder, device);
    *segment = (struct segment){from.address, from.size,      0, from.stack, from.pool,
                                from.pooled,  from.expandable};
    if (!own || !is_in_range(builder, from.address, from.size) ||
        !number_stream(builder, device, from.stream, &segment->stream))
        return NULL;
    own->has_segments = true;
    return own;
}

static bool add_change(struct builder *builder, uint64_t device, struct new_segment from,
                       enum event_kind kind) {
    struct segment segment;
    struct snapshot_device *own = make_segment(builder, device, from, &segment);
    return own && add_event(builder, own, kind, own->changes.count) &&
           OR_NO_MEMORY(ARRAY_PUSH(own->changes, segment));
}

bool builder_fetch(struct builder *builder, uint64_t device, struct new_segment segment) {
    return add_change(builder, device, segment, EVENT_FETCHED);
}

bool builder_release(struct builder *builder, uint64_t device, struct new_segment segment) {
    return add_change(builder, device, segment, EVENT_RELEASED);
}

bool builder_older_segment(struct builder *builder, uint64_t device, struct new_segment from) {
    struct segment segment;
    struct snapshot_device *own = make_segment(builder, device, from, &segment);
    return own && OR_NO_MEMORY(ARRAY_PUSH(own->segments, segment));
}

bool builder_list_segment(struct builder *builder, uint64_t device, struct new_segment from,
                          struct segment_holes holes) {
    struct segment segment;
    struct snapshot_device *own = make_segment(builder, device, from, &segment);
    if (!own) return false;
    struct device_sheet *sheet = &own->sheet;
    builder->devices[device].listed = true;
    *(segment.pooled                ? &sheet->pooled
      : holes.bytes == segment.size ? &sheet->cached
      : segment.expandable          ? &sheet->expandable
                                    : &sheet->split) += holes.bytes;
    if (!segment.pooled) sheet->largest_hole = max_u64(sheet->largest_hole, holes.largest);
    sheet->reserved += segment.size;
    sheet->segments++;
    sheet->blocks += holes.count;
    return OR_NO_MEMORY(ARRAY_PUSH(own->segments, segment));
}

void builder_list_nothing(struct builder *builder, uint32_t device) {
    builder->devices[device].listed = builder->snapshot->devices[device].has_segments = true;
}

/* ---- The rest ---- */

bool builder_skip(struct builder *builder, uint64_t device) {
    struct snapshot_device *own = enter(builder, device);
    return own && add_event(builder, own, EVENT_OTHER, 0);
}

bool builder_fail(struct builder *builder, uint64_t device, struct new_block block,
                  uint64_t device_free) {
    if (!builder_skip(builder, device)) return false;
    struct snapshot_device *own = &builder->snapshot->devices[device];
    /* People do ask for petabytes. */
    own->failure = (struct failure){.moment = own->events.count,
                                    .stack = block.stack,
                                    .bytes = min_u64(block.size, SNAPSHOT_MAX_ADDRESS),
                                    .device_free = device_free};
    return number_stream(builder, device, block.stream, &own->failure.stream);
}

bool builder_mark_step(struct builder *builder, uint64_t device, uint32_t after) {
    struct snapshot_device *own = enter(builder, device);
    if (!own) return false;
    uint32_t moment = (uint32_t)min_u64(after, own->events.count) + 1;
    return (own->marks.count && own->marks.items[own->marks.count - 1] >= moment) ||
           OR_NO_MEMORY(ARRAY_PUSH(own->marks, moment));
}

bool builder_holders(struct builder *builder, const char *text, uint64_t graph_bytes) {
    struct snapshot *snapshot = builder->snapshot;
    uint32_t length = (uint32_t)strnlen(text, SNAPSHOT_MAX_HOLDERS);
    snapshot->graph_bytes = min_u64(graph_bytes, SNAPSHOT_MAX_SIZE);
    snapshot->holders.count = 0;
    if (!length) return true;
    if (!OR_NO_MEMORY(ARRAY_MAKE_ROOM(snapshot->holders, length + 1))) return false;
    memcpy(snapshot->holders.items, text, length);
    snapshot->holders.items[length] = '\0';
    snapshot->holders.count = length + 1;
    return true;
}

bool builder_gauge(struct builder *builder, uint64_t device, struct gauge gauge) {
    struct snapshot_device *own = enter(builder, device);
    if (!own) return false;
    if (own->gauges.count && own->gauges.items[own->gauges.count - 1].time_us > gauge.time_us)
        return true;
    return OR_NO_MEMORY(ARRAY_PUSH(own->gauges, gauge));
}

static bool finish_device(struct builder *builder, int index) {
    struct snapshot_device *own = &builder->snapshot->devices[index];
    if (own->marks.count && own->marks.items[own->marks.count - 1] > own->events.count)
        own->marks.count--;
    if (builder->devices[index].listed) return true;
    if (own->has_segments) return OR_NO_MEMORY(layout_work_out_end(own));
    for (uint32_t i = 0; i < own->lives.count; i++) {
        const struct life *life = &own->lives.items[i];
        if (life->died == NEVER) layout_count_life(&own->sheet, life, life->freed != NEVER, 1);
    }
    return true;
}

struct snapshot *snapshot_build(bool (*read)(struct builder *builder, void *user), void *user,
                                struct problem *problem) {
    struct snapshot *snapshot = calloc(1, sizeof *snapshot);
    struct builder builder = {.snapshot = snapshot, .problem = problem};
    bool built = (snapshot && stacks_init(&snapshot->stacks)) || no_host_memory(problem);
    if (built) {
        built = read(&builder, user);
        if (!snapshot->stacks.calls.count || snapshot->program != PROGRAM_PYTORCH)
            snapshot->stacks.sites.items[STACK_NONE].label = SITE_UNRECORDED;
        for (int i = 0; i < SNAPSHOT_MAX_DEVICES; i++) {
            table_destroy(&builder.devices[i].lives);
            table_destroy(&builder.devices[i].streams);
            built = built && finish_device(&builder, i);
        }
    }
    if (!built) snapshot_destroy(snapshot);
    return built ? snapshot : NULL;
}
