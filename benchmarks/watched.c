/* watched THREADS idle|alone|team: starts a team, and then sleeps, works alone, or keeps the team at work. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void work(void)
{
    for (volatile int step = 0; step < 20000; step++)
        ;
}

int main(int count, char **words)
{
    if (count != 3)
        return 2;
    int threads = atoi(words[1]);
#pragma omp parallel num_threads(threads)
    work();
    puts("ready");
    fflush(stdout);
    if (!strcmp(words[2], "idle"))
        pause();
    for (int has_team = !strcmp(words[2], "team");;) {
#pragma omp parallel num_threads(threads) if (has_team)
        work();
    }
}
