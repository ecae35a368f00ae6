/* Allocates as its arguments say, one after another. Then it prints the page faults of the last of them, and its
 * resident and peak memory in kilobytes. Sizes are in kilobytes too. */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static long size, blocks, steps, forks_memory;
static char *held[1 << 20];
static int held_count;
static sem_t has_worked;

/* It writes to one page in each `stride`. The size also chooses the call. */
static char *new_block(long stride)
{
    void *block = NULL;
    if (size % 4 < 2 ? !(block = malloc(size << 10)) : posix_memalign(&block, 64, size << 10))
        exit(3);
    for (long at = 0; at < size << 10; at += stride * 4096)
        ((volatile char *)block)[at] = 1;
    *(char **)block = block;
    return block;
}

static void end_block(char *block)
{
    if (*(char **)block != block)
        exit(4);
    free(block);
}

static void take_steps(long stride)
{
    for (int step = 0; step < steps; step++) {
        char *temporaries[blocks];
        for (int at = 0; at < blocks; at++)
            temporaries[at] = new_block(stride);
        for (int at = 0; at < blocks; at++)
            end_block(temporaries[size % 2 ? blocks - 1 - at : at]);
    }
}

static long kilobytes(const char *field)
{
    char text[8192] = {0};
    FILE *status = fopen("/proc/self/status", "r");
    if (!fread(text, 1, sizeof text - 1, status) || fclose(status))
        exit(5);
    return atol(strstr(text, field) + strlen(field));
}

static void *work_and_stay(void *unused)
{
    take_steps(1);
    sem_post(&has_worked);
    pause();
    return unused;
}

/* The fork stays until this process ends. */
static void work_in_fork(void)
{
    int answer[2], life[2];
    long memory;
    if (pipe(answer) || pipe(life))
        exit(6);
    if (!fork()) {
        close(life[1]);
        take_steps(1);
        memory = kilobytes("RssAnon:");
        _exit(write(answer[1], &memory, sizeof memory) < 0 || read(life[0], &memory, 1));
    }
    if (read(answer[0], &memory, sizeof memory) != sizeof memory)
        exit(7);
    forks_memory += memory;
}

static void obey(const char *verb)
{
    if (!strcmp(verb, "steps") || !strcmp(verb, "sparse-steps")) {
        take_steps(strcmp(verb, "steps") ? 256 : 1);
    } else if (!strcmp(verb, "hold") || !strcmp(verb, "hold-sparse")) {
        for (int at = 0; at < blocks; at++)
            held[held_count++] = new_block(strcmp(verb, "hold") ? 256 : 1);
    } else if (!strcmp(verb, "release")) {
        for (int at = 0; at < held_count; at++)
            end_block(held[at]);
        held_count = 0;
    } else if (!strcmp(verb, "map")) {
        mmap(NULL, size << 10, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    } else if (!strcmp(verb, "thread")) {
        pthread_create(&(pthread_t){0}, NULL, work_and_stay, NULL);
        sem_wait(&has_worked);
    } else if (!strcmp(verb, "fork")) {
        work_in_fork();
    } else if (!strcmp(verb, "ready")) {
        puts("ready");
        fflush(stdout);
    } else if (!strcmp(verb, "mallopt")) {
        mallopt(M_ARENA_MAX, 4);
    } else {
        exit(2);
    }
}

int main(int count, char **words)
{
    struct rusage before, after;
    sem_init(&has_worked, 0, 0);
    for (int at = 1; at < count; at++) {
        char verb[20];
        sscanf(words[at], "%19s %ld %ld %ld", verb, &size, &blocks, &steps);
        getrusage(RUSAGE_SELF, &before);
        obey(verb);
        getrusage(RUSAGE_SELF, &after);
    }
    printf("%ld %ld %ld\n", after.ru_minflt - before.ru_minflt, kilobytes("VmRSS:") + forks_memory,
           kilobytes("VmHWM:") + forks_memory);
    return 0;
}
