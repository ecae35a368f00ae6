/* Opens empty regions by turns through the preloads and straight in libgomp; prints seconds a region. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <omp.h>
#include <stdio.h>

typedef void Parallel(void (*)(void *), void *, unsigned, unsigned);
Parallel GOMP_parallel;

static void body(void *unused)
{
    (void)unused;
}

static double time_regions(Parallel *open_region)
{
    double begun = omp_get_wtime();
    for (int count = 0; count < 2000; count++)
        open_region(body, NULL, 0, 0);
    return (omp_get_wtime() - begun) / 2000;
}

int main(void)
{
    Dl_info runtime;
    dladdr(dlsym(RTLD_DEFAULT, "GOMP_barrier"), &runtime);
    Parallel *direct = dlsym(dlopen(runtime.dli_fname, RTLD_LAZY), "GOMP_parallel");
    if (direct == GOMP_parallel)
        return 1; /* The regions library is not there. */
    for (int round = 0; round < 300; round++) {
        double through = time_regions(GOMP_parallel);
        printf("%g %g\n", through, time_regions(direct));
    }
    return 0;
}
