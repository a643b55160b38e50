#include "torch_snapshot.h"

#include "bits.h"
#include "json_data.h"
#include "pickle.h"
#include "torch_sites.h"

#include <inttypes.h>
#include <string.h>

struct reader {
    struct data data;
    struct torch_words words;
    struct site_finder sites;
    struct snapshot *snapshot;
    struct problem *problem;
    uint64_t records;
    uint32_t unmap_run; /* The releases that came right before this event, and their bytes. */
    uint64_t unmap_run_bytes;
    struct id_map lives_by_address[SNAPSHOT_MAX_DEVICES]; /* The latest at each. */
};

#define FIELD(record, word) field_of(&reader->data, record, reader->words.word)

/* A log may be JSON too, so it takes one of a snapshot's own keys. */
bool torch_snapshot_recognise(const char *start, size_t size) {
    static const char *const keys[] = {"\"segments\"", "\"device_traces\"", "\"total_size\"",
                                       "\"allocator_settings\"", "\"external_annotations\""};
    if (pickle_recognise(start, size)) return true;
    char ascii[256] = "";
    size_t length = 0;
    for (size_t i = 0; i < size && length + 1 < sizeof ascii; i++)
        if ((unsigned char)start[i] > ' ' && (unsigned char)start[i] < 0x7f)
            ascii[length++] = start[i];
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if ((*ascii == '{' || *ascii == '[') && strstr(ascii, keys[i])) return true;
    return false;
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

/* Lists can be shared, so a small file could stand for very many records. */
static const data_value *records_of(struct reader *reader, data_value list, uint32_t *count) {
    const data_value *items = data_items(&reader->data, list, DATA_LIST, count);
    reader->records += *count;
    if (reader->records <= SNAPSHOT_MAX_RECORDS) return items;
    *count = 0;
    (void)bad_input(reader->problem, "it has more than the limit of %d segments, blocks and events",
                    SNAPSHOT_MAX_RECORDS);
    return NULL;
}

static struct life *life_at(struct reader *reader, uint32_t device, uint64_t address) {
    uint32_t index;
    if (!id_map_get(&reader->lives_by_address[device], address, &index)) return NULL;
    struct life *life = &reader->snapshot->devices[device].lives.items[index];
    return life->died == NEVER ? life : NULL;
}

static bool add_life(struct reader *reader, uint32_t device, uint64_t address, struct life life) {
    struct snapshot_device *own = &reader->snapshot->devices[device];
    own->starts_late |= !life.born;
    return (id_map_put(&reader->lives_by_address[device], address, own->lives.count) &&
            VECTOR_PUSH(own->lives, life)) ||
           no_host_memory(reader->problem);
}

/* ---- The history ---- */

/* kintsu shows stitching as unmaps that are followed at once by maps of the same bytes in all.
 * Nothing goes back to the driver then. */
static bool read_segment_event(struct reader *reader, struct snapshot_device *own, data_value event,
                               data_value action) {
    bool unmap = action == reader->words.segment_unmap;
    bool map = action == reader->words.segment_map;
    struct release release = {0};
    if (!unmap && !map) reader->unmap_run_bytes = reader->unmap_run = 0;
    if (action == reader->words.segment_alloc) own->releases_before_fetch = own->releases.count;
    if (!unmap && !map && action != reader->words.segment_free) return true;
    if (!read_size(reader, FIELD(event, size), "an event's size", &release.bytes)) return false;
    if (map && release.bytes <= reader->unmap_run_bytes) {
        reader->unmap_run_bytes -= release.bytes;
        if (!reader->unmap_run_bytes) own->releases.count -= reader->unmap_run;
        if (!reader->unmap_run_bytes) reader->unmap_run = 0;
    } else if (map) {
        reader->unmap_run_bytes = reader->unmap_run = 0;
    }
    if (map) {
        own->releases_before_fetch = own->releases.count;
        return true;
    }
    reader->unmap_run += unmap;
    reader->unmap_run_bytes += unmap ? release.bytes : 0;
    return (site_of_frames(&reader->sites, FIELD(event, frames), &release.site) &&
            VECTOR_PUSH(own->releases, release)) ||
           no_host_memory(reader->problem);
}

static bool read_event(struct reader *reader, uint32_t device, data_value event, uint32_t moment,
                       data_value freeing) {
    struct snapshot_device *own = &reader->snapshot->devices[device];
    data_value action = FIELD(event, action);
    if (data_kind(action) != DATA_STRING)
        return bad_input(reader->problem, "event %" PRIu32 " has no action", moment);
    if (action == reader->words.oom) {
        own->failed_at = moment;
        own->failed_bytes = number_or(reader, FIELD(event, size), 0);
    }
    if (!read_segment_event(reader, own, event, action)) return false;
    if (action != reader->words.alloc && action != freeing) return true;
    uint64_t address;
    struct life life = {.born = moment, .died = NEVER};
    if (!data_number(&reader->data, FIELD(event, addr), &address))
        return bad_input(reader->problem, "event %" PRIu32 " has no address", moment);
    if (!read_size(reader, FIELD(event, size), "an event's size", &life.size)) return false;
    /* An allocation ends the life before it too, in case the frees were left out. */
    struct life *earlier = life_at(reader, device, address);
    if (earlier) earlier->died = moment;
    if (action == freeing && earlier) return true;
    bool found;
    if (action == freeing) {
        life = (struct life){.size = life.size, .died = moment};
        found = site_of_label(&reader->sites, SITE_BEFORE_HISTORY, &life.site);
    } else {
        own->has_history = true;
        found = site_of_frames(&reader->sites, FIELD(event, frames), &life.site);
        life.beat = beat_of_frames(&reader->sites, FIELD(event, frames));
    }
    return (found || no_host_memory(reader->problem)) && add_life(reader, device, address, life);
}

static bool read_history(struct reader *reader, uint32_t device, data_value list) {
    uint32_t count;
    const data_value *events = records_of(reader, list, &count);
    /* Memory is free once the free is complete, but `skip_actions` may have dropped those. */
    data_value freeing = reader->words.free_requested;
    for (uint32_t i = 0; i < count && freeing != reader->words.free_completed; i++)
        if (FIELD(events[i], action) == reader->words.free_completed)
            freeing = reader->words.free_completed;
    reader->snapshot->devices[device].event_count = count;
    reader->unmap_run_bytes = reader->unmap_run = 0;
    for (uint32_t i = 0; i < count; i++)
        if (!read_event(reader, device, events[i], i + 1, freeing)) return false;
    return reader->problem->status == STATUS_OK;
}

/* ---- The segments ---- */

struct segment {
    uint32_t device;
    uint64_t address; /* Of the next block. */
    uint64_t free_bytes, hole;
    uint64_t largest_in_use, largest_at;
};

static bool read_block(struct reader *reader, struct segment *segment, data_value block) {
    struct device_sheet *sheet = &reader->snapshot->devices[segment->device].sheet;
    uint64_t size;
    if (!read_size(reader, FIELD(block, size), "a block's size", &size)) return false;
    uint64_t address = segment->address;
    segment->address += size;
    data_value state = FIELD(block, state);
    if (data_kind(state) != DATA_STRING) return bad_input(reader->problem, "a block has no state");
    if (state == reader->words.inactive) {
        segment->free_bytes += size;
        segment->hole = max_u64(segment->hole, size);
        return true;
    }
    if (size >= segment->largest_in_use) {
        segment->largest_in_use = size;
        segment->largest_at = address;
    }
    /* Before 2.1, the frames and perhaps the size are in the block's own history. */
    uint32_t count;
    const data_value *history = data_items(&reader->data, FIELD(block, history), DATA_LIST, &count);
    data_value record = count ? history[0] : block;
    uint64_t requested = number_or(reader, FIELD(block, requested_size),
                                   number_or(reader, FIELD(record, real_size), size));
    struct life life = {.size = min_u64(requested, size), .died = NEVER};
    if (state == reader->words.active_allocated) {
        sheet->requested += life.size;
        sheet->rounding += size - life.size;
    } else {
        sheet->pending += size;
    }
    if (life_at(reader, segment->device, address)) return true;
    bool found = site_of_frames(&reader->sites, FIELD(record, frames), &life.site);
    /* With a history, a block that has no frames and no event is simply older. */
    if (found && reader->snapshot->devices[segment->device].has_history &&
        reader->snapshot->sites.items[life.site].label == SITE_NO_FRAMES)
        found = site_of_label(&reader->sites, SITE_BEFORE_HISTORY, &life.site);
    return (found || no_host_memory(reader->problem)) &&
           add_life(reader, segment->device, address, life);
}

static uint64_t *line_for_free_bytes(struct reader *reader, data_value record,
                                     struct device_sheet *sheet, bool wholly_free) {
    uint32_t count;
    const data_value *pool =
        data_items(&reader->data, FIELD(record, segment_pool_id), DATA_LIST, &count);
    if (count == 2 && (number_or(reader, pool[0], 0) || number_or(reader, pool[1], 0)))
        return &sheet->pooled;
    if (wholly_free) return &sheet->cached;
    return number_or(reader, FIELD(record, is_expandable), 0) ? &sheet->expandable : &sheet->split;
}

static bool read_segment(struct reader *reader, data_value record) {
    uint64_t total;
    uint64_t device = number_or(reader, FIELD(record, device), 0);
    if (!read_size(reader, FIELD(record, total_size), "a segment's total_size", &total))
        return false;
    if (device >= SNAPSHOT_MAX_DEVICES)
        return bad_input(reader->problem,
                         "a segment is on device %" PRIu64 ", past the limit of %d", device,
                         SNAPSHOT_MAX_DEVICES);
    uint64_t start = number_or(reader, FIELD(record, address), 0);
    struct segment segment = {.device = (uint32_t)device, .address = start};
    uint32_t count;
    const data_value *blocks = records_of(reader, FIELD(record, blocks), &count);
    for (uint32_t i = 0; i < count; i++)
        if (!read_block(reader, &segment, blocks[i])) return false;
    if (segment.address - start != total)
        return bad_input(reader->problem,
                         "the blocks of the segment at %#" PRIx64 " add up to %" PRIu64
                         " bytes, not to its %" PRIu64,
                         start, segment.address - start, total);
    struct device_sheet *sheet = &reader->snapshot->devices[device].sheet;
    uint64_t *line = line_for_free_bytes(reader, record, sheet, segment.free_bytes == total);
    *line += segment.free_bytes;
    if (line != &sheet->pooled) sheet->largest_hole = max_u64(sheet->largest_hole, segment.hole);
    sheet->reserved += total;
    sheet->segments++;
    sheet->blocks += count;
    if (!segment.free_bytes) return true;
    const struct life *pinner =
        segment.largest_in_use ? life_at(reader, segment.device, segment.largest_at) : NULL;
    struct spare_segment spare = {.free_bytes = segment.free_bytes,
                                  .stream = number_or(reader, FIELD(record, stream), 0),
                                  .pinner = pinner ? pinner->site : NEVER,
                                  .pooled = line == &sheet->pooled};
    return (site_of_frames(&reader->sites, FIELD(record, frames), &spare.site) &&
            VECTOR_PUSH(reader->snapshot->devices[device].spares, spare)) ||
           no_host_memory(reader->problem);
}

/* torch.cuda.memory_snapshot() gives the segments alone. */
static bool read_root(struct reader *reader, data_value root) {
    data_value list = data_kind(root) == DATA_LIST ? root : FIELD(root, segments);
    if (data_kind(list) != DATA_LIST)
        return bad_input(reader->problem, "it is no memory snapshot: it has no list of segments");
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
    return reader->problem->status == STATUS_OK;
}

static bool learn_words(struct reader *reader) {
#define LEARN_WORD(word)                                                                           \
    &&data_new_string(&reader->data, #word, sizeof #word - 1, &reader->words.word, reader->problem)
    return true TORCH_WORDS(LEARN_WORD);
}

bool torch_snapshot_read(struct source *source, const char *start, size_t size,
                         struct snapshot *snapshot, struct problem *problem) {
    struct reader reader = {.snapshot = snapshot, .problem = problem};
    reader.sites = (struct site_finder){&reader.data, &reader.words, snapshot, NULL, {0}};
    data_value root = DATA_OTHER;
    bool read = learn_words(&reader) &&
                (pickle_recognise(start, size) ? pickle_read : json_data_read)(source, &reader.data,
                                                                               &root, problem) &&
                (site_finder_init(&reader.sites) || no_host_memory(problem)) &&
                read_root(&reader, root);
    snapshot->text = reader.data.text.items;
    snapshot->text_capacity = reader.data.text.capacity;
    memset(&reader.data.text, 0, sizeof reader.data.text);
    site_finder_destroy(&reader.sites);
    data_destroy(&reader.data);
    for (int i = 0; i < SNAPSHOT_MAX_DEVICES; i++)
        id_map_destroy(&reader.lives_by_address[i]);
    return read;
}
