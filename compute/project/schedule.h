/* Deals SJLT's terms to the threads of a scatter_job (kernels.h). */
#ifndef KINTSU_PROJECT_SCHEDULE_H
#define KINTSU_PROJECT_SCHEDULE_H

#include "layout.h"

/* It leaves the layout empty if the sums do not fit a block's shared memory, or if the tables are
 * so uneven that most threads would idle. */
kintsu_status schedule_make(const kintsu_projector_config *config, uint32_t shared_bytes,
                            struct layout *layout);

#endif
