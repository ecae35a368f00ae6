/* A whole team waits for the member from whose CPU the watcher takes its time, so a reading costs the same for any
 * team. Of a large one it takes a batch of threads, and the batch from last time again, which shows the present. */
#include "delays.h"
#include "state.h"
#include "team.h"

#include <fcntl.h>

enum {
    BATCH = 6,
    BUSY_PERCENT = 25,  /* of its time that a member runs or waits, spinning included */
    LIGHT_PERCENT = 10, /* that one thread may wait. The kernel's own threads take far less. */
    /* Of one CPU's time, for each doubling of the team. docs/crowding.md has the model. */
    HEAVY_PERCENT = 35,
    MOST_TIMES_HEAVY = 3, /* so that no single reading decides */
};

typedef struct {
    pid_t thread; /* 0 in a free slot */
    int file;
    int64_t read_time, ran, waited; /* at the last reading. The time is 0 if there is none that counts. */
    int64_t own_work;               /* the watcher's CPU time until then */
    int64_t backlog;
} Gauge;

static Watched threads[MOST_TEAM_THREADS];
static Gauge gauges[MOST_TEAM_THREADS];
static int positions[MOST_TEAM_THREADS]; /* those that have a thread */
static int gauge_count, thread_count, leader_count, waiter_count, batch_start;
static int64_t last_reading, heavy_backlog;
static bool has_own_files;

/* With a table of descriptors to itself, the watcher takes none of the program's numbers and can keep its
 * files open. Otherwise it opens them for each reading. Where libc lacks the call, as before glibc 2.34, the
 * system's seccomp filters may not know it either, and kill for it. */
extern int close_range(unsigned first, unsigned last, int flags) __attribute__((weak));

static bool take_own_files(void)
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

static void close_gauge(Gauge *gauge)
{
    close_file(gauge->file);
    gauge->file = -1;
}

/* The file has three numbers: the time on a CPU, the time in a queue for one, and the turns:
 * proc_pid_schedstat in the kernel's fs/proc/base.c. */
static bool read_gauge(Gauge *gauge)
{
    char text[80] = "/proc/self/task/", *rest;
    if (gauge->file < 0)
        gauge->file = open_file(strcat(strcat(text, decimal(gauge->thread).text), "/schedstat"), O_RDONLY);
    ssize_t size = pread(gauge->file, text, sizeof text - 1, 0);
    if (!has_own_files)
        close_gauge(gauge);
    text[size > 0 ? size : 0] = 0;
    gauge->ran = strtoll(text, &rest, 10);
    gauge->waited = strtoll(rest, &rest, 10);
    return strtoll(rest, NULL, 10) > 0;
}

bool open_delays(void)
{
    Gauge own = {.thread = this_thread(), .file = -1};
    has_own_files = take_own_files();
    gauge_count = 0;
    bool is_counted = read_gauge(&own);
    close_gauge(&own);
    return is_counted;
}

static int64_t larger(int64_t one, int64_t other)
{
    return one > other ? one : other;
}

static void list_threads(void)
{
    int count = list_team_threads(threads);
    while (gauge_count < count)
        gauges[gauge_count++] = (Gauge){.file = -1};
    thread_count = leader_count = waiter_count = 0;
    for (int position = 0; position < count; position++) {
        if (gauges[position].thread != threads[position].thread) {
            close_gauge(&gauges[position]);
            gauges[position] = (Gauge){.thread = threads[position].thread, .file = -1};
        }
        if (threads[position].thread) {
            positions[thread_count++] = position;
            leader_count += position % 2;
            waiter_count += threads[position].can_give_way;
        }
    }
}

/* The waiting of the threads that were read both last time and now. */
typedef struct {
    int64_t sum, worst;
    int count;
} Sample;

static void read_thread(int position, int64_t now, int64_t own_work, Delays *delays, Sample *sample)
{
    Gauge *gauge = &gauges[position], before = *gauge;
    gauge->read_time = read_gauge(gauge) ? now : 0;
    gauge->own_work = own_work;
    if (!before.read_time || !gauge->read_time)
        return;
    int64_t elapsed = now - before.read_time, waited = gauge->waited - before.waited;
    bool is_member = position % 2 == 0;
    delays->activity.observed += elapsed;
    delays->activity.ran += gauge->ran - before.ran;
    delays->activity.waited += waited;
    if (is_member && 100 * (gauge->ran - before.ran + waited) >= BUSY_PERCENT * elapsed) {
        delays->has_busy_member = true;
        note_busy_thread(position, gauge->thread);
    }
    if (!threads[position].can_give_way)
        return;
    waited = larger(0, waited - (own_work - before.own_work)); /* It may have waited for the watcher. */
    gauge->backlog = larger(0, gauge->backlog + waited - elapsed * LIGHT_PERCENT / 100);
    delays->light = larger(delays->light, gauge->backlog);
    if (before.read_time == last_reading)
        *sample = (Sample){sample->sum + waited, larger(sample->worst, waited), sample->count + 1};
}

/* The worst thread stands for itself alone, since one rival makes only one thread wait. */
static int64_t waiting_of_all(Sample sample)
{
    return sample.count < 2 ? sample.sum
                            : sample.worst + (sample.sum - sample.worst) * (waiter_count - 1) / (sample.count - 1);
}

static void add_to_heavy_backlog(int64_t waiting, int64_t elapsed)
{
    int doublings = 1;
    while (1 << doublings < waiter_count)
        doublings++;
    int64_t growth = waiting * 100 / (HEAVY_PERCENT * doublings), most = MOST_TIMES_HEAVY * elapsed;
    heavy_backlog = larger(0, heavy_backlog + (growth < most ? growth : most) - elapsed);
}

Delays read_delays(void)
{
    Delays delays = {0};
    Sample sample = {0};
    list_threads();
    int64_t now = time_on(CLOCK_MONOTONIC), own_work = time_on(CLOCK_THREAD_CPUTIME_ID);
    for (int step = 0; step < thread_count && step < 2 * BATCH; step++)
        read_thread(positions[(batch_start + step) % thread_count], now, own_work, &delays, &sample);
    batch_start = thread_count ? (batch_start + BATCH) % thread_count : 0;
    add_to_heavy_backlog(waiting_of_all(sample), now - last_reading);
    last_reading = now;
    delays.heavy = heavy_backlog;
    delays.activity.threads = thread_count;
    delays.activity.leaders = leader_count;
    return delays;
}

void restart_delays(int64_t heavy)
{
    for (int position = 0; position < gauge_count; position++)
        gauges[position].read_time = gauges[position].backlog = 0;
    read_delays();
    heavy_backlog = heavy;
}

int readings_for_all_threads(void)
{
    return thread_count <= 2 * BATCH ? 1 : thread_count / BATCH + 1;
}
