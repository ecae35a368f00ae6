/* A loop that shares its work among the team of whoever calls it, and opens no region itself. */
#include <omp.h>

long orphan_total;

void orphan_loop(void)
{
#pragma omp for schedule(runtime)
    for (long index = 0; index < 1000; index++)
        __atomic_add_fetch(&orphan_total, 1, __ATOMIC_RELAXED);
}
