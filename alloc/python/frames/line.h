/* One line of a Python stack. Each is stored once and for good. */
#ifndef KINTSU_FRAMES_LINE_H
#define KINTSU_FRAMES_LINE_H

#include <stdint.h>

enum rank {
    RANK_PLUMBING, /* PyTorch and the standard library. */
    RANK_LIBRARY,
    RANK_USER
};

struct line {
    uint64_t key;
    const char *file, *function;
    int number;
    enum rank rank;
};

#endif
