#include "late_count.h"
#include "counts.h"
#include "spinning.h"
#include "state.h"
#include "team.h"
#include "variables.h"

static int first_count, late_count;
static bool is_too_late;
static PER_THREAD int followed;

/* The preload comes after this library, so its constructor has run. */
static __attribute__((constructor)) void note_first_count(void)
{
    const Runtime *runtime = preloaded_runtime();
    first_count = runtime && runtime->is_gnu ? count_of_thread(runtime) : 0;
}

void reconsider_count(bool is_fork)
{
    if (!first_count || LOAD(is_too_late))
        return;
    if (has_loaded_openmp_code(is_fork)) {
        STORE(is_too_late, true);
        return;
    }
    reconsider_waiting(preloaded_runtime());
    int count = number_in(environ, OMP_NUM_THREADS);
    if (count < 1)
        count = default_count();
    if (count < 1)
        count = count_own_cpus();
    debug("the preloaded runtime's count is now %d", count);
    STORE(late_count, count);
    follow_late_count();
}

void follow_late_count(void)
{
    int count = LOAD(late_count);
    if (count == followed || is_member())
        return;
    /* Any other count has been set past our hooks, as threadpoolctl does it. */
    if (count_of_thread(preloaded_runtime()) == (followed ? followed : first_count))
        set_count_of_thread(preloaded_runtime(), count);
    followed = count;
}
