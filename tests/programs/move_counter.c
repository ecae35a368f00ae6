/* A preload for regions.c. It counts how often a thread sets its own mask while it pretends to be on some CPU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

__thread int moves, pretended_cpu = -1;

int first_cpu;

/* Pretending keeps the scheduler's whims out of the test. */
int sched_getcpu(void)
{
    return pretended_cpu >= 0 ? pretended_cpu : first_cpu;
}

long syscall(long number, ...)
{
    va_list list;
    va_start(list, number);
    long a = va_arg(list, long), b = va_arg(list, long), c = va_arg(list, long), d = va_arg(list, long);
    long e = va_arg(list, long), f = va_arg(list, long);
    va_end(list);
    if (number == SYS_sched_setaffinity && !(pid_t)a && pretended_cpu >= 0 && ++moves == 2)
        pretended_cpu = -1;
    return ((__typeof__(syscall) *)dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
}
