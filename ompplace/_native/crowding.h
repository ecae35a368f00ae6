/* What the watcher does: it pins teams that have earned that, and makes them give way while they are crowded. */
#pragma once
#include "common.h"

#include <signal.h>

/* Returns when it is asked to stop, or under plain `run` when all teams are idle. False without schedstat. */
bool watch_teams(const sigset_t *programs_blocked_signals);
void set_stop_request(bool is_to_stop);
void stop_giving_way(void);
