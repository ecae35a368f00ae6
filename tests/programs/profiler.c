/* Wraps what profilers wrap, and says at the end how many regions it has seen. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

static int regions, threads;

void GOMP_parallel(void (*body)(void *), void *data, unsigned size, unsigned flags)
{
    regions++;
    ((__typeof__(GOMP_parallel) *)dlsym(RTLD_NEXT, "GOMP_parallel"))(body, data, size, flags);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument)
{
    int error =
        ((__typeof__(pthread_create) *)dlsym(RTLD_NEXT, "pthread_create"))(thread, attributes, body, argument);
    threads += !error;
    return error;
}

static __attribute__((destructor)) void report(void)
{
    if (regions)
        fprintf(stderr, "%d regions\n", regions);
}
