/* What CUDA would say of an address. */
#ifndef KINTSU_PRELOAD_POINTERS_H
#define KINTSU_PRELOAD_POINTERS_H

#include "books.h"

enum whose {
    NOT_OURS,
    LIVE,
    DEAD /* In our heaps, but in no block. CUDA would not know it. */
};

/* Sets `block` for a live one. A framework may have so many blocks that it is searched only with
 * `thorough`. */
enum whose pointer_find(uint64_t addr, bool thorough, struct block *block);

#endif
