#include "delays.h"
#include "team.h"

#include <fcntl.h>

/* A thread may wait for one part in this many. With a rival on its CPU it waits for a third or more, and for
 * the kernel's own threads far less. */
enum { TOLERATED_PART = 10 };

typedef struct {
    pid_t thread; /* 0 in a free slot */
    int file;
    int64_t waited, backlog;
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

int64_t read_delays(void)
{
    static pid_t threads[MOST_TEAM_THREADS];
    int count = list_threads_that_can_give_way(threads);
    int64_t now = time_on(CLOCK_MONOTONIC), elapsed = now - last_reading, worst = 0;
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
        int64_t backlog = is_new ? 0 : gauge->backlog + waited - gauge->waited - elapsed / TOLERATED_PART;
        gauge->waited = waited;
        gauge->backlog = backlog > 0 ? backlog : 0;
        worst = backlog > worst ? backlog : worst;
    }
    return worst;
}

void restart_delays(void)
{
    read_delays();
    for (int index = 0; index < gauge_count; index++)
        gauges[index].backlog = 0;
}
