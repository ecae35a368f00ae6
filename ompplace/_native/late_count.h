/* A preloaded libgomp takes its count before main. Without the preload it would do so when the program first
 * loads OpenMP code, so a variable or a mask that the program sets until then must still decide. */
#pragma once
#include "common.h"

void reconsider_count(bool is_fork);

/* libgomp keeps a count for each thread. Where the count has changed, this replaces a new thread's start. */
typedef struct {
    void *(*body)(void *), *argument;
} Routine;

Routine *with_late_count(Routine routine); /* NULL if it has not changed */
void *run_with_late_count(void *routine);  /* frees it */
