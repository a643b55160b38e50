/* A projector's tables on the host: drawn from the seed, or checked and copied. */
#ifndef KINTSU_PROJECT_TABLES_H
#define KINTSU_PROJECT_TABLES_H

#include "shape.h"

/* Points a settled configuration at tables of its own, all in the block *memory. The caller frees
 * that, even after a failure. */
kintsu_status tables_make(kintsu_projector_config *config, void **memory);

/* Stores record it, so it must never change. */
uint64_t tables_fingerprint(const kintsu_projector_config *config);

#endif
