/* The projections on the host, straight from the tables. */
#ifndef KINTSU_PROJECT_CPU_H
#define KINTSU_PROJECT_CPU_H

#include "shape.h"

/* The batch is checked, with its strides filled in and the map's own scale in `scale`. */
kintsu_status project_on_cpu(const kintsu_projector_config *config, const kintsu_batch *batch);

#endif
