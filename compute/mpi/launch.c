#include "launch.h"

#include <limits.h>
#include <mpi.h>

static bool sum(double *values, size_t count, void *user) {
    (void)user;
    for (size_t done = 0; done < count; done += INT_MAX) {
        int length = count - done < INT_MAX ? (int)(count - done) : INT_MAX;
        if (MPI_Allreduce(MPI_IN_PLACE, values + done, length, MPI_DOUBLE, MPI_SUM,
                          MPI_COMM_WORLD) != MPI_SUCCESS)
            return false;
    }
    return true;
}

/* MPI's default is to end the job at any error, so only its start is checked. */
static bool start(kintsu_team *team) {
    int threading;
    int rank;
    int size;
    int local_rank;
    MPI_Comm machine;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threading) != MPI_SUCCESS) return false;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &machine);
    MPI_Comm_rank(machine, &local_rank);
    MPI_Comm_free(&machine);
    *team = (kintsu_team){sizeof *team, (uint32_t)rank, (uint32_t)size, (uint32_t)local_rank, sum,
                          NULL};
    return true;
}

static void end(int status, bool together) {
    if (status && !together) MPI_Abort(MPI_COMM_WORLD, status);
    MPI_Finalize();
}

KINTSU_API const struct mpi_launch kintsu_mpi_launch = {start, end};
