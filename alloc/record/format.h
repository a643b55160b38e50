/* The file format of recordings, which docs/file-formats.md describes. The writer and the command's
 * reader share only this file.
 *
 * After the header come records: a byte for the kind, the payload's length, and the payload. All
 * numbers but the header's are unsigned LEB128. A field that is missing from the end of a payload
 * is zero, and a reader skips fields and kinds that it does not know. So the format grows without a
 * new version, as long as nothing new takes a number from a series below or moves the address. */
#ifndef KINTSU_RECORD_FORMAT_H
#define KINTSU_RECORD_FORMAT_H

#include <assert.h>
#include <stdint.h>

#define RECORD_MAGIC "\x89KINTSU\n"
#define RECORD_VERSION 1

struct record_header {
    char magic[8];
    uint32_t version, pid;
    uint64_t began_ns; /* Since 1970. */
};

static_assert(sizeof(struct record_header) == 24, "the header has no padding");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the header is little-endian");

enum {
    RECORD_MAX_PAYLOAD = 4096,
    RECORD_MAX_FRAMES = 256,
    /* An address is the zigzag-coded distance from the one before, in these units. */
    RECORD_ADDRESS_UNIT = 256,
    /* A block covers its size rounded up to this. */
    RECORD_BLOCK_UNIT = 512
};

/* A Python frame with this file is no call: its function is the path of the innermost nn.Module. */
#define RECORD_MODULE_PATH_FILE "<nn.Module>"

enum record_kind {
    RECORD_NONE = 0, /* Room that was set aside and not reached. */

    /* Definitions come before their first use, and are numbered from 1 in each of five series.
     * Both kinds of frame form one series. Zero refers to nothing. */
    RECORD_TEXT = 1,         /* The payload is its bytes. */
    RECORD_MODULE = 2,       /* path text, build id text, file size, file time in seconds */
    RECORD_NATIVE_FRAME = 3, /* module, return address as its file has it, [file text, line] */
    RECORD_PYTHON_FRAME = 4, /* file text, function text, line, 1 if it is the framework's own */
    RECORD_STACK = 5,        /* frames, innermost first */
    RECORD_STREAM = 6,       /* handle */

    RECORD_CLOCK = 7, /* microseconds since the one before */
    RECORD_BEGIN = 8, /* All before this was there when the recording began. */
    RECORD_END = 9,   /* enum record_ending, errno */

    RECORD_ALLOCATE = 10, /* address, size, stack, stream, heap, device, 1 if on the host */
    RECORD_LEND = 11,     /* address, size, device: home bytes of the next block, a stitched one */
    RECORD_FREE = 12,     /* address, 1 if held for other streams, stream if another, device */
    RECORD_SETTLE = 13,   /* address, device: a hold has ended */
    RECORD_MAP = 14,      /* address, page size, pages, heap, device */
    RECORD_UNMAP = 15,    /* address, size, device */
    RECORD_RELEASE_POOL = 16, /* heap, device */
    RECORD_FAIL = 17,         /* size, stack, stream, device */
    RECORD_STEP = 18,         /* depth if a generation ended, id if an optimizer stepped */
    /* In these two, `reserved` is the sum of all pages, so it includes those pinned on the host. */
    RECORD_USAGE = 19, /* total, free, reserved, limit, device, pinned, process, asleep, backup */
    RECORD_SNAPSHOT = 20, /* enum record_occasion, device, the lines of kintsu_sheet, pinned */
    /* Before any block: CUDA allocated them. There are no pages, and `reserved` is what is live. */
    RECORD_FOREIGN = 21,
    RECORD_HOST = 23,    /* the bytes that the process has of the host's memory, after a step */
    RECORD_HOLDERS = 24, /* text, the bytes of autograd's graphs that pile up on the host */

    /* These are never in a file: only in what the summary at exit hands over, and in a status. */
    RECORD_TALLY = 22,  /* stack, blocks, bytes, 1 + their step if it is known, device */
    RECORD_STATUS = 25, /* 1 + rank, steps, host bytes, earlier steps, host bytes then */
    RECORD_ROOM = 26,   /* device, its limit or else its size, the peak requested, asleep, backup */

    /* A block is freed when it sleeps, and allocated when it wakes. This ties the two together. */
    RECORD_SLEEP = 27,  /* enum record_sleep, the block's address as it is, device */
    RECORD_PINNED = 28, /* of kintsu_host_stats: reserved, requested, and their two peaks */
    RECORD_KINDS
};

enum record_sleep {
    RECORD_SLEEPS, /* Before its RECORD_FREE. */
    RECORD_WOKE,   /* After its RECORD_ALLOCATE. */
    RECORD_FREED_ASLEEP
};

enum record_heap {
    RECORD_HEAP_SMALL,
    RECORD_HEAP_LARGE,
    RECORD_FIRST_POOL /* Each pool has a number from here up. */
};

enum record_occasion {
    RECORD_ON_DEMAND,
    RECORD_ON_SIGNAL,
    RECORD_ON_FAILURE,
    RECORD_ON_END
};

enum record_ending {
    RECORD_STOPPED,
    RECORD_EXITED,
    RECORD_CONTINUED, /* In a new file. */
    RECORD_BROKEN
};

static inline uint64_t record_zigzag(uint64_t difference) {
    return difference << 1 ^ (0 - (difference >> 63));
}

static inline uint64_t record_unzigzag(uint64_t field) {
    return field >> 1 ^ (0 - (field & 1));
}

#endif
