/* How long the teams' threads work, and wait for CPUs, by the kernel's own figures. For the watcher alone. */
#pragma once
#include "kernel.h"
#include "report.h"

/* Waiting grows both backlogs, and the passing of time wears them down. */
typedef struct {
    int64_t light; /* that of the worst thread */
    int64_t heavy; /* that of all together, beyond what sleeping would cost a team of their size */
    bool has_busy_member;
    Activity activity;
} Delays;

/* Two full teams build this in 65 ms, and one rival beside a team of two in 110 to 280. After a shorter burst, a
 * rest would only begin when it was over. */
#define HEAVY_BACKLOG (120 * MS)

bool open_delays(void); /* False if the kernel gives no such figures. */
void restart_delays(int64_t heavy); /* What has gone before no longer counts. */
Delays read_delays(void);
int readings_for_all_threads(void); /* A reading takes only a few of a large team's. */
