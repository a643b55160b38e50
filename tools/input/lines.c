#include "lines.h"

#include <string.h>

#define END (-1)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
/* A piece ends at a blank if there is one this near the limit, so that escapes stay whole. */
#define PIECE_SLACK 256
#define DOS_END_OF_FILE 0x1a

/* Without a byte order mark, UTF-16 shows in the zero halves of its first characters. */
static void detect_encoding(struct lines *lines) {
    const uint8_t *start = lines->buffer;
    if (lines->size < 4) return;
    if (memcmp(start, "\xff\xfe", 2) == 0 || (start[1] == 0 && start[3] == 0))
        lines->encoding = ENCODING_UTF16_LITTLE;
    else if (memcmp(start, "\xfe\xff", 2) == 0 || (start[0] == 0 && start[2] == 0))
        lines->encoding = ENCODING_UTF16_BIG;
}

static bool refill(struct lines *lines, struct problem *problem) {
    lines->position = lines->size = 0;
    if (!source_read(lines->source, lines->buffer, sizeof lines->buffer, &lines->size, problem))
        return false;
    if (lines->total_bytes == 0) detect_encoding(lines);
    lines->total_bytes += lines->size;
    if (lines->total_bytes > LINES_MAX_BYTES)
        return bad_input(problem, "the text is longer than the limit of %s",
                         units(LINES_MAX_BYTES).text);
    return lines->size > 0;
}

/* A byte of UTF-8 or a unit of UTF-16. END on failure too. */
static int next_unit(struct lines *lines, struct problem *problem) {
    if (lines->position == lines->size && !refill(lines, problem)) return END;
    int first = lines->buffer[lines->position++];
    if (lines->encoding == ENCODING_UTF8) return first;
    /* Only the last buffer can have an odd size. */
    if (lines->position == lines->size) {
        problem_set(problem, STATUS_BAD_INPUT, "the UTF-16 text ends in the middle of a character");
        return END;
    }
    int second = lines->buffer[lines->position++];
    return lines->encoding == ENCODING_UTF16_BIG ? first << 8 | second : second << 8 | first;
}

/* Characters that take two units of UTF-16 become replacement characters. */
static size_t to_utf8(const struct lines *lines, int unit, char bytes[3]) {
    if (unit < 0x80 || lines->encoding == ENCODING_UTF8) {
        bytes[0] = (char)unit;
        return 1;
    }
    if (unit >= 0xd800 && unit <= 0xdfff) unit = 0xfffd;
    size_t size = 0;
    if (unit >= 0x800) bytes[size++] = (char)(0xe0 | unit >> 12);
    bytes[size++] = (char)(unit >= 0x800 ? 0x80 | (unit >> 6 & 0x3f) : 0xc0 | unit >> 6);
    bytes[size++] = (char)(0x80 | (unit & 0x3f));
    return size;
}

static bool append(struct lines *lines, size_t *length, int unit, struct problem *problem) {
    if (unit == 0) return lines->any_log || bad_input(problem, "this is binary data, not text");
    char bytes[3];
    size_t size = to_utf8(lines, unit, bytes);
    if (*length + size > LINES_MAX_LENGTH)
        return bad_input(problem, "the line is longer than the limit of %d bytes",
                         LINES_MAX_LENGTH);
    for (size_t i = 0; i < size; i++)
        lines->line[(*length)++] = bytes[i];
    return true;
}

char *lines_next(struct lines *lines, struct problem *problem) {
    if (!lines->cut) lines->number++;
    lines->cut = false;
    int unit = next_unit(lines, problem);
    if (unit == '\n' && lines->after_cr) unit = next_unit(lines, problem);
    size_t length = 0;
    for (; unit != '\n' && unit != '\r' && unit != END; unit = next_unit(lines, problem)) {
        if (!append(lines, &length, unit, problem)) return NULL;
        lines->cut = lines->any_log && length + PIECE_SLACK > LINES_MAX_LENGTH &&
                     (unit == ' ' || length + 3 > LINES_MAX_LENGTH);
        if (lines->cut) break;
    }
    if (unit == END && length > 0 && lines->line[length - 1] == DOS_END_OF_FILE) length--;
    if (problem->status != STATUS_OK || (unit == END && length == 0)) return NULL;
    if (lines->number > LINES_MAX_COUNT) {
        problem_set(problem, STATUS_BAD_INPUT, "a file may have at most %d lines", LINES_MAX_COUNT);
        return NULL;
    }
    lines->unended = unit == END;
    lines->after_cr = unit == '\r';
    lines->line[length] = '\0';

    /* On any line, because files get joined end to end. */
    size_t mark = strlen(BYTE_ORDER_MARK);
    return strncmp(lines->line, BYTE_ORDER_MARK, mark) == 0 ? lines->line + mark : lines->line;
}
