/* An append-only file in which a record is safe from `kill -9` as soon as it has been appended.
 *
 * Records are copied into a shared mapping of room that the file system has already granted, with
 * the first byte last: until then it is zero, which ends the file for a reader. Where granted room
 * is no promise, a full disk would be a SIGBUS, so there each record is a system call instead. For
 * a page that goes missing all the same, see guard.h.
 *
 * The functions give 0 or an errno, and take no lock. */
#ifndef KINTSU_RECORD_FILE_H
#define KINTSU_RECORD_FILE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct record_file {
    int fd;       /* Or -1 for memory that the caller has lent. */
    dev_t device; /* With the inode: the program may have closed `fd`, and opened another file. */
    ino_t inode;
    bool mapped;
    uint64_t size;   /* Of the header and the whole records. */
    uint64_t end;    /* Of the room. */
    uint8_t *window; /* Maps the file from `start` to `end`, or is NULL. */
    uint64_t start;
};

/* Takes over an empty file, even on failure, and writes the header. */
int record_file_begin(struct record_file *file, int fd, bool may_map);

/* The same in memory, which has room for the header and stays the caller's. */
void record_file_begin_in(struct record_file *file, uint8_t *memory, size_t bytes);

/* A little room is always kept back for the `last` record. */
int record_file_append(struct record_file *file, const uint8_t *record, size_t bytes, bool last);

/* Cuts off the unused room. */
void record_file_close(struct record_file *file);

/* For a forked child: lets go, and leaves the file as it is. */
void record_file_disown(struct record_file *file);

#endif
