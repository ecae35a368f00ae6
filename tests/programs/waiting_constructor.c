/* While the loader's lock is held, its constructor waits for a thread that opens the first region. */
#include <pthread.h>

int threads_seen;

static void *open_region(void *unused)
{
#pragma omp parallel num_threads(2) reduction(+ : threads_seen)
    threads_seen++;
    return unused;
}

static __attribute__((constructor)) void wait_for_region(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, open_region, NULL);
    pthread_join(thread, NULL);
}
