/* Receives the calls that the stubs do not pass straight on, above all the start of each libgomp region. It lets
 * sharing.c choose the pool and lifecycle.c see the region, and then calls the real function. This runs for every
 * region, so it must take only nanoseconds. */
#include "regions.h"
#include "lifecycle.h"
#include "pools.h"
#include "deferred_libgomp.h"
#include "sharing.h"
#include "watcher.h"

uintptr_t intercept_call(WORDS(AS_PARAMETER))
{
    Call call = intercepted_call();
    const Runtime *libgomp = runtime_numbered(call.copy);
    if (libgomp == preloaded_runtime())
        start_deferred_libgomp_for_call();
    if (call.purpose == RUNS_REGION || call.purpose == BEGINS_REGION) {
        unsigned threads = (unsigned)c; /* after the body and its data, and 0 for the default number */
        libgomp = begin_region(libgomp, threads, call.function);
        enter_region(libgomp, threads);
    } else if (call.purpose == CHANGES_SETTING || call.purpose == CONCERNS_LEVELS) {
        note_changed_setting();
    } else if (call.purpose == ENDS_THREADS && !(libgomp = runtime_to_pause(libgomp, call.function))) {
        return 0;
    }
    uintptr_t result = original_of(call.function, libgomp->number)(WORDS(AS_ARGUMENT));
    if (call.purpose == RUNS_REGION || call.purpose == ENDS_REGION || call.purpose == WAITS_FOR_TEAM)
        note_work_in_region();
    if (call.purpose == RUNS_REGION || call.purpose == ENDS_REGION)
        end_region();
    else if (call.purpose == ENDS_THREADS && !libgomp->omp.get_level())
        release_pool(libgomp);
    return result;
}
