/* Writes this process's record for OMPPLACE_REPORT, from which `ompplace report` says what was done. A process
 * appends its whole record as one line of JSON whenever it has news, now and then while its teams work, and at its
 * end. Its last line counts, so a killed process loses little, and a line that a full disk has cut loses nothing
 * older. _check/records.py reads the lines. No argument of the program is written. */
#include "report.h"
#include "state.h"
#include "variables.h"

#include <stdarg.h>
#include <sys/auxv.h>
#include <sys/resource.h>

enum { MAX_SIZES = 8, MAX_NAMES = 8, LONGEST_NAME = 120, LONGEST_LINE = 3500 };

/* The intervals grow with the process's age, so that a service's file stays small. */
static const int64_t SHORTEST_INTERVAL = 100 * MS, LONGEST_INTERVAL = 600000 * MS, INTERVALS_AN_AGE = 8;

static const char *const cure_names[] = {
    [SHARED_POOL] = "shared-pool",         [RESTARTED_FORK] = "fork",          [JOINED_CALLS] = "split-calls",
    [WIDENED_RUNTIME] = "narrowed-runtime", [KEPT_MEMORY] = "kept-memory",      [GAVE_HUGE_PAGES] = "huge-pages",
    [GAVE_DEFAULT_COUNT] = "quota",         [SHORTENED_BLAS_SPIN] = "idle-spinning",
};

static const char *program, *options, *runtimes[MAX_NAMES];
static int runtime_count;

static struct {
    int64_t start, last_write, busy_from, busy_until, time_in[TEAM_STATES];
    Activity activity;
    int sizes[MAX_SIZES];
    unsigned cures;
    pid_t parent;
    bool is_fork;
} record;

typedef struct {
    char text[LONGEST_LINE];
    size_t size;
} Line;

static __attribute__((format(printf, 2, 3))) void append_format(Line *line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line->text + line->size, sizeof line->text - line->size, format, arguments);
    va_end(arguments);
    line->size = strlen(line->text);
}

/* Of a long text, the end. */
static void add_string(Line *line, const char *text, size_t most, const char *after)
{
    size_t size = strlen(text), start = line->size + 1;
    append_format(line, "\"%s", text + (size > most ? size - most : 0));
    for (char *letter = line->text + start; letter < line->text + line->size; letter++)
        *letter = (unsigned char)*letter < ' ' || strchr("\"\\", *letter) ? '?' : *letter;
    append_format(line, "\"%s", after);
}

static void end_list(Line *line)
{
    line->size -= line->text[line->size - 1] == ',';
    append_format(line, "],");
}

static __attribute__((noinline)) void write_record(void)
{
    KEEP_ERRNO;
    Line line = {0};
    struct rusage usage = {0};
    if (LOAD(state.is_sandboxed) || getpid() != state.pid)
        return;
    STORE(record.last_write, read_clock(CLOCK_REALTIME));
    getrusage(RUSAGE_SELF, &usage);
    /* It starts with a newline, which ends a line that was cut. */
    append_format(&line, "\n{\"format\":1,\"pid\":%d,\"parent\":%d,\"group\":%d,\"is_fork\":%d,\"program\":", state.pid,
        record.parent, getpgrp(), record.is_fork);
    add_string(&line, program, LONGEST_NAME, ",\"options\":");
    add_string(&line, options, LONGEST_LINE / 4, ",\"cpus\":");
    add_string(&line, LOAD(state.placement)->cpu_list, LONGEST_LINE / 4, ",\"runtimes\":[");
    for (int index = 0; index < LOAD(runtime_count); index++)
        add_string(&line, runtimes[index], LONGEST_NAME, ",");
    end_list(&line);
    append_format(&line, "\"cures\":[");
    for (size_t cure = 0; cure < ARRAY_SIZE(cure_names); cure++)
        if (LOAD(record.cures) >> cure & 1)
            append_format(&line, "\"%s\",", cure_names[cure]);
    end_list(&line);
    append_format(&line, "\"sizes\":[");
    for (int index = 0; index < MAX_SIZES && LOAD(record.sizes[index]); index++)
        append_format(&line, "%d,", record.sizes[index]);
    end_list(&line);
    const struct {
        const char *name;
        int64_t nanoseconds;
    } times[] = {
        {"start", record.start},
        {"end", record.last_write},
        {"busy_from", record.busy_from},
        {"busy_until", record.busy_until},
        {"pinned", record.time_in[TEAM_PINNED]},
        {"unpinned", record.time_in[TEAM_UNPINNED]},
        {"giving_way", record.time_in[TEAM_CROWDED]},
        {"sleeping", record.time_in[TEAM_SLEEPING]},
        {"observed", record.activity.observed},
        {"ran", record.activity.ran},
        {"waited", record.activity.waited},
        {"user", usage.ru_utime.tv_sec * 1000 * MS + usage.ru_utime.tv_usec * 1000},
        {"kernel", usage.ru_stime.tv_sec * 1000 * MS + usage.ru_stime.tv_usec * 1000},
    };
    for (size_t index = 0; index < ARRAY_SIZE(times); index++) /* A fraction would follow the program's locale. */
        append_format(&line, "\"%s\":%lld,", times[index].name, (long long)(times[index].nanoseconds / MS));
    append_format(&line, "\"threads\":%d,\"primaries\":%d,\"faults\":%ld,\"peak_kilobytes\":%ld}",
                  record.activity.threads, record.activity.primaries, usage.ru_minflt, usage.ru_maxrss);
    append_to_file(state.report_file, line.text);
}

void start_report(void)
{
    if (!*state.report_file)
        return;
    const char *file = (const char *)getauxval(AT_EXECFN), *folder_end = file ? strrchr(file, '/') : NULL;
    program = copy_permanent(folder_end ? folder_end + 1 : file);
    options = copy_permanent(value_in(launch_fields(), OPTIONS_FIELD));
    record.start = read_clock(CLOCK_REALTIME);
    record.parent = getppid();
}

/* Under the state's lock. A runtime alone is no news. */
void report_runtime(const char *path)
{
    if (*state.report_file && runtime_count < MAX_NAMES) {
        runtimes[runtime_count] = path;
        STORE(runtime_count, runtime_count + 1);
    }
}

void report_team(int size)
{
    for (int index = 0; *state.report_file && size > 0 && index < MAX_SIZES; index++) {
        int known = 0;
        if (__atomic_compare_exchange_n(&record.sizes[index], &known, size, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            write_record();
        if (!known || known == size)
            return;
    }
}

void report_cure(Cure cure)
{
    if (*state.report_file && !(LOAD(record.cures) >> cure & 1)) {
        __atomic_or_fetch(&record.cures, 1u << cure, __ATOMIC_ACQ_REL);
        write_record();
    }
}

void report_activity(TeamState team_state, int64_t elapsed, Activity activity)
{
    if (!*state.report_file)
        return;
    Activity *sum = &record.activity;
    int64_t now = read_clock(CLOCK_REALTIME), interval = (now - record.start) / INTERVALS_AN_AGE;
    record.time_in[team_state] += elapsed;
    record.busy_from = record.busy_from ? record.busy_from : now - elapsed;
    record.busy_until = now;
    sum->observed += activity.observed;
    sum->ran += activity.ran;
    sum->waited += activity.waited;
    if (activity.threads > sum->threads) {
        sum->threads = activity.threads;
        sum->primaries = activity.primaries;
    }
    int64_t unwritten = now - LOAD(record.last_write);
    if (unwritten >= SHORTEST_INTERVAL && (unwritten >= interval || unwritten >= LONGEST_INTERVAL))
        write_record();
}

void restart_report_in_fork(void)
{
    if (*state.report_file)
        record = (__typeof__(record)){.start = read_clock(CLOCK_REALTIME), .parent = getppid(), .is_fork = true};
}

static __attribute__((destructor)) void end_report(void)
{
    if (*state.report_file && LOAD(record.last_write))
        write_record();
}
