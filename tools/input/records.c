#include "records.h"

#include <string.h>

enum {
    MAX_RECORD_BYTES = 3 + RECORD_MAX_PAYLOAD,
    MAX_NAMED_FIELDS = 10,
    SEARCHED_BYTES = 4 << 20 /* For data beyond zeros. */
};

bool records_recognise(const char *start, size_t size) {
    size_t magic = sizeof RECORD_MAGIC - 1;
    return size >= 2 && memcmp(start, RECORD_MAGIC, size < magic ? size : magic) == 0;
}

/* Afterwards the buffer holds a whole record, unless the data ends first. */
static bool refill(struct records *records, struct problem *problem) {
    size_t left = records->size - records->next;
    if (left >= MAX_RECORD_BYTES || records->drained) return true;
    memmove(records->buffer, records->buffer + records->next, left);
    records->buffer_offset += records->next;
    records->next = 0;
    size_t added;
    if (!source_read(records->source, records->buffer + left, sizeof records->buffer - left, &added,
                     problem))
        return false;
    records->size = left + added;
    records->drained = records->size < sizeof records->buffer;
    return true;
}

bool records_begin(struct records *records, struct source *source, struct problem *problem) {
    memset(records, 0, offsetof(struct records, buffer));
    records->source = source;
    if (!refill(records, problem)) return false;
    if (records->size < sizeof records->header)
        return bad_input(problem, "the recording is truncated inside its header");
    memcpy(&records->header, records->buffer, sizeof records->header);
    records->next = sizeof records->header;
    uint32_t version = records->header.version;
    if (!version) return bad_input(problem, "the recording is corrupt: its version is zero");
    if (version > RECORD_VERSION)
        return bad_input(problem,
                         "the recording has format version %u, and this kintsu reads up to %d: use "
                         "a newer kintsu",
                         version, RECORD_VERSION);
    return true;
}

/* NULL if the number does not end before `end`, or needs more than 64 bits. */
static const uint8_t *take_number(const uint8_t *place, const uint8_t *end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; place < end && (shift < 63 || *place <= 1); shift += 7) {
        *value |= (uint64_t)(*place & 0x7f) << shift;
        if (*place++ < 0x80) return place;
    }
    return NULL;
}

/* A writer that was killed may have left all of one record but its first byte. */
static bool look_beyond_zero(struct records *records, struct problem *problem) {
    uint64_t zero = records->buffer_offset + records->next;
    records->end = RECORDS_ROOM;
    for (uint64_t distance = 0; distance < SEARCHED_BYTES && records->next < records->size;) {
        if (records->buffer[records->next++] && distance >= MAX_RECORD_BYTES) {
            records->end = RECORDS_GAP;
            break;
        }
        if (!refill(records, problem)) return false;
        distance = records->buffer_offset + records->next - zero;
    }
    return true;
}

static bool has_address(enum record_kind kind) {
    return kind >= RECORD_ALLOCATE && kind <= RECORD_UNMAP;
}

static bool take_fields(struct records *records, struct record *record, const uint8_t *place,
                        const uint8_t *end, struct problem *problem) {
    bool is_stack = record->kind == RECORD_STACK;
    memset(record->fields, 0, MAX_NAMED_FIELDS * sizeof *record->fields);
    uint32_t wanted = is_stack ? RECORD_MAX_FRAMES : MAX_NAMED_FIELDS;
    for (record->count = 0; place < end && record->count < wanted; record->count++) {
        place = take_number(place, end, &record->fields[record->count]);
        if (!place) return record_corrupt(record, problem, "a number does not end");
    }
    if (has_address(record->kind)) {
        records->address += record_unzigzag(record->fields[0]);
        if (records->address > (uint64_t)INT64_MAX / RECORD_ADDRESS_UNIT)
            return record_corrupt(record, problem, "an address is beyond any device");
        record->fields[0] = records->address * RECORD_ADDRESS_UNIT;
    }
    return true;
}

static bool finish(struct records *records, struct record *record) {
    records->next = records->size;
    records->drained = true;
    record->kind = RECORD_NONE;
    return true;
}

bool records_next(struct records *records, struct record *record, struct problem *problem) {
    for (;;) {
        if (!refill(records, problem)) return false;
        const uint8_t *start = records->buffer + records->next;
        const uint8_t *end = records->buffer + records->size;
        record->offset = records->buffer_offset + records->next;
        if (start == end) return finish(records, record);
        if (!*start) return look_beyond_zero(records, problem) && finish(records, record);
        if (++records->count > RECORDS_MAX_COUNT)
            return bad_input(problem, "the recording has more than %d records, which is the limit",
                             RECORDS_MAX_COUNT);
        if (record->offset >> 30 >= RECORDS_MAX_GIB)
            return bad_input(problem, "the recording is over %d GiB, which is the limit",
                             RECORDS_MAX_GIB);
        uint64_t length;
        const uint8_t *payload = take_number(start + 1, end - start > 3 ? start + 3 : end, &length);
        if (payload ? length > RECORD_MAX_PAYLOAD : end - start >= 3)
            return record_corrupt(record, problem, "a record is longer than 4096 bytes");
        if (!payload || length > (uint64_t)(end - payload)) {
            records->end = RECORDS_CUT;
            return finish(records, record);
        }
        records->next = (size_t)(payload + length - records->buffer);
        if (*start >= RECORD_KINDS) continue;
        record->kind = (enum record_kind) * start;
        if (record->kind != RECORD_TEXT)
            return take_fields(records, record, payload, payload + length, problem);
        record->text = (const char *)payload;
        record->count = (uint32_t)length;
        return true;
    }
}
