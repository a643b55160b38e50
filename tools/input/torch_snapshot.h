/* Reads PyTorch's memory snapshots, from 2.0 on, as a pickle or as JSON. */
#ifndef KINTSU_TOOLS_TORCH_SNAPSHOT_H
#define KINTSU_TOOLS_TORCH_SNAPSHOT_H

#include "snapshot.h"
#include "source.h"

/* By what source_peek gave. Any pickle counts, so that reading it can say what is wrong. */
bool torch_snapshot_recognise(const char *start, size_t size);

/* The caller destroys the snapshot, even on failure. */
bool torch_snapshot_read(struct source *source, const char *start, size_t size,
                         struct snapshot *snapshot, struct problem *problem);

#endif
