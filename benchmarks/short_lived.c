/* short_lived threads|target: prints the seconds for a team that lives for one short region.
 * It is a new thread's, as for a server's request, or that of a target region on the host. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static long total;

static void *in_thread(void *unused)
{
#pragma omp parallel for reduction(+ : total)
    for (long step = 0; step < 20000; step++)
        total += step % 7;
    return unused;
}

static void in_target(void)
{
#pragma omp target parallel for num_threads(2) reduction(+ : total) map(tofrom : total)
    for (int step = 0; step < 1000; step++)
        total += step;
}

int main(int count, char **words)
{
    int teams = 0;
    double begun = omp_get_wtime();
    for (pthread_t thread; omp_get_wtime() - begun < 0.3; teams++) {
        if (!strcmp(words[count - 1], "target"))
            in_target();
        else if (!pthread_create(&thread, NULL, in_thread, NULL))
            pthread_join(thread, NULL);
    }
    printf("%g\n", (omp_get_wtime() - begun) / teams);
    return 0;
}
