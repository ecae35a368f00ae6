/* Defers the constructors of the libgomp that a manager has preloaded, until the program first loads or calls
 * OpenMP code. Otherwise that copy would start before main, and miss all that the program then sets: a stack size,
 * a limit, a mask.
 *
 * The loader calls a file's _init, and only then reads how many constructors it has: call_init in glibc's
 * dl-init.c. libgomp's destructors assume that those have run, and do nothing that is needed at exit. */
#include "deferred_libgomp.h"
#include "kernel.h"
#include "protection.h"
#include "stubs.h"

typedef void Constructor(int argc, char **argv, char **environment);

static Constructor *const *constructors;
static size_t constructor_count;
static PER_THREAD bool is_starting; /* A constructor may load a plug-in for offloading. */

bool defer_constructors(const Object *libgomp)
{
    ElfW(Dyn) *size = dynamic_entry(libgomp, DT_INIT_ARRAYSZ), *end_size = dynamic_entry(libgomp, DT_FINI_ARRAYSZ);
    Pages pages;
    if (!size || !make_writable(libgomp, size, sizeof *size, &pages))
        return false;
    constructors = (const void *)(libgomp->bias + dynamic_entry(libgomp, DT_INIT_ARRAY)->d_un.d_ptr);
    constructor_count = size->d_un.d_val / sizeof *constructors;
    size->d_un.d_val = 0;
    if (end_size)
        end_size->d_un.d_val = 0;
    restore_protection(&pages);
    return true;
}

static void run_constructors(void)
{
    is_starting = true;
    for (size_t index = 0; index < constructor_count; index++)
        constructors[index](0, NULL, environ);
    enable_direct_stubs(preloaded_runtime());
    is_starting = false;
    STORE(constructors, NULL);
}

void start_deferred_libgomp(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (LOAD(constructors) && !is_starting)
        pthread_once(&once, run_constructors);
}

static __attribute__((noinline)) void start_and_keep_mask(void)
{
    Mask before, after;
    get_affinity(0, &before);
    start_deferred_libgomp();
    if (get_affinity(0, &after) && !masks_equal(&before, &after))
        set_affinity(0, &before);
}

/* The caller may be threadpoolctl, in a program without OpenMP. A place list must not confine that to one CPU. */
void start_deferred_libgomp_for_call(void)
{
    if (LOAD(constructors))
        start_and_keep_mask();
}
