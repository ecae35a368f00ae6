/* Our tool for OMPT, OpenMP's standard tool interface. libomp and libiomp5 call it as they start, and then for each
 * new thread, region and barrier. It does for them what the stubs do for libgomp. The few types that it needs are
 * spelled out here, so the build needs no omp-tools.h. */
#include "counts.h"
#include "lifecycle.h"
#include "spinning.h"
#include "team.h"
#include "threads.h"
#include "variables.h"
#include "watcher.h"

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
    identify_member(runtime_of_tool);
}

static void on_parallel_begin(void *task, const void *frame, void *region, unsigned threads, int flags,
                              const void *caller)
{
    (void)task, (void)frame, (void)region, (void)flags, (void)caller;
    requested_threads = threads;
    enter_region(runtime_of_tool, threads);
}

/* A barrier's end is of no use: the thread may have left its team by then. */
static void on_barrier(int kind, int endpoint, void *region, uint64_t *tasks_data, const void *caller)
{
    enum { BEGINS = 1 };
    (void)kind, (void)region, (void)caller;
    if (endpoint != BEGINS)
        return;
    note_work_in_region();
    if (tasks_data && spin_control_of(runtime_of_tool) == SPIN_MANAGED)
        update_blocktime(tasks_data);
}

/* joblib and scikit-learn set KMP_INIT_AT_FORK=FALSE, for a fault in Intel's release 2019.5 (issue 11294 of
 * ContinuumIO/anaconda-issues), and a fork after work then hangs. So libomp does not get to see that variable, which
 * it reads between our two calls. */
static const char placeholder[] = "HIDDEN_BY_OMPPLACE=", *hidden_entry;

static void hide_init_at_fork(void)
{
    const char *value = value_in(environ, KMP_INIT_AT_FORK);
    if (value)
        replace_entry(hidden_entry = value - sizeof KMP_INIT_AT_FORK, placeholder);
}

/* libomp has read `environ` by now, without asking getenv, and has not yet acted on it. */
static void amend_settings(const Runtime *runtime)
{
    void (*set_defaults)(const char *) = dlsym(runtime->handle, "kmp_set_defaults");
    char setting[sizeof OMP_NUM_THREADS + sizeof(Decimal)] = OMP_NUM_THREADS "=";
    int count = default_count();
    if (set_defaults && count)
        set_defaults(strcat(setting, to_decimal(count).text));
    if (set_defaults && runtime->has_our_places)
        set_defaults(OMP_PROC_BIND "=false");
}

static int start_tool(Lookup lookup, int device, void *data)
{
    int (*set_callback)(int, void *) = lookup("ompt_set_callback");
    (void)device, (void)data;
    replace_entry(placeholder, hidden_entry);
    amend_settings(runtime_of_tool);
    pthread_atfork(NULL, NULL, return_to_placement_in_fork);
    if (!set_callback)
        return false;
    override_blocktime(runtime_of_tool);
    bool gives_way = spin_control_of(runtime_of_tool) == SPIN_MANAGED;
    if (gives_way || state.pins_when_busy)
        set_callback(OMPT_CALLBACK_SYNC_REGION, on_barrier);
    /* A tool makes each region a little slower, so this one retires where it has nothing more to do. */
    bool has_work = gives_way || state.parentage != NO_PARENT || pins_threads_of(runtime_of_tool);
    return has_work && set_callback(OMPT_CALLBACK_THREAD_BEGIN, on_thread_begin)
           && set_callback(OMPT_CALLBACK_PARALLEL_BEGIN, on_parallel_begin);
}

/* After a hard pause the runtime starts again without its tool. */
static void stop_tool(void *data)
{
    (void)data;
    restore_blocktime(runtime_of_tool);
}

/* A process has room for one tool, and the user's comes first. Under ThreadSanitizer that is Archer, which
 * libomp loads only if it finds no other. */
EXPORT Tool *ompt_start_tool(unsigned version, const char *description)
{
    static Tool tool = {start_tool, stop_tool, 0};
    KEEP_ERRNO;
    const Runtime *runtime = start_runtime(description);
    identify_member(runtime);
    Tool *(*next)(unsigned, const char *) = dlsym(RTLD_NEXT, "ompt_start_tool");
    Tool *theirs = next ? next(version, description) : NULL;
    bool expects_another = value_in(environ, OMP_TOOL_LIBRARIES) || dlsym(RTLD_DEFAULT, "__tsan_init");
    dlerror();
    if (theirs || expects_another || !runtime || runtime_of_tool) {
        debug("leaves the runtime to another tool, so its threads float");
        return theirs;
    }
    STORE(runtime_of_tool, runtime);
    hide_init_at_fork();
    return &tool;
}
