/* A library that runs a team while it is being loaded, and so while its leader holds the loader's lock. */
#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>

int threads_seen;

static __attribute__((constructor)) void work(void)
{
#pragma omp parallel num_threads(2) reduction(+ : threads_seen)
    {
        cpu_set_t mask;
        threads_seen += omp_get_max_threads() > 0 && !pthread_getaffinity_np(pthread_self(), sizeof mask, &mask)
                        && !pthread_setaffinity_np(pthread_self(), sizeof mask, &mask);
    }
}
