/* Has no data race, which ThreadSanitizer can tell only if Archer shows it the barrier. */
#include <omp.h>
#include <stdio.h>

int main(void)
{
    int sent = 0, received = 0;
#pragma omp parallel num_threads(2)
    {
        if (omp_get_thread_num() == 0)
            sent = 7;
#pragma omp barrier
        if (omp_get_thread_num() == 1)
            received = sent;
    }
    return printf("%d\n", received) < 0;
}
