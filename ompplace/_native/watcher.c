/* Starts and ends the watcher, the only thread that this library adds. Under a spelled-out plan it lives as long as
 * a team does. Otherwise a primary thread starts it once its team has been busy for a while, and it ends when that
 * is idle again. So a process without a busy team has no thread of ours. crowding.c has what the watcher does. */
#include "watcher.h"
#include "crowding.h"
#include "next.h"
#include "state.h"
#include "team.h"

#include <sys/syscall.h>

static const int64_t
    EARNING_TIME = 20 * MS,  /* A watcher's start and end take less than a hundredth of that. */
    LONGEST_PAUSE = 10 * MS; /* between regions that counts as work: about libgomp's spin, and a tick of the clock */

enum { STACK_SIZE = 64 * 1024 };

static pthread_mutex_t watchers_lock = PTHREAD_MUTEX_INITIALIZER; /* for starting and ending it */
static pthread_t watcher;
static pid_t watchers_thread;
static sigset_t starters_signals;
static bool has_watcher; /* that is yet to be joined */
static bool is_watching, is_stopped_for_good;

static PER_THREAD bool is_starting_watcher;
static PER_THREAD int64_t last_event, busy_time;

static void *run_watcher(void *unused)
{
    watchers_thread = own_thread_id();
    note_signals_blocked();
    if (!watch_teams(&starters_signals))
        STORE(is_stopped_for_good, true);
    STORE(is_watching, false);
    return unused;
}

/* glibc takes the program's thread-local data out of the stack, however large that is: allocate_stack in nptl. */
#ifdef __GLIBC__
size_t __pthread_get_minstack(const pthread_attr_t *attributes);
DECLARE_NEXT(__pthread_get_minstack)
#endif

static size_t least_stack(const pthread_attr_t *attributes)
{
#ifdef __GLIBC__
    if (NEXT(__pthread_get_minstack))
        return NEXT(__pthread_get_minstack)(attributes);
#endif
    (void)attributes;
    return 0;
}

static void start_watcher(void)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE + least_stack(&attributes));
    set_stop_request(false);
    STORE(is_watching, true);
    block_signals(&starters_signals); /* The new thread inherits that, and so takes none of the program's. */
    is_starting_watcher = true;
    has_watcher = !pthread_create(&watcher, &attributes, run_watcher, NULL);
    is_starting_watcher = false;
    pthread_sigmask(SIG_SETMASK, &starters_signals, NULL);
    pthread_attr_destroy(&attributes);
    if (!has_watcher)
        STORE(is_watching, false);
}

static void end_watcher(void)
{
    int cancel_state;
    set_stop_request(true);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_join(watcher, NULL);
    pthread_setcancelstate(cancel_state, NULL);
    has_watcher = false;
}

/* The last member waits for the watcher's end. That must not be a process's last thread, which would then call
 * exit without the program's descriptors. */
void start_or_stop_watcher(void)
{
    if (state.pins_when_busy && has_living_members() && !LOAD(state.is_sandboxed))
        return;
    KEEP_ERRNO;
    pthread_mutex_lock(&watchers_lock);
    bool is_wanted = !state.pins_when_busy && !LOAD(state.is_sandboxed) && has_team_to_watch();
    if (is_wanted && !has_watcher)
        start_watcher();
    else if (!is_wanted && has_watcher)
        end_watcher();
    pthread_mutex_unlock(&watchers_lock);
}

static void start_earned_watcher(void)
{
    KEEP_ERRNO;
    pthread_mutex_lock(&watchers_lock);
    if (!LOAD(is_watching) && !LOAD(is_stopped_for_good) && !LOAD(state.is_sandboxed) && has_living_members()) {
        if (has_watcher)
            end_watcher();
        debug("has a busy team, and starts to watch it");
        start_watcher();
    }
    pthread_mutex_unlock(&watchers_lock);
}

/* The coarse clock is read without a system call. */
static void count_time(bool was_in_region)
{
    if (!state.pins_when_busy || LOAD(is_watching) || is_member())
        return;
    int64_t now = read_clock(CLOCK_MONOTONIC_COARSE), gap = last_event ? now - last_event : 0;
    last_event = now;
    busy_time += was_in_region || gap <= LONGEST_PAUSE ? gap : -(gap < busy_time ? gap : busy_time);
    if (busy_time >= EARNING_TIME && has_started_a_team()) {
        busy_time = last_event = 0;
        start_earned_watcher();
    }
}

void note_region_start(void)
{
    count_time(false);
}

void note_thread_start(void)
{
    last_event = read_clock(CLOCK_MONOTONIC_COARSE);
}

void note_work_in_region(void)
{
    count_time(true);
}

/* A thread counts against limits for a moment after it has been joined, since the kernel wakes the joiner in
 * mm_release and lowers the counts only in release_task. Under a debugger that can be long. */
static void wait_until_gone(pid_t thread)
{
    int64_t end = read_clock(CLOCK_MONOTONIC) + 1000 * MS;
    while (!syscall(SYS_tgkill, getpid(), thread, 0) && read_clock(CLOCK_MONOTONIC) < end)
        sched_yield();
}

bool stop_watcher_for_good(void)
{
    if (is_starting_watcher)
        return false;
    pthread_mutex_lock(&watchers_lock);
    bool had_watcher = has_watcher;
    STORE(is_stopped_for_good, true);
    if (has_watcher) {
        end_watcher();
        wait_until_gone(watchers_thread);
    }
    pthread_mutex_unlock(&watchers_lock);
    return had_watcher;
}

static void after_member(void *unused)
{
    (void)unused;
    start_or_stop_watcher();
}

void *run_watched_member(void *member)
{
    void *result;
    pthread_cleanup_push(after_member, NULL);
    result = run_member(member);
    pthread_cleanup_pop(true);
    return result;
}

void forget_watcher_in_fork(void)
{
    watchers_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    has_watcher = is_watching = false;
    busy_time = 0;
    if (count_runtimes())
        stop_giving_way();
}
