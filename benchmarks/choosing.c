/* choosing CORES: prints the seconds that a team of 8 takes to choose and lock its cores, beside 40 others. */
#include "cores.c"
#include "host_load.c"
#include "kernel.c"
#include "locks.c"

#include <stdio.h>

static Mask pool;

static void take_cores(const char *listed)
{
    static TeamLocation team;
    Mask unusable = {0}, chosen;
    read_cores(listed);
    add_pinned_cpus(&unusable);
    add_claimed_cpus(&unusable);
    choose_cores(&(CoreRequest){8, &pool, &unusable, &team, 0}, &chosen);
    add_siblings(&chosen);
    if (!lock_cpus(PINS, 0, &chosen))
        exit(1);
}

int main(int count, char **words)
{
    prepare_locks(getpid());
    for (int cpu = 0; cpu < 768; cpu++)
        add_cpu(&pool, cpu);
    for (int other = 0; other < 40; other++)
        take_cores(words[count - 1]);
    int64_t begun = read_clock(CLOCK_MONOTONIC);
    take_cores(words[count - 1]);
    printf("%g\n", (read_clock(CLOCK_MONOTONIC) - begun) / 1e9);
    return 0;
}
