#include "writer.h"

#include "base/error.h"

#include <errno.h>
#include <string.h>

enum {
    HEAD_BYTES = 3, /* The kind and the length, at most. */
    NUMBER_BYTES = 10,
    CLOCK_STEP_NS = 1000000
};

_Static_assert(RECORD_MAX_PAYLOAD < 1 << 14, "a length takes two bytes at most");
_Static_assert(RECORD_MAX_FRAMES <= RECORD_MAX_PAYLOAD / NUMBER_BYTES, "any stack fits");

int record_writer_open(struct record_writer *writer, int fd, bool may_map, uint64_t now_ns) {
    *writer = (struct record_writer){.clock_ns = now_ns};
    writer->error = record_file_begin(&writer->file, fd, may_map);
    writer->open = !writer->error;
    return writer->error;
}

void record_writer_open_memory(struct record_writer *writer, uint8_t *memory, size_t bytes) {
    *writer = (struct record_writer){.open = true};
    record_file_begin_in(&writer->file, memory, bytes);
}

static uint8_t *put_number(uint8_t *place, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        *place++ = (uint8_t)(value | 0x80);
    *place++ = (uint8_t)value;
    return place;
}

/* There are HEAD_BYTES to spare before the payload. */
static void append(struct record_writer *writer, enum record_kind kind, uint8_t *payload,
                   size_t bytes) {
    bool last = kind == RECORD_END;
    if (!writer->open || (writer->error && !last)) return;
    uint8_t *start = payload - (bytes < 0x80 ? 2 : 3);
    *start = (uint8_t)kind;
    (void)put_number(start + 1, bytes);
    int saved_errno = errno;
    int error = record_file_append(&writer->file, start, (size_t)(payload - start) + bytes, last);
    errno = saved_errno;
    if (!writer->error) writer->error = error;
}

void record_write(struct record_writer *writer, enum record_kind kind, const uint64_t *fields,
                  size_t count) {
    KINTSU_ASSERT(count <= RECORD_MAX_FRAMES);
    uint8_t record[HEAD_BYTES + RECORD_MAX_FRAMES * NUMBER_BYTES];
    uint8_t *payload = record + HEAD_BYTES;
    uint8_t *end = payload;
    while (count && !fields[count - 1])
        count--;
    for (size_t i = 0; i < count; i++)
        end = put_number(end, fields[i]);
    append(writer, kind, payload, (size_t)(end - payload));
}

void record_writer_close(struct record_writer *writer, enum record_ending ending) {
    if (!writer->open) return;
    ERRNO_KEPT;
    RECORD_WRITE(writer, RECORD_END, writer->error ? RECORD_BROKEN : ending,
                 (uint64_t)writer->error);
    record_file_close(&writer->file);
    table_destroy(&writer->numbers);
    writer->open = false;
}

void record_writer_disown(struct record_writer *writer) {
    if (writer->open) record_file_disown(&writer->file);
    table_destroy(&writer->numbers);
    *writer = (struct record_writer){0};
}

void record_sheet(struct record_writer *writer, enum record_occasion occasion, uint64_t device,
                  const kintsu_sheet *sheet, uint64_t pinned) {
    RECORD_WRITE(writer, RECORD_SNAPSHOT, occasion, device, sheet->reserved + pinned,
                 sheet->requested, sheet->rounding, sheet->pooled, sheet->pending, sheet->idle,
                 sheet->split, pinned);
}

void record_pinned(struct record_writer *writer, const kintsu_host_stats *stats) {
    RECORD_WRITE(writer, RECORD_PINNED, stats->reserved, stats->requested, stats->peak_reserved,
                 stats->peak_requested);
}

uint64_t record_address(struct record_writer *writer, uint64_t address) {
    uint64_t before = writer->address;
    writer->address = address / RECORD_ADDRESS_UNIT;
    return record_zigzag(writer->address - before);
}

void record_time(struct record_writer *writer, uint64_t now_ns) {
    if (now_ns < writer->clock_ns + CLOCK_STEP_NS) return;
    uint64_t microseconds = (now_ns - writer->clock_ns) / 1000;
    writer->clock_ns += microseconds * 1000;
    RECORD_WRITE(writer, RECORD_CLOCK, microseconds);
}

/* The table takes no key of zero. */
static uint64_t table_key(enum record_series series, uint64_t key) {
    return mix_in(key, series) | 1;
}

uint64_t record_find(const struct record_writer *writer, enum record_series series, uint64_t key) {
    return (uintptr_t)table_get(&writer->numbers, table_key(series, key)) / 2;
}

uint64_t record_number(struct record_writer *writer, enum record_series series, uint64_t key) {
    if (!writer->open || writer->error) return 0;
    uint64_t number = ++writer->counts[series];
    ERRNO_KEPT;
    error_mute();
    if (table_reserve(&writer->numbers) == KINTSU_OK)
        table_insert(&writer->numbers, table_key(series, key), as_pointer(2 * number));
    else
        writer->error = ENOMEM;
    error_unmute();
    return number;
}

uint64_t record_text(struct record_writer *writer, const char *text) {
    size_t bytes = strnlen(text, RECORD_MAX_PAYLOAD);
    uint64_t key = mix_bytes(text, bytes);
    uint64_t number = record_find(writer, SERIES_TEXT, key);
    if (number || !bytes) return number;
    uint8_t record[HEAD_BYTES + RECORD_MAX_PAYLOAD];
    append(writer, RECORD_TEXT, memcpy(record + HEAD_BYTES, text, bytes), bytes);
    return record_number(writer, SERIES_TEXT, key);
}

uint64_t record_stream_of(struct record_writer *writer, uint64_t handle, uint64_t key) {
    uint64_t number = record_find(writer, SERIES_STREAM, key);
    if (number) return number;
    RECORD_WRITE(writer, RECORD_STREAM, handle);
    return record_number(writer, SERIES_STREAM, key);
}
