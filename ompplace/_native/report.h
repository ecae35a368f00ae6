/* The record of this process in the file that OMPPLACE_REPORT names. Without one, each call here returns at once. */
#pragma once
#include "common.h"

typedef enum {
    SHARED_POOL,
    RESTARTED_FORK,
    JOINED_CALLS,
    WIDENED_RUNTIME,
    KEPT_MEMORY,
    GAVE_HUGE_PAGES,
    GAVE_DEFAULT_COUNT,
    SHORTENED_BLAS_SPIN,
} Cure;

typedef enum { TEAM_PINNED, TEAM_UNPINNED, TEAM_CROWDED, TEAM_SLEEPING, TEAM_STATES } TeamState;

/* What the watcher has seen of the teams' threads since its last sample. The times are sums over those threads. */
typedef struct {
    int64_t observed, ran, waited;
    int threads, primaries;
} Activity;

void start_report(void);
void report_runtime(const char *path);
void report_team(int size);
void report_cure(Cure cure);
void report_activity(TeamState team_state, int64_t elapsed, Activity activity); /* of busy teams only */
void restart_report_in_fork(void);
