/* Measures how long the teams' threads run, and how long they wait for a CPU, from /proc/self/task/TID/schedstat.
 * The watcher calls it about every 30 ms to tell whether a team is busy or crowded.
 *
 * A whole team waits for the member from whose CPU the watcher takes its time, so a reading must cost the same for
 * any team. Of a large one it takes a batch of threads, and the batch from last time again, which shows the
 * present. */
#include "schedstat.h"
#include "state.h"
#include "team.h"

#include <fcntl.h>

enum {
    BATCH = 6,
    BUSY_PERCENT = 25,  /* of its time that a member runs or waits, spinning included */
    LIGHT_PERCENT = 10, /* that one thread may wait. The kernel's own threads take far less. */
    /* Of one CPU's time, for each doubling of the team. docs/architecture.md has the model. */
    HEAVY_PERCENT = 35,
    MAX_TIMES_HEAVY = 3, /* so that no single reading decides */
};

typedef struct {
    pid_t thread; /* 0 in a free slot */
    int file;
    int64_t read_time, ran, waited; /* at the last reading. The time is 0 if there is none that counts. */
    int64_t own_work;               /* the watcher's CPU time until then */
    int64_t excess_delay;
} ThreadStats;

static WatchedThread threads[MAX_TEAM_THREADS];
static ThreadStats all_stats[MAX_TEAM_THREADS];
static int positions[MAX_TEAM_THREADS]; /* those that have a thread */
static int stats_count, thread_count, primary_count, waiter_count, batch_start;
static int64_t last_reading, total_delay;
static bool has_own_files;

/* With a table of descriptors to itself, the watcher takes none of the program's numbers and can keep its
 * files open. Otherwise it opens them for each reading. Where libc lacks the call, as before glibc 2.34, the
 * system's seccomp filters may not know it either, and kill for it. */
extern int close_range(unsigned first, unsigned last, int flags) __attribute__((weak));

static bool unshare_descriptors(void)
{
    enum { UNSHARE_FIRST = 2 };
    if (!writes_to_stderr())
        return close_range && !close_range(0, ~0u, UNSHARE_FIRST);
    if (!close_range || close_range(STDERR_FILENO + 1, ~0u, UNSHARE_FIRST))
        return false;
    close_file(STDIN_FILENO);
    close_file(STDOUT_FILENO);
    return true;
}

static void close_stats(ThreadStats *stats)
{
    close_file(stats->file);
    stats->file = -1;
}

/* The file has three numbers: the time on a CPU, the time in a queue for one, and the turns:
 * proc_pid_schedstat in the kernel's fs/proc/base.c. */
static bool read_stats(ThreadStats *stats)
{
    char text[80] = "/proc/self/task/", *rest;
    if (stats->file < 0)
        stats->file = open_file(strcat(strcat(text, to_decimal(stats->thread).text), "/schedstat"), O_RDONLY);
    ssize_t size = pread(stats->file, text, sizeof text - 1, 0);
    if (!has_own_files)
        close_stats(stats);
    text[size > 0 ? size : 0] = 0;
    stats->ran = strtoll(text, &rest, 10);
    stats->waited = strtoll(rest, &rest, 10);
    return strtoll(rest, NULL, 10) > 0;
}

bool open_schedstat(void)
{
    ThreadStats own = {.thread = own_thread_id(), .file = -1};
    has_own_files = unshare_descriptors();
    stats_count = 0;
    bool is_counted = read_stats(&own);
    close_stats(&own);
    return is_counted;
}

static int64_t larger(int64_t one, int64_t other)
{
    return one > other ? one : other;
}

static void list_threads(void)
{
    int count = list_team_threads(threads);
    while (stats_count < count)
        all_stats[stats_count++] = (ThreadStats){.file = -1};
    thread_count = primary_count = waiter_count = 0;
    for (int position = 0; position < count; position++) {
        if (all_stats[position].thread != threads[position].thread) {
            close_stats(&all_stats[position]);
            all_stats[position] = (ThreadStats){.thread = threads[position].thread, .file = -1};
        }
        if (threads[position].thread) {
            positions[thread_count++] = position;
            primary_count += position % 2;
            waiter_count += threads[position].can_give_way;
        }
    }
}

/* The waiting of the threads that were read both last time and now. */
typedef struct {
    int64_t sum, worst;
    int count;
} Sample;

static void read_thread(int position, int64_t now, int64_t own_work, SchedstatReading *reading, Sample *sample)
{
    ThreadStats *stats = &all_stats[position], before = *stats;
    stats->read_time = read_stats(stats) ? now : 0;
    stats->own_work = own_work;
    if (!before.read_time || !stats->read_time)
        return;
    int64_t elapsed = now - before.read_time, waited = stats->waited - before.waited;
    bool is_member = position % 2 == 0;
    reading->activity.observed += elapsed;
    reading->activity.ran += stats->ran - before.ran;
    reading->activity.waited += waited;
    if (is_member && 100 * (stats->ran - before.ran + waited) >= BUSY_PERCENT * elapsed) {
        reading->has_busy_member = true;
        note_busy_thread(position, stats->thread);
    }
    if (!threads[position].can_give_way)
        return;
    waited = larger(0, waited - (own_work - before.own_work)); /* It may have waited for the watcher. */
    stats->excess_delay = larger(0, stats->excess_delay + waited - elapsed * LIGHT_PERCENT / 100);
    reading->worst_delay = larger(reading->worst_delay, stats->excess_delay);
    if (before.read_time == last_reading)
        *sample = (Sample){sample->sum + waited, larger(sample->worst, waited), sample->count + 1};
}

/* The worst thread stands for itself alone, since one rival makes only one thread wait. */
static int64_t waiting_of_all(Sample sample)
{
    return sample.count < 2 ? sample.sum
                            : sample.worst + (sample.sum - sample.worst) * (waiter_count - 1) / (sample.count - 1);
}

static void add_to_team_delay(int64_t waiting, int64_t elapsed)
{
    int doublings = 1;
    while (1 << doublings < waiter_count)
        doublings++;
    int64_t growth = waiting * 100 / (HEAVY_PERCENT * doublings), most = MAX_TIMES_HEAVY * elapsed;
    total_delay = larger(0, total_delay + (growth < most ? growth : most) - elapsed);
}

SchedstatReading read_schedstat(void)
{
    SchedstatReading reading = {0};
    Sample sample = {0};
    list_threads();
    int64_t now = read_clock(CLOCK_MONOTONIC), own_work = read_clock(CLOCK_THREAD_CPUTIME_ID);
    for (int step = 0; step < thread_count && step < 2 * BATCH; step++)
        read_thread(positions[(batch_start + step) % thread_count], now, own_work, &reading, &sample);
    batch_start = thread_count ? (batch_start + BATCH) % thread_count : 0;
    add_to_team_delay(waiting_of_all(sample), now - last_reading);
    last_reading = now;
    reading.team_delay = total_delay;
    reading.activity.threads = thread_count;
    reading.activity.primaries = primary_count;
    return reading;
}

void reset_schedstat(int64_t team_delay)
{
    for (int position = 0; position < stats_count; position++)
        all_stats[position].read_time = all_stats[position].excess_delay = 0;
    read_schedstat();
    total_delay = team_delay;
}

int readings_for_all_threads(void)
{
    return thread_count <= 2 * BATCH ? 1 : thread_count / BATCH + 1;
}
