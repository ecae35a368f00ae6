/* Puts the calling thread on a team member's CPU, opens one kind of region, and prints how often its
 * mask was set meanwhile. Going home sets it twice, there and back. */
#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern __thread int moves, pretended_cpu; /* in move_counter.c */
static cpu_set_t whole;
extern int first_cpu;
static int second_cpu;
static volatile long sink;
void GOMP_parallel_start(void (*)(void *), void *, unsigned), GOMP_parallel_end(void);

static void body(void *unused) { sink = !unused; }

static void plain(void)
{
#pragma omp parallel
    sink = 1;
}

#define LOOP(name, pragma)                                                                      \
    static void name(void) { _Pragma(pragma) for (int index = 0; index < 64; index++) sink = index; }
LOOP(dynamic, "omp parallel for schedule(dynamic)")
LOOP(monotonic_dynamic, "omp parallel for schedule(monotonic: dynamic)")
LOOP(guided, "omp parallel for schedule(guided)")
LOOP(monotonic_guided, "omp parallel for schedule(monotonic: guided)")
LOOP(runtime, "omp parallel for schedule(runtime)")
LOOP(monotonic_runtime, "omp parallel for schedule(monotonic: runtime)")
LOOP(nonmonotonic_runtime, "omp parallel for schedule(nonmonotonic: runtime)")
LOOP(alone, "omp parallel for num_threads(1)")

static void sections(void)
{
#pragma omp parallel sections
    {
        sink = 1;
#pragma omp section
        sink = 2;
    }
}

static void old_style(void)
{
    GOMP_parallel_start(body, NULL, 0);
    GOMP_parallel_end();
}

static void nested(void)
{
#pragma omp parallel
    plain();
}

static void own_mask(void)
{
    CPU_ZERO(&whole);
    CPU_SET(second_cpu, &whole);
    sched_setaffinity(0, sizeof whole, &whole);
    plain();
}

static int measure(void (*region)(void))
{
    cpu_set_t after;
    pretended_cpu = second_cpu;
    moves = 0;
    region();
    sched_getaffinity(0, sizeof after, &after);
    return CPU_EQUAL(&after, &whole) ? moves : -1;
}

static void *in_thread(void *result)
{
    *(int *)result = measure(plain);
    return NULL;
}

int main(void)
{
    int result;
    pthread_t thread;
    sched_getaffinity(0, sizeof whole, &whole);
    for (int cpu = CPU_SETSIZE; cpu--;)
        if (CPU_ISSET(cpu, &whole))
            second_cpu = first_cpu, first_cpu = cpu;
    if (!fork()) {
        sched_getaffinity(0, sizeof whole, &whole); /* A fork has the SMT siblings too. */
        omp_set_num_threads(2);
        _exit(measure(plain));
    }
    wait(&result);
    printf("{\"forked\": %d", WEXITSTATUS(result));
    plain();
    pthread_create(&thread, NULL, in_thread, &result);
    pthread_join(thread, NULL);
    printf(", \"other_thread\": %d", result);
#define TRY(name) printf(", \"" #name "\": %d", measure(name))
    TRY(plain), TRY(dynamic), TRY(monotonic_dynamic), TRY(guided), TRY(monotonic_guided), TRY(runtime);
    TRY(monotonic_runtime), TRY(nonmonotonic_runtime), TRY(sections), TRY(old_style), TRY(nested);
    TRY(alone), TRY(own_mask);
    puts("}");
    return 0;
}
