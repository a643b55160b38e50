/* The tables, rearranged as the kernels read them (kernels.h). */
#ifndef KINTSU_PROJECT_LAYOUT_H
#define KINTSU_PROJECT_LAYOUT_H

#include "kernels.h"
#include "shape.h"

/* One block of host memory, to be copied to the device. The offsets count bytes. */
struct layout {
    char *memory;
    uint64_t bytes;
    struct schedule schedule; /* If it has tiles, their starts come first in the block. */
    uint64_t codes;
    uint64_t entries; /* Of a gather_job, whose starts come first in the block. */
    uint64_t entry_count;
    uint64_t output_mask, input_mask; /* FactGraSS's, sorted. The entries follow that order. */
    uint32_t planes;  /* If not zero, a layer_job's lists take the place of starts and entries. */
    uint64_t columns; /* The column that each of a plane's lists belongs to. */
    uint64_t input_matrix; /* LoGra's. The output matrix comes first in the block. */
};

/* The caller frees layout->memory, even after a failure. */
kintsu_status layout_make(const kintsu_projector_config *config, uint32_t shared_bytes,
                          struct layout *layout);

#endif
