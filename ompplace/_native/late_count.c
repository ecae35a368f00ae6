#include "late_count.h"
#include "counts.h"
#include "runtimes.h"
#include "state.h"
#include "variables.h"

static int late_count;
static bool is_too_late;

void reconsider_count(bool is_fork)
{
    const Runtime *runtime = preloaded_runtime();
    if (!runtime || !runtime->is_gnu || LOAD(is_too_late))
        return;
    if (has_loaded_openmp_code(is_fork)) {
        STORE(is_too_late, true);
        return;
    }
    int count = number_in(environ, OMP_NUM_THREADS);
    if (count < 1)
        count = default_count();
    if (count < 1)
        count = count_own_cpus();
    debug("the preloaded runtime's count is now %d", count);
    STORE(late_count, count);
    set_count_of_thread(runtime, count);
}

Routine *with_late_count(Routine routine)
{
    Routine *copy = LOAD(late_count) ? malloc(sizeof *copy) : NULL;
    if (copy)
        *copy = routine;
    return copy;
}

void *run_with_late_count(void *copy)
{
    Routine routine = *(Routine *)copy;
    free(copy);
    set_count_of_thread(preloaded_runtime(), LOAD(late_count));
    return routine.body(routine.argument);
}
