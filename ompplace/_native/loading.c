/* Notices that a library has been loaded, or that a copy of libgomp is starting, and has its stubs installed and
 * its calls bound. This runs under the loader's lock. It uses calls that libraries make as they start, since a
 * wrapper around dlopen would change the folders that it searches. */
#include "allocations.h"
#include "consumers.h"
#include "counts.h"
#include "lifecycle.h"
#include "next.h"
#include "deferred_libgomp.h"
#include "regions.h"
#include "report.h"
#include "pinning.h"
#include "sharing.h"
#include "threads.h"
#include "variables.h"

DECLARE_NEXT(pthread_getaffinity_np)
DECLARE_NEXT(pthread_setaffinity_np)

/* The CPUs that a libgomp with places saw as it started, and the place to which it then bound the loading thread. */
static Mask seen_cpus, first_place;

static void intercept_libgomp(const Runtime *libgomp)
{
    if (install_stubs(libgomp, intercept_call))
        intercept_thread_creation(libgomp);
    else
        debug("%s gets no stubs, and so keeps its own pool", libgomp->object.path);
    /* A program that is built with -pg has the hook below itself, so we cannot see what its libraries call. */
    Object hooks_file;
    if (!find_object(find_global("__gmon_start__", NULL), &hooks_file) || hooks_file.path != state.library)
        forbid_pool_sharing();
    bind_all_consumers();
}

static void defer_preload(const Object *object)
{
    bool is_libgomp = is_runtime_name(soname_of(object)) && starts_with(soname_of(object), GNU_STEM);
    const Runtime *libgomp = is_libgomp && !has_loaded_openmp_code() ? add_runtime(object->dynamic) : NULL;
    if (!libgomp)
        return;
    intercept_libgomp(libgomp);
    if (!has_stubs(libgomp) || !defer_constructors(object))
        enable_direct_stubs(libgomp);
}

/* A library's _init calls this, for the sake of gprof, after relocation and before its constructors: see
 * sysdeps/x86_64/crti.S in glibc. A library that does not is still bound to the stubs. */
EXPORT void __gmon_start__(void)
{
    Object object;
    bool may_have_preload = value_in(launch_fields(), RUNTIME_FIELD) && initialize_library();
    if (!count_runtimes() && !may_have_preload && !LOAD(state.computes))
        return;
    KEEP_ERRNO;
    if (!find_object(__builtin_return_address(0), &object))
        return;
    if (LOAD(state.computes))
        watch_allocations_of(&object);
    if (is_our_preload(&object) && !preloaded_runtime()) {
        defer_preload(&object);
    } else if (count_runtimes() && calls_openmp(&object)) {
        if (needed_runtime(&object)) /* numpy's OpenBLAS only asks whether there is one. */
            start_deferred_libgomp();
        bind_consumer(&object);
        update_pool_sharing();
    }
}

/* libgomp binds the loading thread to its first place (gomp_init_affinity in config/linux/affinity.c), and another
 * copy would then see only that. Under strict places that may also have been before an exec. */
static const Mask *cpus_before_binding(const Mask *current)
{
    if (masks_equal(current, &first_place))
        return &seen_cpus;
    bool is_on_first_place = count_cpus(current) == 1 && has_cpu(current, next_cpu(&state.launch.team, NO_CPU));
    bool has_strict_places = state.is_strict && is_set_by_launch(environ, OMP_PLACES);
    return has_strict_places && is_on_first_place ? &LOAD(state.placement)->cpus : current;
}

static void keep_first_cpus(Mask *cpus, int count)
{
    Mask first = {0};
    for (int cpu = NO_CPU; count-- && (cpu = next_cpu(cpus, cpu)) != NO_CPU;)
        add_cpu(&first, cpu);
    *cpus = first;
}

/* From GCC 13, initialize_env in libgomp's env.c walks `environ` itself. So a default count reaches it only
 * through this mask. */
static __attribute__((noinline)) void start_libgomp(const Runtime *libgomp, size_t size, cpu_set_t *answer)
{
    Mask cpus;
    if (libgomp != preloaded_runtime())
        start_deferred_libgomp();
    get_affinity(0, &cpus); /* A worker may have moved to its placement. */
    if (is_own_assigned_cpu(sizeof cpus, (cpu_set_t *)&cpus))
        cpus = LOAD(state.placement)->cpus;
    if (makes_libgomp_bind(environ)) {
        seen_cpus = *cpus_before_binding(&cpus);
        if (count_cpus(&seen_cpus) > count_cpus(&cpus))
            report_cure(WIDENED_RUNTIME);
        cpus = seen_cpus;
    }
    if (!libgomp->binds_itself && default_count())
        keep_first_cpus(&cpus, default_count());
    memcpy(answer, &cpus, size < sizeof cpus ? size : sizeof cpus);
    note_cpu_count(libgomp, count_cpus(&cpus));
    bool was_deferred = has_stubs(libgomp);
    if (!was_deferred)
        intercept_libgomp(libgomp);
    /* A child may get its placement between the starts of two copies, and that is no reason to keep them apart. */
    bool may_have_moved = state.parentage != NO_PARENT && has_our_mask() && !makes_libgomp_bind(environ);
    note_settings(libgomp, may_have_moved ? &state.launch.cpus : &cpus);
    if (!was_deferred && has_stubs(libgomp)) {
        enable_direct_stubs(libgomp);
        update_pool_sharing();
    }
}

/* libgomp asks as it starts, for its default count, and again for each omp_get_num_procs: gomp_init_num_threads
 * and get_num_procs in config/linux/proc.c. Neither may depend on our pinning. */
EXPORT int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *cpus)
{
    KEEP_ERRNO;
    const void *caller = __builtin_return_address(0);
    int error = NEXT(pthread_getaffinity_np)(thread, size, cpus);
    if (error) /* It tries sizes until one fits. */
        return error;
    const Runtime *starting = start_runtime(caller);
    if (starting && starting->is_gnu)
        start_libgomp(starting, size, cpus);
    else if (runtime_at(caller) && is_own_assigned_cpu(size, cpus))
        memcpy(cpus, &LOAD(state.placement)->cpus, size < sizeof(Mask) ? size : sizeof(Mask));
    return 0;
}

EXPORT int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus)
{
    const Runtime *caller = runtime_at(__builtin_return_address(0));
    if (caller && caller->is_gnu)
        memcpy(&first_place, cpus, size < sizeof first_place ? size : sizeof first_place);
    else if (thread_id_of(thread))
        note_new_mask_of(thread_id_of(thread));
    return NEXT(pthread_setaffinity_np)(thread, size, cpus);
}
