/* Integrates 4 / (1 + x^2) from 0 to 1, with a share of the strips for each process.
 *
 *     mpicc -o pi examples/mpi/pi.c
 *     volery run --nodes 2 --cpus 2 --launch first -- mpirun ./pi
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { STRIPS = 100000000 };

int main(int argc, char **argv) {
    int process, processes;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &process);
    MPI_Comm_size(MPI_COMM_WORLD, &processes);

    double share = 0, pi;
    for (int strip = process; strip < STRIPS; strip += processes) {
        double x = (strip + 0.5) / STRIPS;
        share += 4 / (1 + x * x) / STRIPS;
    }
    MPI_Allreduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);

    printf("process %d of %d on %s: pi = %.8f\n", process, processes, getenv("VOLERY_NODE"), pi);
    MPI_Finalize();
    return 0;
}
