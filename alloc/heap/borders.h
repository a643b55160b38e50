/* Empty spans between the spans of different threads.
 *
 * A free reads both neighbours of its span, and a split writes to one. Where a neighbour is another
 * thread's, that is a cache miss for both. A *border* is a pair of SPAN_EDGE spans, one for each
 * side, so that neither thread touches the other's records. Only the fast path may see one. */
#ifndef KINTSU_HEAP_BORDERS_H
#define KINTSU_HEAP_BORDERS_H

#include "heap.h"

/* Gives NULL for a span that is nobody's. A span's owner must stay the same while it has a border,
 * and no two owners share a free list. */
typedef const void *(*span_owner)(const void *context, const struct span *span);

/* Puts one wherever two owners meet, as far as the host has memory, and adds it to `chain`. */
void borders_add(struct span **chain, struct heap *heap, span_owner owner_of, const void *context);

void borders_remove(struct span **chain, struct slab *spans);

#endif
