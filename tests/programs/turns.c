/* A library that takes turns with copies of itself, each of which is linked to another libgomp. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void GOMP_parallel_start(void (*)(void *), void *, unsigned), GOMP_parallel_end(void);
int omp_get_thread_num_(void), omp_get_num_threads_(void); /* Fortran's names */

enum { MOST_THREADS = 256, STEPS = 1000 };
int thread_ids[MOST_THREADS], masks[MOST_THREADS];
static int team_size, steps_done;

static void note_thread(void)
{
    cpu_set_t mask;
    sched_getaffinity(0, sizeof mask, &mask);
    memcpy(&masks[omp_get_thread_num()], &mask, sizeof *masks);
    thread_ids[omp_get_thread_num()] = (int)syscall(SYS_gettid);
    __atomic_store_n(&team_size, omp_get_num_threads(), __ATOMIC_RELAXED);
}

/* The first steps wait for each other, so that every thread of a dynamic loop takes one. */
static void step(void)
{
    note_thread();
    __atomic_add_fetch(&steps_done, 1, __ATOMIC_RELAXED);
    for (int number = 0; number < omp_get_num_threads(); number++)
        while (!__atomic_load_n(&thread_ids[number], __ATOMIC_RELAXED))
            sched_yield();
}

static void old_body(void *unused)
{
    if (omp_get_thread_num_() == omp_get_thread_num() && omp_get_num_threads_() == omp_get_num_threads())
        note_thread();
}

/* Each opens one kind of region with the default count, and gives its size, or 0 if a step was lost or repeated. */
#define WAY(name, steps, ...)                                                                                 \
    int name(void)                                                                                            \
    {                                                                                                         \
        memset(thread_ids, 0, sizeof thread_ids);                                                             \
        steps_done = 0;                                                                                       \
        __VA_ARGS__;                                                                                          \
        return steps_done == steps ? team_size : 0;                                                           \
    }
#define LOOP(name, pragma) WAY(name, STEPS, _Pragma(pragma) for (int index = 0; index < STEPS; index++) step())

WAY(plain, 0, _Pragma("omp parallel") note_thread())
WAY(old_style, 0, GOMP_parallel_start(old_body, NULL, 0), old_body(NULL), GOMP_parallel_end())
WAY(sections, 2, _Pragma("omp parallel sections num_threads(2)") { step(); _Pragma("omp section") step(); })
LOOP(dynamic, "omp parallel for schedule(monotonic: dynamic)")
LOOP(nonmonotonic_dynamic, "omp parallel for schedule(dynamic)")
LOOP(guided, "omp parallel for schedule(guided)")
#ifndef OLD
LOOP(runtime, "omp parallel for schedule(runtime)")
WAY(task_reduction, STEPS, int sum = 0; _Pragma("omp parallel reduction(task, +: sum)") {
    note_thread();
    _Pragma("omp single") for (int index = 0; index < STEPS; index++) _Pragma("omp task in_reduction(+: sum)") sum++;
} steps_done = sum)
#endif
/* These tasks run in the region's last barrier, after its body has returned. */
WAY(late_tasks, STEPS, _Pragma("omp parallel") {
    note_thread();
    _Pragma("omp master") for (int index = 0; index < STEPS; index++) _Pragma("omp task")
        __atomic_add_fetch(&steps_done, thread_ids[omp_get_thread_num()] == syscall(SYS_gettid), __ATOMIC_RELAXED);
})

void set_count(int count) { omp_set_num_threads(count); }
void set_schedule(int chunk) { omp_set_schedule(omp_sched_guided, chunk); }
void set_nested(int is_on) { omp_set_nested(is_on); }
void pause_threads(void)
{
#ifndef OLD
    omp_pause_resource_all(omp_pause_soft);
#endif
}

/* All that the calling thread is told of its team and its settings, as one number. */
long view(void)
{
    omp_sched_t kind;
    int chunk;
    omp_get_schedule(&kind, &chunk);
    long facts[] = {omp_get_thread_num(), omp_get_num_threads(), omp_in_parallel(), omp_get_level(),
                    omp_get_max_threads(), omp_get_nested(),     kind & 7,          chunk};
    long digest = 0;
    for (size_t index = 0; index < sizeof facts / sizeof *facts; index++)
        digest = digest * 31 + facts[index];
    return digest;
}

/* For another library's region. Alone, its loop is not shared with that team, and its lock is its own. */
long visit(void)
{
    long sum = view();
#pragma omp for schedule(dynamic)
    for (int index = 0; index < 10; index++)
        sum += index;
#pragma omp critical
    sum++;
#pragma omp parallel reduction(+ : sum)
    sum += view();
    return sum;
}

long call_in_region(long (*other)(void))
{
    long sum = 0;
#pragma omp parallel reduction(+ : sum)
    {
#pragma omp critical
        sum += other();
        sum += view();
    }
    return sum;
}

/* A count that is set inside a region ends with it. */
long nest(void)
{
    long sum = 0;
#pragma omp parallel reduction(+ : sum)
    {
        omp_set_num_threads(2);
#pragma omp parallel reduction(+ : sum)
        sum += view();
    }
    return sum + view();
}

static long kept;
#pragma omp threadprivate(kept)

/* Each thread finds what it left, for as long as this library's own teams keep their size. */
long accumulate(int is_new_size)
{
    long sum = 0;
#pragma omp parallel reduction(+ : sum)
    {
        kept = (is_new_size ? 0 : kept) + omp_get_thread_num() + 1;
        sum += kept * (omp_get_thread_num() + 1);
    }
    return sum;
}

__attribute__((noinline)) static int use_stack(void)
{
    volatile char large[20 << 20];
    memset((char *)large, 1, sizeof large);
    return large[5];
}

int deep(void)
{
    int count = 0;
#pragma omp parallel num_threads(2) reduction(+ : count)
    count += omp_get_thread_num() && use_stack();
    return count;
}

#ifdef OFFLOADS
int in_teams(void)
{
    int sum = 0;
#pragma omp teams num_teams(3) reduction(+ : sum)
#pragma omp parallel num_threads(2) reduction(+ : sum)
    sum += omp_get_team_num();
    return sum;
}
#endif
