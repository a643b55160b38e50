/* Encodes a recording. It knows nothing of heaps or drivers, so whoever allocates can use one.
 *
 * It takes no lock, and leaves errno and the thread's last error alone. After the first failure,
 * which `error` keeps, it writes nothing more, so that the file is a true prefix of the history. */
#ifndef KINTSU_RECORD_WRITER_H
#define KINTSU_RECORD_WRITER_H

#include "base/table.h"
#include "file.h"
#include "format.h"

enum record_series {
    SERIES_TEXT,
    SERIES_MODULE,
    SERIES_FRAME,
    SERIES_STACK,
    SERIES_STREAM,
    SERIES_COUNT
};

struct record_writer {
    struct record_file file;
    bool open;
    int error;            /* An errno. */
    uint64_t address;     /* The latest, in units. */
    uint64_t clock_ns;    /* As far as the file has it. */
    struct table numbers; /* Of definitions, by a hash that stands for their content. */
    uint64_t counts[SERIES_COUNT];
};

/* Takes over an empty file, even on failure. Gives 0 or an errno. */
int record_writer_open(struct record_writer *writer, int fd, bool may_map, uint64_t now_ns);
void record_writer_open_memory(struct record_writer *writer, uint8_t *memory, size_t bytes);
void record_writer_close(struct record_writer *writer, enum record_ending ending);
void record_writer_disown(struct record_writer *writer);

void record_write(struct record_writer *writer, enum record_kind kind, const uint64_t *fields,
                  size_t count);

/* The fields are as format.h lists them. */
#define RECORD_WRITE(writer, kind, ...)                                                            \
    record_write(writer, kind, (const uint64_t[]){__VA_ARGS__},                                    \
                 sizeof((const uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))

/* `pinned` is on the host, beside the sheet. */
void record_sheet(struct record_writer *writer, enum record_occasion occasion, uint64_t device,
                  const kintsu_sheet *sheet, uint64_t pinned);
void record_pinned(struct record_writer *writer, const kintsu_host_stats *stats);

/* The field for an address, which must be in the very next record. */
uint64_t record_address(struct record_writer *writer, uint64_t address);

/* Dates the records that follow, to within a millisecond. */
void record_time(struct record_writer *writer, uint64_t now_ns);

/* ---- Definitions. A key is a hash of the content. ---- */

/* Zero if there is none yet. */
uint64_t record_find(const struct record_writer *writer, enum record_series series, uint64_t key);

/* Numbers the definition that has just been written. */
uint64_t record_number(struct record_writer *writer, enum record_series series, uint64_t key);

/* These define on first use. A text that is too long is cut. */
uint64_t record_text(struct record_writer *writer, const char *text);
uint64_t record_stream_of(struct record_writer *writer, uint64_t handle, uint64_t key);

#endif
