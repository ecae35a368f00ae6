#include "state.h"
#include "objects.h"
#include "validity.h"
#include "variables.h"

#include <stdarg.h>

State state = {.placement = &state.launch, .debug_file = "", .report_file = ""};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sigset_t holders_signals;
static PER_THREAD bool holds_lock, has_blocked_signals;
static Mask all_cpus;
static const Mask *floating_mask; /* NULL for the placement's */

static const char *copy_of(const char *name)
{
    return lasting_copy(value_in(environ, name));
}

/* False if the variables are not those of a launch. */
bool read_state(void)
{
    const char *bind = value_in(environ, BIND);
    Object library;
    if (is_switched_off() || !add_cpus(&state.launch.cpus, value_in(environ, CPUS)) || !find_object(&state, &library))
        return false;
    state.launch.number = NO_NUMBER;
    state.launch.cpu_list = copy_of(CPUS);
    state.pid = getpid();
    state.sets_masks = !same(bind, "none");
    state.pins_threads = same(bind, "threads");
    state.is_strict = same(bind, "strict");
    state.keeps_mask = state.pins_threads || same(bind, "worker");
    state.is_inherited = same(value_in(environ, INHERIT), ON);
    state.goes_home = same(value_in(environ, HOME), ON);
    state.gives_way = IS_ONE_OF(value_in(environ, SPIN), SPIN_AUTO, SPIN_NEVER);
    state.is_plain = same(value_in(environ, ROLE), PLAIN);
    state.earns_pins = state.is_plain && state.gives_way;
    state.may_roam = same(value_in(environ, ROAM), ON);
    state.shares_pool = !same(value_in(environ, SHARE_POOL), OFF);
    state.cores = copy_of(CORES);
    state.depth = copy_of(DEPTH);
    state.library = library.path;
    state.preloads = copy_of(PRELOAD);
    state.runtime_preloads = copy_of(RUNTIME);
    state.program = copy_of(PROGRAM);
    state.debug_file = absolute_path_in(DEBUG_FILE);
    state.report_file = absolute_path_in(REPORT_FILE);
    state.launch.share = state.launch.cpus;
    add_cpus(&state.launch.share, value_in(environ, SHARE));
    add_cpus(&state.launch.team, value_in(environ, TEAM));
    return true;
}

/* A launcher behind us may have installed a seccomp filter without libc, which could kill for any call of ours. On
 * another host the launch has tried no filter, and its lists of CPUs are wrong. Linux counts filters from 5.9. */
void check_surroundings(void)
{
    KEEP_ERRNO;
    int known = number_in(environ, FILTERS);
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

/* The depth differs in the variables that ompplace, run inside this worker, makes for another worker. */
bool is_our_launch(List environment)
{
    return LOAD(state.role) != AS_STRANGER && same(value_in(environment, DEPTH), state.depth);
}

/* We never give a worker its whole share, so there that mask is the program's own. */
bool floats_in(pid_t thread, const Placement *placement)
{
    return has_mask(thread, &placement->cpus)
           || (LOAD(state.role) != AS_WORKER && has_mask(thread, &placement->share));
}

/* False if the program has given the calling thread a mask of its own. Under a parent any mask will do that
 * has all the workers' CPUs, since one that is started from variables alone has no narrower one. */
bool has_our_mask(void)
{
    return floats_in(0, LOAD(state.placement))
           || (state.parentage != NO_PARENT && may_use_all(0, &state.launch.cpus));
}

bool is_ours_to_place(pid_t thread)
{
    return floats_in(thread, LOAD(state.placement)) && has_usual_class(thread);
}

/* From Linux 6.2 a mask that was set is remembered, and the thread no longer grows with its cpuset: user_cpus_ptr
 * in kernel/sched. So where the cpuset alone has confined the process, its threads get every CPU back. */
void learn_how_to_float(void)
{
    static bool has_learned;
    assert_locked();
    if (has_learned || !state.is_plain || !has_mask(0, &state.launch.cpus))
        return;
    has_learned = true;
    memset(&all_cpus, 0xff, sizeof all_cpus);
    if (set_mask(0, &all_cpus) && has_mask(0, &state.launch.cpus))
        STORE(floating_mask, &all_cpus);
    else
        set_mask(0, &state.launch.cpus);
}

void let_float(pid_t thread)
{
    const Mask *mask = LOAD(floating_mask);
    set_mask(thread, mask ? mask : &LOAD(state.placement)->cpus);
}

static void require(bool is_true)
{
#ifdef OMPPLACE_CHECKED
    if (!is_true)
        abort();
#endif
    (void)is_true;
}

void assert_locked(void)
{
    require(holds_lock);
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
    require(!holds_lock);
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
    int64_t now = time_on(CLOCK_REALTIME) / MS;
    int seconds = (int)(now / 1000 % 86400);
    int size = snprintf(line, sizeof line, "%02d:%02d:%02d.%03dZ %d/%d %.40s: ", seconds / 3600, seconds / 60 % 60,
                        seconds % 60, (int)(now % 1000), getpid(), this_thread(), program_invocation_short_name);
    va_start(arguments, format);
    vsnprintf(line + size, sizeof line - size - 1, format, arguments);
    va_end(arguments);
    make_printable(line);
    append_to_file(state.debug_file, strcat(line, "\n"));
}

bool writes_to_stderr(void)
{
    return same(state.debug_file, STDERR_PATH) || same(state.report_file, STDERR_PATH);
}
