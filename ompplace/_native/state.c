/* Holds this process's role and placement, which are read from the launch's variables before main. It also has the
 * one mutex that guards them and the teams, and the log for OMPPLACE_DEBUG. Nearly every other file reads `state`. */
#include "state.h"
#include "elf_objects.h"
#include "activation.h"
#include "variables.h"

#include <stdarg.h>

State state = {.placement = &state.launch, .debug_file = "", .report_file = ""};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sigset_t holders_signals;
static PER_THREAD bool holds_lock, has_blocked_signals;
static Mask all_cpus;
static const Mask *unpinned_mask; /* NULL for the placement's */

static const char *field_or_empty(const char *name)
{
    const char *value = value_in(launch_fields(), name);
    return value ? value : "";
}

static uint64_t hash_of_launch(StringList environment)
{
    const char *record = value_in(environment, LAUNCH);
    return hash_string(0, record ? record : "");
}

/* False if the variables are not those of a launch. */
bool read_state(void)
{
    const char *bind = field_or_empty(BIND_FIELD);
    Object library;
    if (!*bind || is_switched_off() || !add_cpus(&state.launch.cpus, value_in(environ, CPUS))
        || !find_object(&state, &library))
        return false;
    state.launch.number = NO_NUMBER;
    state.launch.cpu_list = copy_permanent(value_in(environ, CPUS));
    state.pid = getpid();
    state.sets_masks = !strings_equal(bind, "none");
    state.pins_threads = strings_equal(bind, "threads");
    state.is_strict = strings_equal(bind, "strict");
    state.keeps_mask = state.pins_threads || strings_equal(bind, "worker");
    state.is_inherited = *field_or_empty(INHERIT_FIELD);
    state.goes_home = strings_equal(value_in(environ, HOME), ON);
    state.gives_way = IS_ONE_OF(value_in(environ, SPIN), SPIN_AUTO, SPIN_NEVER);
    state.is_plain = strings_equal(value_in(environ, ROLE), PLAIN);
    state.pins_when_busy = state.is_plain && state.gives_way;
    state.may_take_any_cores = *field_or_empty(ANY_CORES_FIELD);
    state.shares_pool = !*field_or_empty(SEPARATE_POOLS_FIELD);
    state.cores = field_or_empty(CORES_FIELD);
    state.launch_hash = hash_of_launch(environ);
    state.library = library.path;
    state.preloads = copy_permanent(value_in(environ, PRELOAD));
    state.runtime_preloads = strings_equal(value_in(environ, ROLE), HELPER) ? "" : field_or_empty(RUNTIME_FIELD);
    state.program = field_or_empty(PROGRAM_FIELD);
    state.debug_file = absolute_path_in(DEBUG_FILE);
    state.report_file = absolute_path_in(REPORT_FILE);
    state.launch.share = state.launch.cpus;
    add_cpus(&state.launch.share, value_in(launch_fields(), SHARE_FIELD));
    add_cpus(&state.launch.team, value_in(launch_fields(), TEAM_FIELD));
    return true;
}

/* A launcher behind us may have installed a seccomp filter without libc, which could kill for any call of ours. On
 * another host the launch has tried no filter, and its lists of CPUs are wrong. Linux counts filters from 5.9. */
void check_host_and_sandbox(void)
{
    KEEP_ERRNO;
    int known = number_in(launch_fields(), FILTERS_FIELD);
    if (known == NO_NUMBER || LOAD(state.is_sandboxed))
        return;
    if (!is_on_described_host()) {
        debug("has the variables of another host, and pins nothing");
        STORE(state.pins_threads, false);
        known = 0;
    }
    if (number_in_status("\nSeccomp_filters:", 10) > (uint64_t)known)
        STORE(state.is_sandboxed, true);
}

/* The record differs in the variables that ompplace, run inside this worker, makes for another worker. */
bool is_our_launch(StringList environment)
{
    return LOAD(state.role) != ROLE_NONE && hash_of_launch(environment) == state.launch_hash;
}

/* We never give a worker its whole share, so there that mask is the program's own. */
bool has_mask_of_placement(pid_t thread, const Placement *placement)
{
    return has_affinity(thread, &placement->cpus)
           || (LOAD(state.role) != ROLE_WORKER && has_affinity(thread, &placement->share));
}

/* False if the program has given the calling thread a mask of its own. Under a parent any mask will do that
 * has all the workers' CPUs, since one that is started from variables alone has no narrower one. */
bool has_our_mask(void)
{
    return has_mask_of_placement(0, LOAD(state.placement))
           || (state.parentage != NO_PARENT && has_all_cpus_of(0, &state.launch.cpus));
}

bool may_pin_thread(pid_t thread)
{
    return has_mask_of_placement(thread, LOAD(state.placement)) && has_default_scheduler(thread);
}

/* From Linux 6.2 a mask that was set is remembered, and the thread no longer grows with its cpuset: user_cpus_ptr
 * in kernel/sched. So where the cpuset alone has confined the process, its threads get every CPU back. */
void choose_unpinned_mask(void)
{
    static bool has_learned;
    assert_locked();
    if (has_learned || !state.is_plain || !has_affinity(0, &state.launch.cpus))
        return;
    has_learned = true;
    memset(&all_cpus, 0xff, sizeof all_cpus);
    if (set_affinity(0, &all_cpus) && has_affinity(0, &state.launch.cpus))
        STORE(unpinned_mask, &all_cpus);
    else
        set_affinity(0, &state.launch.cpus);
}

void unpin_thread(pid_t thread)
{
    const Mask *mask = LOAD(unpinned_mask);
    set_affinity(thread, mask ? mask : &LOAD(state.placement)->cpus);
}

static void check_lock_rule(bool is_true)
{
#ifdef OMPPLACE_CHECKED
    if (!is_true)
        abort();
#endif
    (void)is_true;
}

void assert_locked(void)
{
    check_lock_rule(holds_lock);
}

void block_signals(sigset_t *before)
{
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGSYS); /* A seccomp filter's trap kills a thread that blocks it: force_sig_seccomp. */
    pthread_sigmask(SIG_BLOCK, &all, before);
}

void note_signals_blocked(void)
{
    has_blocked_signals = true;
}

void lock_state(void)
{
    sigset_t before = {0};
    check_lock_rule(!holds_lock);
    if (!has_blocked_signals)
        block_signals(&before);
    pthread_mutex_lock(&lock);
    holders_signals = before;
    holds_lock = true;
}

void unlock_state(void)
{
    assert_locked();
    sigset_t before = holders_signals;
    holds_lock = false;
    pthread_mutex_unlock(&lock);
    if (!has_blocked_signals)
        pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Its holder, if any, was another thread. It is not held across a fork, as others' handlers may need it. */
void reset_lock_in_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

void append_to_debug_file(const char *format, ...)
{
    KEEP_ERRNO;
    char line[320];
    va_list arguments;
    int64_t now = read_clock(CLOCK_REALTIME) / MS;
    int seconds = (int)(now / 1000 % 86400);
    int size = snprintf(line, sizeof line, "%02d:%02d:%02d.%03dZ %d/%d %.40s: ", seconds / 3600, seconds / 60 % 60,
                        seconds % 60, (int)(now % 1000), getpid(), own_thread_id(), program_invocation_short_name);
    va_start(arguments, format);
    vsnprintf(line + size, sizeof line - size - 1, format, arguments);
    va_end(arguments);
    make_printable(line);
    append_to_file(state.debug_file, strcat(line, "\n"));
}

bool writes_to_stderr(void)
{
    return strings_equal(state.debug_file, STDERR_PATH) || strings_equal(state.report_file, STDERR_PATH);
}
