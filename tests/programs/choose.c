/* choose CORES SIZE LEADERS_CPU UNUSABLE_CPU...: prints the leader's CPU and the chosen ones, as cores.c gives. */
#include "cores.c"
#include "kernel.c"

#include <stdio.h>

int main(int count, char **words)
{
    static Mask pool, unusable, own, chosen;
    read_cores(words[1]);
    for (const Core *core = cores; core < cores + core_count; core++)
        add_cpu(&pool, cpus[core->start]);
    for (int at = 4; at < count; at++)
        add_cpu(&unusable, atoi(words[at]));
    printf("%d", choose_cores(&(Request){atoi(words[2]), &pool, &unusable, &own, atoi(words[3])}, &chosen));
    for (int cpu = NO_CPU; (cpu = next_cpu(&chosen, cpu)) != NO_CPU;)
        printf(" %d", cpu);
    return 0;
}
