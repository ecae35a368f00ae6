/* Reads from /proc and from the locks what else is running on this host. This runs before a small team is pinned,
 * and now and then in the watcher, so that the team takes cores that are idle. */
#include "host_load.h"
#include "locks.h"

#include <fcntl.h>

/* Gives the file's text from the field of that number on, where the last bracket ends field 2: proc_pid_stat(5). */
static const char *stat_field(char text[512], const char *folder, pid_t id, int number)
{
    int file = open_file(strcat(strcat(strcpy(text, folder), to_decimal(id).text), "/stat"), O_RDONLY);
    ssize_t size = read_at(file, text, 511, 0);
    close_file(file);
    text[size > 0 ? size : 0] = 0;
    const char *field = strrchr(text, ')');
    for (int at = 2; field && at < number; at++)
        field = strchr(field + 1, ' ');
    return field ? field + 1 : "";
}

int last_cpu_of(pid_t thread, bool *is_running)
{
    enum { LAST_CPU_FIELD = 39 };
    char text[512];
    const char *field = stat_field(text, "/proc/self/task/", thread, LAST_CPU_FIELD);
    *is_running = *field && strrchr(text, ')')[2] == 'R';
    return *field ? atoi(field) : NO_CPU;
}

static bool is_this_process_or_ancestor(Holder holder)
{
    enum { PARENT_FIELD = 4 };
    char text[512];
    Holder namespace = holder_of(0);
    for (pid_t pid = getpid(); pid > 0; pid = atoi(stat_field(text, "/proc/", pid, PARENT_FIELD)))
        if (holder == (namespace | pid))
            return true;
    return false;
}

static void add_range(Holder holder, int cpu, int end, void *cpus)
{
    if (!holder || !is_this_process_or_ancestor(holder))
        while (cpu < end)
            add_cpu(cpus, cpu++);
}

void add_pinned_cpus(Mask *cpus)
{
    list_locks(PINS, add_range, cpus);
}

void add_claimed_cpus(Mask *cpus)
{
    list_locks(CLAIMS, add_range, cpus);
}

/* The file's fourth word is RUNNING/ALL: proc_loadavg(5). */
int count_running_threads(void)
{
    char text[80] = {0};
    int file = open_file("/proc/loadavg", O_RDONLY);
    read_at(file, text, sizeof text - 1, 0);
    close_file(file);
    const char *slash = strchr(text, '/'), *space = slash ? memrchr(text, ' ', slash - text) : NULL;
    return space ? atoi(space) : 0;
}

static uint32_t idle_ticks[MAX_CPUS];
static int64_t measured_since;

/* A line is "cpuN USER NICE SYSTEM IDLE IOWAIT ...": proc_stat(5). */
static void note_line(char *line, Mask *busy, int64_t least_idle)
{
    if (line[3] == ' ') /* the sum */
        return;
    unsigned long cpu = strtoul(line + 3, &line, 10) % MAX_CPUS;
    uint32_t idle = 0;
    for (int field = 1; field <= 5; field++) {
        uint32_t ticks = (uint32_t)strtoull(line, &line, 10);
        idle += field >= 4 ? ticks : 0;
    }
    if (busy && (int32_t)(idle - idle_ticks[cpu]) < least_idle)
        add_cpu(busy, (int)cpu);
    idle_ticks[cpu] = idle;
}

static void read_idle_ticks(Mask *busy, int64_t least_idle)
{
    static char text[MAX_CPUS * 128]; /* The CPUs' lines come first. Only what is read takes memory. */
    int file = open_file("/proc/stat", O_RDONLY);
    ssize_t size = read_at(file, text, sizeof text - 1, 0);
    close_file(file);
    text[size > 0 ? size : 0] = 0;
    for (char *line = text, *end; starts_with(line, "cpu") && (end = strchr(line, '\n')); line = end + 1)
        note_line(line, busy, least_idle);
}

void start_measuring_load(void)
{
    measured_since = read_clock(CLOCK_MONOTONIC);
    read_idle_ticks(NULL, 0);
}

void read_busy_cpus(Mask *busy)
{
    const int64_t tick = 1000 * MS / sysconf(_SC_CLK_TCK);
    int64_t half_the_ticks = (read_clock(CLOCK_MONOTONIC) - measured_since + tick) / (2 * tick);
    memset(busy, 0, sizeof *busy);
    read_idle_ticks(busy, half_the_ticks);
}
