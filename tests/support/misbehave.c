/* An MPI program that ends badly, in the way that its argument names. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void finalize(void) { MPI_Finalize(); }

int main(int argc, char **argv) {
    const char *how = argv[1];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!strcmp(how, "return-1")) {
        atexit(finalize);
        return 1;
    }
    if (rank == 0 && !strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
    if (rank == 0 && !strcmp(how, "crash")) raise(SIGKILL);
    if (rank == 0 && !strcmp(how, "no-finalize")) return 0;
    if (!strcmp(how, "spawn")) {
        MPI_Comm children;
        MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    }
    if (!strcmp(how, "linger")) {
        puts("initialized");
        fflush(stdout);
        if (rank == 0) pause();
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
