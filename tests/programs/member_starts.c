/* member_starts LIBRARY: the last member of a team asks for the number of CPUs, starts a C11 thread, and is the
 * first to use the library's runtime. None of the three may see only that member's CPU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <threads.h>

static int count_cpus(void *unused)
{
    cpu_set_t mask;
    (void)unused;
    sched_getaffinity(0, sizeof mask, &mask);
    return CPU_COUNT(&mask);
}

int main(int count, char **words)
{
#pragma omp parallel
    if (omp_get_thread_num() == omp_get_num_threads() - 1) {
        thrd_t thread;
        int cpus, processors = omp_get_num_procs();
        thrd_create(&thread, count_cpus, NULL);
        thrd_join(thread, &cpus);
        int (*team_size)(void) = dlsym(dlopen(words[count - 1], RTLD_NOW), "team_size");
        printf("%d %d %d\n", processors, cpus, team_size());
    }
}
