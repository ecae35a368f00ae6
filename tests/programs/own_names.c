/* An ISO C program, or its library, whose own functions have names that POSIX uses too. */
#include <stdio.h>
#include <stdlib.h>

#define OWN(name)                                                                                             \
    void name(void)                                                                                           \
    {                                                                                                         \
        puts("somebody has called " #name);                                                                   \
    }

OWN(stat)
OWN(access)
OWN(fcntl)
OWN(lseek)
OWN(pread)
OWN(mmap)
OWN(munmap)
OWN(madvise)
OWN(getppid)
OWN(getsid)

int work(void)
{
    long sum = 0;
    for (int round = 0; round < 200; round++)
#pragma omp parallel for num_threads(2) reduction(+ : sum)
        for (int step = 0; step < 200000; step++)
            sum += step % 3;
    return printf("%ld %d\n", sum, system("true")) < 0;
}

#ifndef AS_LIBRARY
int main(void)
{
    return work();
}
#endif
