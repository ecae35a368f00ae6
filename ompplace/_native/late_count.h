/* A preloaded libgomp takes its count before main. Without the preload it would do so when the program first
 * loads OpenMP code, so a variable or a mask that the program sets until then must still decide. */
#pragma once
#include "common.h"

void reconsider_count(bool is_fork);
/* libgomp keeps a count for each thread, so each calls this before it reads, sets or uses its own. */
void follow_late_count(void);
