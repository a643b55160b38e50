/* A team over MPI, for the command. */
#ifndef KINTSU_COMPUTE_MPI_LAUNCH_H
#define KINTSU_COMPUTE_MPI_LAUNCH_H

#include <kintsu/attribution.h>

struct mpi_launch {
    bool (*start)(kintsu_team *team);

    /* Any status but zero ends all the ranks with it, unless all have come to it `together`. */
    void (*end)(int status, bool together);
};

#define MPI_LAUNCH_SYMBOL "kintsu_mpi_launch"

#endif
