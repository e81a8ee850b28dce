/* MPI's dynamic features, one for each argument. Each prints what it found, or "error" if MPI said no. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static void spawn(char *program, int rank) {
    char *first[] = {"child", "two words", NULL}, *second[] = {"child", "a=b", NULL};
    char *programs[] = {program, program}, **arguments[] = {first, second};
    int counts[] = {2, 1}, one = 1, total = 0;
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm children, all;
    if (MPI_Comm_spawn_multiple(2, programs, arguments, counts, infos, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE)) {
        puts("error");
        return;
    }
    MPI_Intercomm_merge(children, 0, &all);
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, all);
    printf("parent %d of %d together\n", rank, total);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&children);
}

static void child(const char *argument, int rank, int size, int app) {
    int one = 1, total = 0;
    MPI_Comm parent, all;
    MPI_Comm_get_parent(&parent);
    MPI_Intercomm_merge(parent, 1, &all);
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, all);
    printf("child %d/%d app %d [%s] of %d together\n", rank, size, app, argument, total);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&parent);
}

static void names(int rank, int size) {
    char port[MPI_MAX_PORT_NAME] = "tag#0$port=1";
    if (rank == size - 1) printf("publish %s\n", MPI_Publish_name("a b=c", MPI_INFO_NULL, port) ? "error" : "ok");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        char found[MPI_MAX_PORT_NAME] = "";
        printf("lookup %s\n", MPI_Lookup_name("a b=c", MPI_INFO_NULL, found) ? "error" : found);
        printf("other %s\n", MPI_Lookup_name("a", MPI_INFO_NULL, found) ? "error" : found);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) {
        printf("unpublish %s\n", MPI_Unpublish_name("a b=c", MPI_INFO_NULL, port) ? "error" : "ok");
        printf("afterwards %s\n", MPI_Lookup_name("a b=c", MPI_INFO_NULL, port) ? "error" : port);
    }
}

static void connect_halves(int rank) {
    char port[MPI_MAX_PORT_NAME] = "";
    int size = 0, error;
    MPI_Comm half, other;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, MPI_COMM_WORLD);
    error = (rank % 2 ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &other);
    if (!error) {
        MPI_Comm_remote_size(other, &size);
        MPI_Comm_disconnect(&other);
    }
    error ? puts("error") : printf("connected to %d\n", size);
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
static int session(void) {
    int size = 0;
    MPI_Session own;
    MPI_Group group;
    MPI_Comm all;
    if (MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &own)) return !puts("error");
    MPI_Group_from_session_pset(own, "mpi://WORLD", &group);
    if (MPI_Comm_create_from_group(group, "tag", MPI_INFO_NULL, MPI_ERRORS_RETURN, &all)) {
        puts("error");
    } else {
        MPI_Comm_size(all, &size);
        printf("session of %d\n", size);
        MPI_Comm_free(&all);
    }
    MPI_Group_free(&group);
    return MPI_Session_finalize(&own);
}
#else
static int session(void) { return 99; }
#endif

int main(int argc, char **argv) {
    int rank, size, *app, has_app;
    setlinebuf(stdout);
    if (!strcmp(argv[1], "session")) return session();
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &app, &has_app);
    if (!strcmp(argv[1], "spawn")) spawn(argv[0], rank);
    if (!strcmp(argv[1], "child")) child(argv[2], rank, size, *app);
    if (!strcmp(argv[1], "names")) names(rank, size);
    if (!strcmp(argv[1], "connect")) connect_halves(rank);
    if (!strcmp(argv[1], "layout")) {
        MPI_Comm shared;
        int lowest;
        MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &shared);
        MPI_Allreduce(&rank, &lowest, 1, MPI_INT, MPI_MIN, shared);
        printf("%d app %d with %d\n", rank, has_app ? *app : -1, lowest);
    }
    return MPI_Finalize();
}
