/* Opens nested teams again and again, and prints the masks of each nest's threads on one line. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    enum { NESTS = 30, MOST_THREADS = 1024 };
    for (int nest = 0; nest < NESTS; nest++) {
        pid_t threads[MOST_THREADS];
        int arrived = 0, has_printed = 0;
#pragma omp parallel
        {
            int teams = omp_get_num_threads();
#pragma omp parallel
            {
                int total = teams * omp_get_num_threads(), is_last;
#pragma omp critical
                {
                    threads[arrived++] = gettid();
                    is_last = arrived == total;
                }
                for (int index = 0; is_last && index < total; index++) {
                    cpu_set_t mask;
                    int cpu = 0;
                    sched_getaffinity(threads[index], sizeof mask, &mask);
                    while (!CPU_ISSET(cpu, &mask))
                        cpu++;
                    printf(CPU_COUNT(&mask) == 1 ? "%d " : "floats ", cpu);
                }
                if (is_last)
                    __atomic_store_n(&has_printed, puts(""), __ATOMIC_RELEASE);
                while (!__atomic_load_n(&has_printed, __ATOMIC_ACQUIRE))
                    usleep(200);
            }
        }
    }
}
