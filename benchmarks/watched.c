/* watched THREADS work|idle: starts a team, and then keeps it at work or sleeps. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void region(int threads)
{
#pragma omp parallel num_threads(threads)
    for (volatile int step = 0; step < 20000; step++)
        ;
}

int main(int count, char **words)
{
    if (count != 3)
        return 2;
    region(atoi(words[1]));
    puts("ready");
    fflush(stdout);
    while (!strcmp(words[2], "work"))
        region(atoi(words[1]));
    return pause();
}
