/* OpenMP work for the tests, built once for each runtime. */
#define _GNU_SOURCE
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MOST_THREADS = 1024, LONGEST_MASK = 4096 };

static void read_mask(char *mask)
{
    char line[LONGEST_MASK];
    FILE *status = fopen("/proc/thread-self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "Cpus_allowed_list: %4000s", mask);
    fclose(status);
}

/* The kernel's mask for each thread of a team, in thread order, with spaces between. */
const char *team_masks(void)
{
    static char(*masks)[LONGEST_MASK], *joined; /* Arrays would pass the limit on locked memory. */
    if (!masks) {
        masks = calloc(MOST_THREADS, LONGEST_MASK);
        joined = calloc(MOST_THREADS, LONGEST_MASK);
    }
    int size = 0;
#pragma omp parallel
    {
        read_mask(masks[omp_get_thread_num()]);
#pragma omp master
        size = omp_get_num_threads();
    }
    char *end = joined;
    for (int thread = 0; thread < size; thread++)
        end += sprintf(end, thread ? " %s" : "%s", masks[thread]);
    return joined;
}

/* Gives `count`, unless the loop's calls split between two runtimes. */
long team_count(long count)
{
    long total = 0;
#pragma omp parallel reduction(+ : total) num_threads(2)
#pragma omp for schedule(runtime)
    for (long index = 0; index < count; index++)
        total++;
    return total;
}

static void relax(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause(); /* An emulator then gets on with its other CPUs. */
#endif
}

/* Keeps a team of `threads`, or of the default size, busy for ever. */
void team_spin(int threads)
{
#pragma omp parallel num_threads(threads ? threads : omp_get_max_threads())
    {
#pragma omp barrier
#pragma omp master
        if (write(1, "ready\n", 6) < 0)
            exit(1);
        for (volatile int forever = 1; forever;)
            relax();
    }
}

enum { WAITS = 12 };

#ifdef __x86_64__
/* In an emulator each pause can give another CPU milliseconds. A leader that worked alone for a hundred of them
 * would rightly pass for uncrowded. */
enum { TURNS_A_READING = 4 };
#else
enum { TURNS_A_READING = 100 }; /* A turn without a pause is far shorter than a reading of the clock. */
#endif

/* Lasts a small part of libgomp's usual spin on any processor, and about a millisecond in an emulator. */
static void work_briefly(void)
{
    double end = omp_get_wtime() + 0.001;
    for (volatile int turn = 1; turn <= 10000 && (turn % TURNS_A_READING || omp_get_wtime() < end); turn++)
        relax();
}

/* Keeps a team of the default size busy for ever, in short regions. */
void team_repeat(void)
{
    for (int is_first = 1;; is_first = 0) {
#pragma omp parallel
        work_briefly();
        if (is_first && write(1, "ready\n", 6) < 0)
            exit(1);
    }
}

static void note_sleeps(long *sleeps)
{
    struct rusage usage;
    if (omp_get_thread_num() == omp_get_num_threads() - 1 && !getrusage(RUSAGE_THREAD, &usage))
        *sleeps = usage.ru_nvcsw;
}

static void work_in_inner_region(void)
{
#pragma omp parallel
    work_briefly();
}

/* Whether the team's last thread sleeps in most of its waits for a region that does `work`. */
static int sleeps_between(void (*work)(void))
{
    long sleeps[WAITS + 1];
    for (int wait = 0; wait <= WAITS; wait++) {
        work_briefly();
#pragma omp parallel
        {
            note_sleeps(&sleeps[wait]);
            work();
        }
    }
    return sleeps[WAITS] - sleeps[0] > WAITS / 2;
}

int team_sleeps(void)
{
    return sleeps_between(work_briefly);
}

int team_sleeps_around_inner_regions(void)
{
    return sleeps_between(work_in_inner_region);
}

/* Tells the same, again and again, of the barriers in one region that never ends. */
void team_sleeps_at_barriers(void (*tell)(int))
{
    long sleeps[WAITS + 1];
#pragma omp parallel
    for (volatile int forever = 1; forever;) {
        for (int wait = 0; wait <= WAITS; wait++) {
            note_sleeps(&sleeps[wait]);
            work_briefly();
#pragma omp master
            work_briefly();
#pragma omp barrier
        }
#pragma omp master
        tell(sleeps[WAITS] - sleeps[0] > WAITS / 2);
#pragma omp barrier
    }
}

/* Pins a team as vLLM once did, by affinity calls and with no variable. */
void team_pin(int threads, const int *cpus)
{
#pragma omp parallel num_threads(threads)
    {
        unsigned long mask[128] = {0};
        int cpu = cpus[omp_get_thread_num()], bits = 8 * sizeof *mask;
        mask[cpu / bits] = 1UL << cpu % bits;
        syscall(SYS_sched_setaffinity, 0, sizeof mask, mask);
    }
}

/* A sum whose rounding depends on the team's size, and whose value is wrong if a thread's part is lost. */
double team_sum(void)
{
    double sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(runtime)
    for (int index = 1; index <= 2000; index++)
        sum += 1.0 / index;
    return sum;
}

/* Has the last thread of a team call `action` inside the region. */
void team_call(void (*action)(void))
{
#pragma omp parallel
    if (omp_get_thread_num() == omp_get_num_threads() - 1)
        action();
}

int team_size(void)
{
    return omp_get_max_threads();
}

void team_resize(int threads)
{
    omp_set_num_threads(threads);
}

/* Changes the settings that a fork must keep, and gives them as they were before, one digit each. */
int team_swap_settings(void)
{
    omp_sched_t kind;
    int chunk;
    omp_get_schedule(&kind, &chunk);
    int before = ((kind & 7) * 10 + chunk) * 10 + omp_get_max_active_levels() % 10;
    omp_set_schedule(omp_sched_guided, 7);
    omp_set_max_active_levels(3);
    return before;
}
