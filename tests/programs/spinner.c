/* Keeps one CPU busy, with no OpenMP. */
#include <unistd.h>

int main(void)
{
    for (volatile int forever = write(1, "ready\n", 6) > 0; forever;) {
#ifdef __x86_64__
        __builtin_ia32_pause(); /* team.c says why */
#endif
    }
    return 1;
}
