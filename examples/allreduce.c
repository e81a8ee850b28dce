/* An ordinary MPI program: mpicc allreduce.c -o allreduce && cplane run -n 4 ./allreduce */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    const char *node = getenv("CPLANE_NODE");
    printf("rank %d of %d on %s: sum %d\n", rank, size, node ? node : "this machine", sum);
    return MPI_Finalize();
}
