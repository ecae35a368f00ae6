/* Obeys commands on its input, and answers each with a line. Between commands its team works, or is idle. */
#define _GNU_SOURCE
#include <dirent.h>
#include <omp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <threads.h>
#include <unistd.h>

enum { MOST_THREADS = 256 };
static pid_t threads[MOST_THREADS];
static int size;
static sem_t answers;

static int has_command(void)
{
    return poll(&(struct pollfd){0, POLLIN}, 1, 0);
}

static void work_briefly(void)
{
    for (double end = omp_get_wtime() + 0.0005; omp_get_wtime() < end;) {
#ifdef __x86_64__
        __builtin_ia32_pause(); /* An emulator then gets on with its other CPUs. */
#endif
    }
}

static void region(void)
{
#pragma omp parallel num_threads(size)
    {
        threads[omp_get_thread_num()] = gettid();
        work_briefly();
    }
}

static void one_long_region(void)
{
    int is_over = 0;
#pragma omp parallel num_threads(size)
    while (!is_over) {
        work_briefly();
#pragma omp barrier
#pragma omp single
        is_over = has_command();
    }
}

static void *request(void *unused)
{
#pragma omp parallel num_threads(2)
    __asm__ volatile("");
    return unused;
}

static int count_own_cpus(void *unused)
{
    cpu_set_t mask;
    sched_getaffinity(0, sizeof mask, &mask);
    return CPU_COUNT(&mask);
}

/* The last thread pins itself where it is, and says how many CPUs a thread of its own inherits. */
static int pin_by_hand(void)
{
    int inherited = 0;
#pragma omp parallel num_threads(size)
    if (omp_get_thread_num() == size - 1) {
        cpu_set_t one = {0};
        thrd_t helper;
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        thrd_create(&helper, count_own_cpus, NULL);
        thrd_join(helper, &inherited);
    }
    return inherited;
}

/* Each thread goes to one of these CPUs, past libc, and gets its mask back. */
static void scatter(char *cpus)
{
    int wanted[MOST_THREADS];
    for (int number = 0; number < size; number++)
        wanted[number] = (int)strtol(cpus, &cpus, 10);
#pragma omp parallel num_threads(size)
    {
        cpu_set_t before, one = {0};
        threads[omp_get_thread_num()] = gettid();
        sched_getaffinity(0, sizeof before, &before);
        CPU_SET(wanted[omp_get_thread_num()], &one);
        syscall(SYS_sched_setaffinity, 0, sizeof one, &one);
        syscall(SYS_sched_setaffinity, 0, sizeof before, &before);
    }
}

static void answer(int signal)
{
    sem_post(&answers);
}

static int signal_every_thread(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/task");
    signal(SIGUSR1, answer);
    for (struct dirent *entry; (entry = readdir(folder));)
        if (atoi(entry->d_name) && !tgkill(getpid(), atoi(entry->d_name), SIGUSR1))
            for (count++; sem_wait(&answers);)
                ;
    closedir(folder);
    return count;
}

/* There is room for its team, and for one more. */
static int start_at_the_limit(const char *what)
{
    thrd_t thread;
    if (setrlimit(RLIMIT_NPROC, &(struct rlimit){size + 1, size + 1}))
        return 0;
    if (!strcmp(what, "thread\n"))
        return thrd_create(&thread, count_own_cpus, NULL) == thrd_success;
    pid_t child = fork();
    if (!child)
        _exit(0);
    return child > 0 && wait(NULL) == child;
}

int main(int argc, char **argv)
{
    char line[4096], *rest;
    size = argc > 1 ? atoi(argv[1]) : omp_get_max_threads();
    sem_init(&answers, 0, 0);
    setbuf(stdin, NULL);
    setlinebuf(stdout);
    while (fgets(rest = line, sizeof line, stdin)) {
        const char *verb = strsep(&rest, " \n");
        if (!strcmp(verb, "requests")) {
            for (pthread_t thread, left = atoi(rest); left--; pthread_join(thread, NULL))
                pthread_create(&thread, NULL, request, NULL);
        } else if (!strcmp(verb, "pin")) {
            printf("%d", pin_by_hand());
        } else if (!strcmp(verb, "signal")) {
            printf("%d", signal_every_thread());
        } else if (!strcmp(verb, "user")) {
            printf("%d", setuid(atoi(rest)));
        } else if (!strcmp(verb, "start")) {
            printf("%d", start_at_the_limit(rest));
        } else if (strcmp(verb, "idle")) {
            size = !strcmp(verb, "work") && atoi(rest) ? atoi(rest) : size;
            strcmp(verb, "scatter") ? region() : scatter(rest);
            for (int number = 0; number < size; number++)
                printf("%d ", threads[number]);
        }
        puts("");
        if (!strcmp(verb, "barriers"))
            one_long_region();
        while ((!strcmp(verb, "work") || !strcmp(verb, "scatter")) && !has_command())
            region();
    }
    return 0;
}
