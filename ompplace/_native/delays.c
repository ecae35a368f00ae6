#include "delays.h"
#include "team.h"

#include <fcntl.h>

/* The percentages of its time for which a thread may wait. The kernel's own threads take far less than the
 * first. A rival that wants a whole CPU takes half, and below about 40, spinning was faster than sleeping. */
enum { LIGHT_PERCENT = 10, HEAVY_PERCENT = 35 };

typedef struct {
    pid_t thread; /* 0 in a free slot */
    int file;
    int64_t waited;
    Backlog backlog;
} Gauge;

static Gauge gauges[MOST_TEAM_THREADS];
static int gauge_count;
static int64_t last_reading;
static bool has_own_files;

/* With a table of descriptors to itself, the watcher takes none of the program's numbers and can keep its
 * files open. Otherwise it opens them for each reading. Where libc lacks the call, as before glibc 2.34, the
 * system's seccomp filters may not know it either, and kill for it. */
extern int close_range(unsigned first, unsigned last, int flags) __attribute__((weak));

static bool take_own_files(void)
{
    enum { UNSHARE_FIRST = 2 };
    return close_range && !close_range(0, ~0u, UNSHARE_FIRST);
}

static void close_gauge(Gauge *gauge)
{
    close_file(gauge->file);
    gauge->file = -1;
}

/* The file has three numbers: the time on a CPU, the time in a queue for one, and the turns. */
static bool read_waiting(Gauge *gauge, int64_t *waited)
{
    char text[80] = "/proc/self/task/", *rest;
    if (gauge->file < 0)
        gauge->file = open_file(strcat(strcat(text, decimal(gauge->thread).text), "/schedstat"), O_RDONLY);
    ssize_t size = pread(gauge->file, text, sizeof text - 1, 0);
    if (!has_own_files)
        close_gauge(gauge);
    text[size > 0 ? size : 0] = 0;
    strtoll(text, &rest, 10);
    *waited = strtoll(rest, &rest, 10);
    return strtoll(rest, NULL, 10) > 0;
}

bool open_delays(void)
{
    Gauge own = {.thread = this_thread(), .file = -1};
    has_own_files = take_own_files();
    gauge_count = 0;
    bool is_counted = read_waiting(&own, &own.waited);
    close_gauge(&own);
    return is_counted;
}

static int64_t larger(int64_t one, int64_t other)
{
    return one > other ? one : other;
}

static Backlog grown(Backlog backlog, int64_t waited, int64_t elapsed)
{
    return (Backlog){.light = larger(0, backlog.light + waited - elapsed * LIGHT_PERCENT / 100),
                     .heavy = larger(0, backlog.heavy + waited - elapsed * HEAVY_PERCENT / 100)};
}

Backlog read_delays(void)
{
    static pid_t threads[MOST_TEAM_THREADS];
    int count = list_threads_that_can_give_way(threads);
    int64_t now = time_on(CLOCK_MONOTONIC), elapsed = now - last_reading;
    Backlog worst = {0};
    last_reading = now;
    while (gauge_count < count)
        gauges[gauge_count++] = (Gauge){.file = -1};
    for (int index = 0; index < count; index++) {
        Gauge *gauge = &gauges[index];
        bool is_new = gauge->thread != threads[index];
        if (is_new)
            close_gauge(gauge);
        int64_t waited;
        if (!(gauge->thread = threads[index]) || !read_waiting(gauge, &waited))
            continue;
        gauge->backlog = is_new ? (Backlog){0} : grown(gauge->backlog, waited - gauge->waited, elapsed);
        gauge->waited = waited;
        worst.light = larger(worst.light, gauge->backlog.light);
        worst.heavy = larger(worst.heavy, gauge->backlog.heavy);
    }
    return worst;
}

void restart_delays(Backlog backlog)
{
    read_delays();
    for (int index = 0; index < gauge_count; index++)
        gauges[index].backlog = backlog;
}
