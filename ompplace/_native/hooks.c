/* Where the runtimes and other thread pools call this library. */
#include "hooks.h"
#include "counts.h"
#include "guard.h"
#include "late_count.h"
#include "lifecycle.h"
#include "team.h"
#include "variables.h"

DECLARE_NEXT(dlclose)
DECLARE_NEXT(getenv)
DECLARE_NEXT(pthread_create)
DECLARE_NEXT(pthread_getaffinity_np)

/* libomp's threads can be pinned only through our tool. */
static const Runtime *runtime_of_tool;

EXPORT char *getenv(const char *name)
{
    /* dlsym may allocate, and the caller may be the allocator. */
    const char *value = next_getenv ? next_getenv(name) : value_in(environ, name);
    return (char *)(strstr(name, "_THREADS") ? count_for_library(name, value) : value);
}

EXPORT int dlclose(void *handle)
{
    return close_guarded(NEXT(dlclose), handle);
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument)
{
    KEEP_ERRNO;
    const Runtime *runtime = start() ? runtime_at(body) : NULL;
    Routine routine = {body, argument}, *wrapped = NULL;
    Member *member = NULL;
    if (runtime) {
        note_openmp_use();
        note_new_thread(runtime);
        bool can_pin = pins_threads_of(runtime) && (runtime->is_gnu || runtime == LOAD(runtime_of_tool));
        if (can_pin && (member = add_member(runtime, body, argument)))
            routine = (Routine){run_member, member};
    } else if ((wrapped = with_late_count(routine))) {
        routine = (Routine){run_with_late_count, wrapped};
    }
    bool was_pinned = unpin_for_child();
    int error = NEXT(pthread_create)(thread, attributes, routine.body, routine.argument);
    if (was_pinned)
        pin_again();
    if (error && member)
        remove_member(member);
    if (error)
        free(wrapped);
    return error;
}

EXPORT void ompplace_enter_region(const void *code, unsigned threads)
{
    enter_region(preloaded_runtime(), code, threads);
}

EXPORT void ompplace_reconsider_count(void)
{
    KEEP_ERRNO;
    if (getpid() == state.pid)
        reconsider_count(state.pid != state.first_pid);
}

/* libgomp asks for the mask as it loads, and takes its default count from that. From GCC 13 it does not ask getenv. */
static void show_mask_to_libgomp(const Runtime *runtime, size_t size, cpu_set_t *cpus)
{
    const Placement *placement = LOAD(state.placement);
    int count = runtime->binds_itself ? 0 : default_count();
    for (size_t cpu = 0, kept = 0; count && cpu < 8 * size; cpu++)
        if (CPU_ISSET_S(cpu, size, cpus) && ++kept > (size_t)count)
            CPU_CLR_S(cpu, size, cpus);
    /* Under strict places an earlier copy has pinned this thread, and this one would drop the other places. */
    if (state.is_strict && is_as_given(environ, OMP_PLACES) && is_pinned_to(0, next_cpu(&placement->team, NO_CPU)))
        memcpy(cpus, &placement->cpus, size < sizeof placement->cpus ? size : sizeof placement->cpus);
}

EXPORT int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *cpus)
{
    KEEP_ERRNO;
    /* libgomp tries sizes until one fits, and a worker may move as its runtime starts. */
    int error = NEXT(pthread_getaffinity_np)(thread, size, cpus);
    const Runtime *runtime = error ? NULL : start_runtime(__builtin_return_address(0));
    if (runtime && !NEXT(pthread_getaffinity_np)(thread, size, cpus))
        show_mask_to_libgomp(runtime, size, cpus);
    return error;
}

/* libomp and libiomp5 announce themselves, their threads and their regions through the standard tool interface,
 * OMPT, whose few needed types are spelled out here. */
typedef void *(*Lookup)(const char *);
typedef struct {
    int (*initialize)(Lookup, int, void *);
    void (*finalize)(void *);
    uint64_t data;
} Tool;
enum { OMPT_CALLBACK_THREAD_BEGIN = 1, OMPT_CALLBACK_PARALLEL_BEGIN = 3 };

static void on_thread_begin(int kind, void *data)
{
    KEEP_ERRNO;
    (void)kind, (void)data;
    settle_member();
}

static void on_parallel_begin(void *task, const void *frame, void *region, unsigned threads, int flags,
                              const void *caller)
{
    (void)task, (void)frame, (void)region, (void)flags;
    enter_region(runtime_of_tool, caller, threads);
}

/* libomp has read `environ` by now, without asking getenv, and has not yet acted on it. */
static void amend_settings(const Runtime *runtime)
{
    void (*set_defaults)(const char *) = dlsym(runtime->handle, "kmp_set_defaults");
    char setting[sizeof OMP_NUM_THREADS + sizeof(Decimal)] = OMP_NUM_THREADS "=";
    int count = default_count();
    if (set_defaults && count)
        set_defaults(strcat(setting, decimal(count).text));
    if (set_defaults && runtime->has_our_places)
        set_defaults(OMP_PROC_BIND "=false");
}

static int start_tool(Lookup lookup, int device, void *data)
{
    int (*set_callback)(int, void *) = lookup("ompt_set_callback");
    (void)device, (void)data;
    amend_settings(runtime_of_tool);
    if (state.parentage != NO_PARENT)
        pthread_atfork(NULL, NULL, return_to_placement_in_fork);
    /* A tool makes each region a little slower, so this one retires where it has nothing more to do. */
    bool has_work = preloaded_runtime() || state.parentage != NO_PARENT || pins_threads_of(runtime_of_tool);
    return has_work && set_callback && set_callback(OMPT_CALLBACK_THREAD_BEGIN, on_thread_begin)
           && set_callback(OMPT_CALLBACK_PARALLEL_BEGIN, on_parallel_begin);
}

static void stop_tool(void *data)
{
    (void)data;
}

/* A process has room for one tool, and the user's comes first. Under ThreadSanitizer that is Archer, which libomp
 * loads only if it finds no other. */
EXPORT Tool *ompt_start_tool(unsigned version, const char *description)
{
    static Tool tool = {start_tool, stop_tool, 0};
    KEEP_ERRNO;
    const Runtime *runtime = start_runtime(description);
    guard_loaded_code();
    Tool *(*next)(unsigned, const char *) = dlsym(RTLD_NEXT, "ompt_start_tool");
    Tool *theirs = next ? next(version, description) : NULL;
    bool expects_another = value_in(environ, OMP_TOOL_LIBRARIES) || dlsym(RTLD_DEFAULT, "__tsan_init");
    dlerror();
    if (theirs || expects_another || !runtime || runtime_of_tool) {
        debug("leaves the runtime to another tool, so its threads float");
        return theirs;
    }
    STORE(runtime_of_tool, runtime);
    return &tool;
}

/* AddressSanitizer refuses to start behind any preload, lest that replace malloc. This one does not. */
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
