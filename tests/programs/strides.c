/* Forks that rely on a count that was read earlier: by their parent, or by another of their threads. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static int stride, steps, team;

static void *count_steps(void *unused)
{
#pragma omp parallel reduction(+ : steps) reduction(max : team)
    {
        team = omp_get_num_threads();
        for (int step = omp_get_thread_num(); step < 1000; step += stride)
            steps++;
    }
    return unused;
}

int main(int count, char **words)
{
    int reads_in_parent = count < 2, all_forked[2];
    char none;
    (void)words;
    if (pipe(all_forked))
        return 1;
    if (reads_in_parent)
        stride = omp_get_max_threads();
    for (int number = 0; number < 2; number++) {
        if (fork())
            continue;
        pthread_t thread;
        close(all_forked[1]);
        if (read(all_forked[0], &none, 1))
            return 1;
        if (reads_in_parent) {
            count_steps(NULL);
        } else {
            stride = omp_get_max_threads();
            pthread_create(&thread, NULL, count_steps, NULL);
            pthread_join(thread, NULL);
        }
        printf("%d steps, a team of %d for %d\n", steps, team, stride);
        return 0;
    }
    close(all_forked[1]);
    while (wait(NULL) > 0)
        ;
}
