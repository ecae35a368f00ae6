/* When the watcher, our one thread, starts and ends. */
#pragma once
#include "common.h"

void note_region_start(void);
void note_thread_start(void);       /* The time that it took is not the team's work. */
void note_work_in_region(void);     /* at a barrier, or at the region's end */
void start_or_stop_watcher(void); /* after a member has been added or removed */
bool stop_watcher_for_good(void);         /* at a limit on threads. False if there was none. */
void *run_watched_member(void *member);
void forget_watcher_in_fork(void);
