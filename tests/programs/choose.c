/* choose CORES SIZE CPUS UNUSABLE_CPU...: prints the primary thread's CPU and the chosen ones, as cores.c gives.
 * CPUS is the primary thread's, or with commas, that of each thread. */
#include "cores.c"

#include <stdio.h>

int main(int count, char **words)
{
    static Mask pool, unusable, chosen;
    static TeamLocation team;
    read_cores(words[1]);
    for (const Core *core = cores; core < cores + core_count; core++)
        for (int at = core->start; at < core->end; at++)
            add_cpu(&pool, cpus[at]);
    for (int at = 4; at < count; at++)
        add_cpu(&unusable, atoi(words[at]));
    for (char *next = strchr(words[3], ',') ? words[3] : NULL; next;)
        team.cpus[team.count++] = (short)atoi(strsep(&next, ","));
    int size = atoi(words[2]);
    CoreRequest request = {smaller(size, core_count), &pool, &unusable, &team, atoi(words[3])};
    printf("%d", choose_cores(&request, &chosen));
    request.size = size;
    if (size > core_count)
        add_siblings_for(&request, &chosen);
    for (int cpu = NO_CPU; (cpu = next_cpu(&chosen, cpu)) != NO_CPU;)
        printf(" %d", cpu);
    return 0;
}
