/* What happens as a process starts, forks, uses OpenMP and starts a program. */
#pragma once
#include "environment.h"
#include "runtimes.h"
#include "state.h"

/* Whether there is a launch. Others' constructors run before ours, so any hook may come first. */
bool start(void);
const Runtime *start_runtime(const void *address); /* NULL unless one is starting there */
void note_openmp_use(void);
void enter_region(const Runtime *runtime, unsigned threads);
bool pins_threads_of(const Runtime *runtime);
void return_to_placement_in_fork(void);

/* What `prepare_to_start` has changed in the calling thread, for the sake of the next program. */
typedef struct {
    bool has_left_placement, has_moved_to_share;
} Detour;

Detour prepare_to_start(Successor *next, bool is_new_process);
void end_detour(Detour detour);
