/* The watcher: a thread that lives while a team does, and makes the teams give way while they are crowded. */
#pragma once
#include "common.h"

void keep_watcher_with_teams(void); /* after a member has been added or removed */
bool dismiss_watcher(void);         /* False if there was none. */
void *run_watched_member(void *member);
void forget_watcher_in_fork(void);
