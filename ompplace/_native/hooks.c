/* Where the runtimes and other thread pools call this library. */
#include "counts.h"
#include "crowding.h"
#include "guard.h"
#include "late_count.h"
#include "lifecycle.h"
#include "next.h"
#include "spinning.h"
#include "team.h"
#include "variables.h"

#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

EXPORT int thrd_create(void *thread, int (*body)(void *), void *argument);

DECLARE_NEXT(dlclose)
DECLARE_NEXT(getenv)
DECLARE_NEXT(prctl)
DECLARE_NEXT(pthread_create)
DECLARE_NEXT(pthread_getaffinity_np)
DECLARE_NEXT(thrd_create)

/* libomp's threads can be pinned only through our tool. */
static const Runtime *runtime_of_tool;
static PER_THREAD unsigned requested_threads; /* for the last region that this thread opened in libomp */

EXPORT char *getenv(const char *name)
{
    /* dlsym may allocate, and the caller may be the allocator. */
    const char *value = next_getenv ? next_getenv(name) : value_in(environ, name);
    if (strstr(name, "_THREADS"))
        return (char *)count_for_library(name, value);
    return (char *)(value ? value : default_for_waiting(name, __builtin_return_address(0)));
}

EXPORT int dlclose(void *handle)
{
    return close_guarded(NEXT(dlclose), handle);
}

/* A program gives up new privileges before it installs a seccomp filter, and that may kill for any call which
 * the program itself never makes. Afterwards it would be too late even to ask. */
EXPORT int prctl(int option, ...)
{
    unsigned long words[4];
    va_list rest;
    va_start(rest, option);
    for (size_t index = 0; index < COUNT(words); index++)
        words[index] = va_arg(rest, unsigned long);
    va_end(rest);
    bool begins_sandbox = option == PR_SET_NO_NEW_PRIVS || option == PR_SET_SECCOMP;
    if (begins_sandbox && !LOAD(state.is_sandboxed) && getpid() == state.pid) {
        KEEP_ERRNO;
        STORE(state.is_sandboxed, true);
        keep_watcher_with_teams();
        unpin_for_good();
    }
    /* dlsym may allocate, and the caller may be the allocator. */
    return next_prctl ? next_prctl(option, words[0], words[1], words[2], words[3])
                      : (int)syscall(SYS_prctl, option, words[0], words[1], words[2], words[3]);
}

static int start_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                        void *argument)
{
    unpin_for_child();
    int error = NEXT(pthread_create)(thread, attributes, body, argument);
    /* Under a limit on threads the program's come first. */
    if (error == EAGAIN && dismiss_watcher())
        error = NEXT(pthread_create)(thread, attributes, body, argument);
    pin_again();
    return error;
}

static int start_runtimes_thread(const Runtime *runtime, pthread_t *thread, const pthread_attr_t *attributes,
                                 void *(*body)(void *), void *argument)
{
    note_openmp_use();
    note_new_thread(runtime);
    if (runtime->is_gnu)
        find_spin_count(runtime);
    bool may_pin = pins_threads_of(runtime) && (runtime->is_gnu || runtime == LOAD(runtime_of_tool));
    int size = runtime->is_gnu ? size_of_starting_team(runtime) : (int)requested_threads;
    Member *member = add_member(runtime, may_pin, size, body, argument);
    if (!member)
        return start_thread(thread, attributes, body, argument);
    int error = start_thread(thread, attributes, run_watched_member, member);
    if (error)
        remove_member(member);
    keep_watcher_with_teams();
    return error;
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                          void *argument)
{
    KEEP_ERRNO;
    const Runtime *runtime = start() ? runtime_at(body) : NULL;
    return runtime ? start_runtimes_thread(runtime, thread, attributes, body, argument)
                   : start_thread(thread, attributes, body, argument);
}

/* C11's way, which reaches pthread_create inside libc. */
EXPORT int thrd_create(void *thread, int (*body)(void *), void *argument)
{
    unpin_for_child();
    int result = NEXT(thrd_create)(thread, body, argument);
    pin_again();
    return result;
}

EXPORT void ompplace_enter_region(const void *code, unsigned threads)
{
    follow_late_count();
    enter_region(preloaded_runtime(), code, threads);
}

EXPORT void ompplace_follow_count(void)
{
    follow_late_count();
}

EXPORT void ompplace_reconsider_count(void)
{
    KEEP_ERRNO;
    if (getpid() == state.pid)
        reconsider_count(state.pid != state.first_pid);
}

/* Under strict places an earlier libgomp has pinned this thread, and a new one would drop the others. */
static bool is_on_first_strict_place(void)
{
    return state.is_strict && is_as_given(environ, OMP_PLACES)
           && is_pinned_to(0, next_cpu(&state.launch.team, NO_CPU));
}

static void keep_first_cpus(size_t size, cpu_set_t *cpus, int count)
{
    for (size_t cpu = 0; cpu < 8 * size; cpu++)
        if (CPU_ISSET_S(cpu, size, cpus) && --count < 0)
            CPU_CLR_S(cpu, size, cpus);
}

/* libgomp asks as it loads, for its default count, and again for each omp_get_num_procs. Neither may depend
 * on our pinning. From GCC 13 it does not ask getenv for the count, so a default reaches it only this way. */
EXPORT int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *cpus)
{
    KEEP_ERRNO;
    const void *caller = __builtin_return_address(0);
    int error = NEXT(pthread_getaffinity_np)(thread, size, cpus);
    if (error) /* It tries sizes until one fits. */
        return error;
    const Runtime *starting = start_runtime(caller);
    if (starting) /* A worker may have moved to its placement. */
        NEXT(pthread_getaffinity_np)(thread, size, cpus);
    if ((runtime_at(caller) && is_own_seat(size, cpus)) || (starting && is_on_first_strict_place()))
        memcpy(cpus, &LOAD(state.placement)->cpus, size < sizeof(Mask) ? size : sizeof(Mask));
    if (starting && !starting->binds_itself && default_count())
        keep_first_cpus(size, cpus, default_count());
    return 0;
}

/* libomp and libiomp5 announce themselves, their threads and their regions through the standard tool
 * interface, OMPT, whose few needed types are spelled out here. */
typedef void *(*Lookup)(const char *);
typedef struct {
    int (*initialize)(Lookup, int, void *);
    void (*finalize)(void *);
    uint64_t data;
} Tool;
enum { OMPT_CALLBACK_THREAD_BEGIN = 1, OMPT_CALLBACK_PARALLEL_BEGIN = 3, OMPT_CALLBACK_SYNC_REGION = 23 };

static void on_thread_begin(int kind, void *data)
{
    KEEP_ERRNO;
    (void)kind, (void)data;
    settle_member(runtime_of_tool);
}

static void on_parallel_begin(void *task, const void *frame, void *region, unsigned threads, int flags,
                              const void *caller)
{
    (void)task, (void)frame, (void)region, (void)flags;
    requested_threads = threads;
    enter_region(runtime_of_tool, caller, threads);
}

/* A barrier's end is of no use: the thread may have left its team by then. */
static void on_barrier(int kind, int endpoint, void *region, uint64_t *tasks_data, const void *caller)
{
    enum { BEGINS = 1 };
    (void)kind, (void)region, (void)caller;
    if (endpoint == BEGINS && tasks_data)
        follow_spinning(tasks_data);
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
    pthread_atfork(NULL, NULL, return_to_placement_in_fork);
    if (!set_callback)
        return false;
    take_blocktime_in_hand(runtime_of_tool);
    bool gives_way = waiting_of(runtime_of_tool) == SPINS_UNLESS_CROWDED;
    if (gives_way)
        set_callback(OMPT_CALLBACK_SYNC_REGION, on_barrier);
    /* A tool makes each region a little slower, so this one retires where it has nothing more to do. */
    bool has_work =
        gives_way || preloaded_runtime() || state.parentage != NO_PARENT || pins_threads_of(runtime_of_tool);
    return has_work && set_callback(OMPT_CALLBACK_THREAD_BEGIN, on_thread_begin)
           && set_callback(OMPT_CALLBACK_PARALLEL_BEGIN, on_parallel_begin);
}

/* After a hard pause the runtime starts again without its tool. */
static void stop_tool(void *data)
{
    (void)data;
    let_go_of_blocktime(runtime_of_tool);
}

/* A process has room for one tool, and the user's comes first. Under ThreadSanitizer that is Archer, which
 * libomp loads only if it finds no other. */
EXPORT Tool *ompt_start_tool(unsigned version, const char *description)
{
    static Tool tool = {start_tool, stop_tool, 0};
    KEEP_ERRNO;
    const Runtime *runtime = start_runtime(description);
    settle_member(runtime);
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
