/* The optional parts, each a shared object that lies beside this library. So the rest loads on a
 * machine that has neither CUDA nor MPI. A module calls nothing of kintsu's: it gives a table. */
#ifndef KINTSU_COMPUTE_MODULE_H
#define KINTSU_COMPUTE_MODULE_H

#include "failure.h"

enum module {
    MODULE_CUDA,
    MODULE_MPI
};

/* The address of an exported symbol, which lasts as long as the process. */
kintsu_status module_symbol(enum module module, const char *name, const void **symbol);

#endif
