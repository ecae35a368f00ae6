/* A library whose constructor never returns from its team. Each thread's stack must hold `scratch`. */
#include <stdio.h>

__thread char scratch[200000] __attribute__((tls_model("initial-exec")));

static __attribute__((constructor)) void work(void)
{
#pragma omp parallel
    {
#pragma omp master
        {
            puts("ready");
            fflush(stdout);
        }
        for (;;) {
#pragma omp barrier
        }
    }
}
