/* Opens empty regions by turns straight in a libgomp, through its stubs, and through those of a second copy.
 * Prints seconds a region. Arguments: both copies, and how far two functions lie from one that gets no stub. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { REGIONS = 2000, ROUNDS = 300 };

typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_number)(void);
} Way;

static void body(void *way)
{
    ((Way *)way)->thread_number();
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double time_regions(Way *way)
{
    double begun = now();
    for (int count = 0; count < REGIONS; count++)
        way->parallel(body, way, 0, 0);
    return (now() - begun) / REGIONS;
}

int main(int argc, char **argv)
{
    void *host = dlopen(argv[1], RTLD_NOW), *guest = dlopen(argv[2], RTLD_NOW);
    char *landmark = dlsym(host, "GOMP_critical_start");
    static Way ways[3];
    ways[0] = (Way){(void *)(landmark + atol(argv[3])), (void *)(landmark + atol(argv[4]))};
    ways[1] = (Way){dlsym(host, "GOMP_parallel"), dlsym(host, "omp_get_thread_num")};
    ways[2] = (Way){dlsym(guest, "GOMP_parallel"), dlsym(guest, "omp_get_thread_num")};
    if (argc > 5) /* After this, every setting is compared at each region, as with numba or faiss. */
        ((void (*)(int))dlsym(guest, "omp_set_nested"))(0);
    time_regions(&ways[1]);
    for (int round = 0; round < ROUNDS; round++)
        for (int way = 0; way < 3; way++)
            printf(way < 2 ? "%g " : "%g\n", time_regions(&ways[way]));
    return ways[0].parallel == ways[1].parallel;
}
