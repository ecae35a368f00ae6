/* A crowded team is first only unpinned, and then runs as it would without us. That is its trial. Sleeping
 * between regions can make a team ten times as slow, so it rests only if a trial shows heavy crowding. Threads
 * that sleep always wait a little as they wake, so only another trial can tell that the rival has gone. */
#include "crowding.h"
#include "delays.h"
#include "host.h"
#include "next.h"
#include "spinning.h"
#include "state.h"
#include "team.h"

#include <sys/prctl.h>
#include <sys/syscall.h>

static const int64_t
    /* A rival on a thread's CPU builds this backlog in 40 to 65 ms, and a passing command does not. */
    CROWDED_BACKLOG = 15 * MS,
    LOOK_INTERVAL = 30 * MS, IDLE_LOOK_INTERVAL = 80 * MS,
    IDLE_WORK = MS, /* of the whole process, in one interval */
    /* A trial must outlast a quota's period of 100 ms. */
    TRIAL_BACKLOG = 8 * MS, TRIAL_INTERVAL = 10 * MS, TRIAL_LENGTH = 200 * MS,
    /* A rival builds this one in 90 ms. After a shorter burst, a rest would only begin when it was over. */
    HEAVY_BACKLOG = 14 * MS,
    /* Rests double while trials end early. The longest and a trial together stay under a second. */
    SHORTEST_REST = 40 * MS, LONGEST_REST = 640 * MS,
    RESTING_BACKLOG = MS, /* in a shortest rest; with more, the rival seems to be there still */
    REVIEW_INTERVAL = 150 * MS; /* of the places, against other jobs' pins and claims */

/* Reading every CPU's load takes milliseconds on a large host, which an idle or a pinned team rarely spends. */
enum { IDLE_REVIEWS_A_MEASUREMENT = 16, PINNED_REVIEWS_A_MEASUREMENT = 4 };

enum { STACK_SIZE = 64 * 1024 };

static pthread_mutex_t watchers_lock = PTHREAD_MUTEX_INITIALIZER; /* for starting and ending it */
static pthread_t watcher;
static pid_t watchers_thread;
static bool has_watcher;
static int is_dismissed;
static PER_THREAD bool is_starting_watcher;

/* False if the watcher is to stop. */
static bool sleep_for(int64_t time)
{
    wait_while_equal(&is_dismissed, false, time);
    return !LOAD(is_dismissed);
}

/* The watcher's name is how `check` and `ps -T` see the state. */
static void show(const char *name)
{
    static PER_THREAD const char *shown;
    if (name != shown)
        prctl(PR_SET_NAME, shown = name);
}

typedef enum { PINNED, FLOATING, SLEEPING } Manner;

static void set_teams(Manner manner)
{
    lock_state();
    set_spinning(manner != SLEEPING);
    set_pinning(manner == PINNED);
    unlock_state();
}

typedef struct {
    int64_t next_time;
    unsigned count;
    bool is_measuring;
} Reviews;

/* For each look. A team that needs idle cores gets them at the next one. */
static void tend_places(Reviews *reviews, bool is_idle)
{
    static Mask busy;
    int64_t now = time_on(CLOCK_MONOTONIC);
    if (reviews->is_measuring) {
        read_busy_cpus(&busy);
        pin_team_beside(&busy);
        reviews->is_measuring = false;
    } else if (now >= reviews->next_time) {
        reviews->next_time = now + REVIEW_INTERVAL;
        review_places();
        unsigned count = reviews->count++;
        bool seeks_cores = pin_team_unless_it_roams() && (!is_idle || count % IDLE_REVIEWS_A_MEASUREMENT == 0);
        bool looks_around = !is_idle && count % PINNED_REVIEWS_A_MEASUREMENT == 0 && may_have_busy_siblings();
        if ((reviews->is_measuring = seeks_cores || looks_around))
            start_measuring();
    }
}

static bool wait_for_crowding(void)
{
    int64_t interval = LOOK_INTERVAL, worked = time_on(CLOCK_PROCESS_CPUTIME_ID);
    Reviews reviews = {0};
    restart_delays((Backlog){0});
    while (true) {
        show(has_team_that_spins_regardless() ? WATCHER_CANNOT : WATCHER_SPINS);
        if (!sleep_for(interval))
            return false;
        int64_t before = worked;
        worked = time_on(CLOCK_PROCESS_CPUTIME_ID);
        interval = worked - before < IDLE_WORK ? IDLE_LOOK_INTERVAL : LOOK_INTERVAL;
        if (interval == LOOK_INTERVAL && read_delays().light >= CROWDED_BACKLOG)
            return true;
        tend_places(&reviews, interval == IDLE_LOOK_INTERVAL);
    }
}

/* While the threads wait even without spinning, a trial is all but sure to fail. */
static void rest_for(int64_t least)
{
    set_teams(SLEEPING);
    for (int64_t rested = SHORTEST_REST; rested <= LONGEST_REST; rested += SHORTEST_REST) {
        review_places();
        restart_delays((Backlog){0});
        if (!sleep_for(SHORTEST_REST) || (rested >= least && read_delays().light < RESTING_BACKLOG))
            return;
    }
}

typedef enum { CLEAR, LIGHT, HEAVY } Crowding;

/* Spinning in a heavy crowd wastes CPU time. So where one is likely, a trial starts halfway to its end. */
static Crowding run_trial(bool is_heavy_likely)
{
    int64_t end = time_on(CLOCK_MONOTONIC) + TRIAL_LENGTH;
    Crowding crowding = CLEAR;
    set_teams(FLOATING);
    review_places();
    restart_delays((Backlog){.heavy = is_heavy_likely ? HEAVY_BACKLOG / 2 : 0});
    while (time_on(CLOCK_MONOTONIC) < end && sleep_for(is_heavy_likely ? TRIAL_INTERVAL : LOOK_INTERVAL)) {
        Backlog backlog = read_delays();
        if (backlog.heavy >= HEAVY_BACKLOG)
            return HEAVY;
        if (backlog.light >= TRIAL_BACKLOG)
            crowding = LIGHT;
    }
    return crowding;
}

static bool give_way_until_clear(void)
{
    int64_t rest = SHORTEST_REST;
    bool is_heavy_likely = true;
    debug("its teams are crowded, and give way");
    show(WATCHER_YIELDS);
    while (!LOAD(is_dismissed)) {
        int64_t begun = time_on(CLOCK_MONOTONIC);
        Crowding crowding = run_trial(is_heavy_likely);
        if (crowding == CLEAR)
            return !LOAD(is_dismissed);
        if (time_on(CLOCK_MONOTONIC) - begun >= TRIAL_LENGTH / 2) /* This crowd comes and goes. */
            rest = SHORTEST_REST;
        is_heavy_likely = crowding == HEAVY;
        if (crowding == HEAVY) {
            rest_for(rest);
            rest = rest < LONGEST_REST ? 2 * rest : rest;
        }
    }
    return false;
}

static void *watch(void *unused)
{
    watchers_thread = this_thread();
    if (open_delays()) {
        while (wait_for_crowding() && give_way_until_clear()) {
            debug("its teams are no longer crowded");
            drop_roaming_places();
            set_teams(PINNED);
        }
        set_teams(PINNED);
    } else {
        debug("cannot see its threads wait, so its teams never give way");
        show(WATCHER_CANNOT);
        for (Reviews reviews = {0}; sleep_for(IDLE_LOOK_INTERVAL);)
            tend_places(&reviews, true);
    }
    return unused;
}

/* glibc takes the program's thread-local data out of the stack, however large that is. */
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

static bool start_watcher(void)
{
    pthread_attr_t attributes;
    sigset_t before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE + least_stack(&attributes));
    STORE(is_dismissed, false);
    block_signals(&before); /* The new thread inherits that, and so takes none of the program's. */
    is_starting_watcher = true;
    int error = pthread_create(&watcher, &attributes, watch, NULL);
    is_starting_watcher = false;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

static void end_watcher(void)
{
    int cancel_state;
    STORE(is_dismissed, true);
    wake_waiter(&is_dismissed);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_join(watcher, NULL);
    pthread_setcancelstate(cancel_state, NULL);
    has_watcher = false;
}

void keep_watcher_with_teams(void)
{
    KEEP_ERRNO;
    pthread_mutex_lock(&watchers_lock);
    bool is_wanted = !LOAD(state.is_sandboxed) && has_team_to_watch();
    if (is_wanted && !has_watcher)
        has_watcher = start_watcher();
    else if (!is_wanted && has_watcher)
        end_watcher();
    pthread_mutex_unlock(&watchers_lock);
}

/* A thread counts against limits for a moment after it has been joined. Under a debugger that can be long. */
static void wait_until_gone(pid_t thread)
{
    int64_t end = time_on(CLOCK_MONOTONIC) + 1000 * MS;
    while (!syscall(SYS_tgkill, getpid(), thread, 0) && time_on(CLOCK_MONOTONIC) < end)
        sched_yield();
}

bool dismiss_watcher(void)
{
    if (is_starting_watcher)
        return false;
    pthread_mutex_lock(&watchers_lock);
    bool had_watcher = has_watcher;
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
    keep_watcher_with_teams();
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
    has_watcher = false;
    if (count_runtimes())
        set_teams(PINNED);
}
