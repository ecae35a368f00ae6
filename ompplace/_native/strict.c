/* Lets strict places survive wrappers and second copies.
 *
 * libgomp pins the loading thread to the first place, and a copy that loads after that, in this program
 * or the next, drops every place outside the mask it finds. So libgomp, and only libgomp, is shown the
 * planned mask when the thread sits on just the first CPU.
 */
#include "common.h"

EXPORT int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *cpus)
{
    /* Nothing is cached: libgomp's constructor calls this before any of ours has run. */
    int (*next)(pthread_t, size_t, cpu_set_t *) = dlsym(RTLD_NEXT, "pthread_getaffinity_np");
    int result = next(thread, size, cpus), first;
    Dl_info caller;
    Mask planned;
    if (!result && has_value(BIND, "strict") && getenv(OMP_PLACES) && CPU_COUNT_S(size, cpus) == 1
        && (first = planned_cpus(&planned)) >= 0 && CPU_ISSET_S(first, size, cpus)
        && dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, GNU_STEM))
        memcpy(cpus, &planned, size < sizeof planned ? size : sizeof planned);
    return result;
}
