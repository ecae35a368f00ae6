/* How long the teams' threads work, and wait for CPUs, by the kernel's own figures. For the watcher alone. */
#pragma once
#include "kernel.h"
#include "report.h"

/* An excess delay is the time spent waiting for a CPU (run_delay), less a tolerated part of the elapsed time. */
typedef struct {
    int64_t worst_delay; /* that of the worst thread */
    int64_t team_delay; /* that of all together, beyond what sleeping would cost a team of their size */
    bool has_busy_member;
    Activity activity;
} SchedstatReading;

/* Two full teams build this in 65 ms, and one rival beside a team of two in 110 to 280. After a shorter burst, the
 * team would only fall asleep when it was over. */
#define HEAVY_DELAY (120 * MS)

bool open_schedstat(void); /* False if the kernel gives no such figures. */
void reset_schedstat(int64_t team_delay); /* What has gone before no longer counts. */
SchedstatReading read_schedstat(void);
int readings_for_all_threads(void); /* A reading takes only a few of a large team's. */
