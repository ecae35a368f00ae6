/* What happens as a process starts, forks, uses OpenMP and starts a program. */
#pragma once
#include "environment.h"
#include "runtimes.h"
#include "state.h"

/* Does its work once, and tells whether there is a launch. Any hook may run before our constructor. */
bool initialize_library(void);
const Runtime *start_runtime(const void *address); /* NULL unless one is starting there */
void note_openmp_use(void);
void enter_region(const Runtime *runtime, unsigned threads);
bool pins_threads_of(const Runtime *runtime);
void return_to_placement_in_fork(void);

/* What `prepare_for_exec` has changed in the calling thread, for the sake of the next program. */
typedef struct {
    bool has_left_placement, has_moved_to_share;
} MaskChange;

MaskChange prepare_for_exec(NextProgram *next, bool is_new_process);
void undo_mask_change(MaskChange change);
