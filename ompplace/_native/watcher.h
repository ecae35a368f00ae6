/* Starts and ends the watcher, our one thread. Under a spelled-out plan it lives while a team does. Otherwise a
 * leader starts it once its team has been busy for a while, and it ends when that is idle again. */
#pragma once
#include "common.h"

void note_region_start(void);
void note_thread_start(void);       /* The time that it took is not the team's work. */
void note_work_in_region(void);     /* at a barrier, or at the region's end */
void keep_watcher_with_teams(void); /* after a member has been added or removed */
bool dismiss_watcher(void);         /* at a limit on threads. False if there was none. */
void *run_watched_member(void *member);
void forget_watcher_in_fork(void);
