/* An MPI program that checks every word it receives: a ring of messages from eager to rendezvous
 * sizes, an all-to-all exchange and a reduction. */
#include <mpi.h>
#include <stdio.h>

#define WORDS_MAX (1 << 18)
#define WORDS_EACH 1000

static unsigned sent[WORDS_MAX];
static unsigned received[WORDS_MAX];

static unsigned word(int rank, int round, int index)
{
    return (unsigned)index * 2654435761U + (unsigned)rank * 97U + (unsigned)round;
}

static void fill(int rank, int round)
{
    for (int i = 0; i < WORDS_MAX; i++)
        sent[i] = word(rank, round, i);
}

static int ring_errors(int rank, int ranks)
{
    const int left = (rank + ranks - 1) % ranks;
    int errors = 0;
    for (int count = 1; count <= WORDS_MAX; count *= 8) {
        fill(rank, count);
        MPI_Sendrecv(sent, count, MPI_UNSIGNED, (rank + 1) % ranks, 0, received, count,
                     MPI_UNSIGNED, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++)
            errors += received[i] != word(left, count, i);
    }
    return errors;
}

static int exchange_errors(int rank, int ranks)
{
    int errors = 0;
    fill(rank, 0);
    MPI_Alltoall(sent, WORDS_EACH, MPI_UNSIGNED, received, WORDS_EACH, MPI_UNSIGNED,
                 MPI_COMM_WORLD);
    for (int i = 0; i < ranks * WORDS_EACH; i++)
        errors += received[i] != word(i / WORDS_EACH, 0, rank * WORDS_EACH + i % WORDS_EACH);
    return errors;
}

int main(int argc, char **argv)
{
    int rank;
    int ranks;
    int agreeing = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int errors = ring_errors(rank, ranks);
    errors += exchange_errors(rank, ranks);
    const int agrees = errors == 0;
    MPI_Allreduce(&agrees, &agreeing, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d ranks agree\n", agreeing);
    MPI_Finalize();
    return agreeing != ranks;
}
