/* A crowded team is first only unpinned, and then runs as it would without us. That is its trial. Sleeping
 * between regions can make a team ten times as slow, so it rests only if a trial shows heavy crowding. Threads
 * that sleep always wait a little as they wake, so only another trial can tell that the rival has gone. */
#include "crowding.h"
#include "delays.h"
#include "host.h"
#include "seats.h"
#include "spinning.h"
#include "state.h"
#include "team.h"

#include <sys/prctl.h>

static const int64_t
    /* A rival on a thread's CPU builds this backlog in 40 to 65 ms, and a passing command does not. */
    CROWDED_BACKLOG = 15 * MS,
    LOOK_INTERVAL = 30 * MS, IDLE_LOOK_INTERVAL = 80 * MS,
    LONGEST_INTERVAL = 500 * MS,
    TIME_TO_SEE_WORK = 500 * MS, /* The leader that has started the watcher may be about to pause. */
    /* A trial must outlast a quota's period of 100 ms. */
    TRIAL_BACKLOG = 8 * MS, TRIAL_INTERVAL = 10 * MS, TRIAL_LENGTH = 200 * MS,
    RELAPSE_BACKLOG = 20 * MS, /* Right after a rest, this much of the heavy one is proof enough. */
    /* Rests double while trials end early. The longest and a trial together stay under a second. */
    SHORTEST_REST = 10 * MS, LONGEST_REST = 640 * MS,
    REVIEW_INTERVAL = 150 * MS; /* of the places, against other jobs' pins and claims */

/* Reading every CPU's load takes milliseconds on a large host, which an idle or a pinned team rarely spends. */
enum { IDLE_REVIEWS_A_MEASUREMENT = 16, PINNED_REVIEWS_A_MEASUREMENT = 4 };

/* While a team is pinned, one member pays for the watcher. That gets this part of the time, and may save some. */
enum { TIMES_OWN_WORK = 400, MOST_SAVED_MS = 2000 };

static int is_dismissed;
static sigset_t blocked_signals; /* in the program's thread that started the watcher */

void set_dismissed(bool is_to_stop)
{
    STORE(is_dismissed, is_to_stop);
    if (is_to_stop)
        wake_waiter(&is_dismissed);
}

/* A profiler or a garbage collector may signal each thread, and wait for its answer. Signals for the process as a
 * whole stay blocked, since those are for the program's own threads. */
static void take_own_signals(void)
{
    sigset_t pending;
    sigemptyset(&pending);
    if (sigpending(&pending) || sigisemptyset(&pending))
        return;
    uint64_t own = number_in_status("\nSigPnd:", 16);
    for (int number = 1; number <= 64; number++)
        if (!(own >> (number - 1) & 1) || sigismember(&blocked_signals, number))
            sigdelset(&pending, number);
    pthread_sigmask(SIG_UNBLOCK, &pending, NULL);
    pthread_sigmask(SIG_BLOCK, &pending, NULL);
}

/* False if the watcher is to stop. */
static bool sleep_for(int64_t time)
{
    wait_while_equal(&is_dismissed, false, time);
    take_own_signals();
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

static Manner present_manner;
static int64_t last_look;

static void restart_looking(int64_t heavy)
{
    restart_delays(heavy);
    last_look = time_on(CLOCK_MONOTONIC);
}

static Delays look(void)
{
    Delays delays = read_delays();
    int64_t now = time_on(CLOCK_MONOTONIC);
    TeamState team_state = present_manner == SLEEPING   ? TEAM_SLEEPING
                           : present_manner == FLOATING ? TEAM_GIVING_WAY
                           : owner_of_places()          ? TEAM_PINNED
                                                        : TEAM_UNPINNED;
    if (delays.has_busy_member || delays.light)
        report_activity(team_state, now - last_look, delays.activity);
    last_look = now;
    return delays;
}

static void set_teams(Manner manner)
{
    present_manner = manner;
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

typedef struct {
    int64_t worked, earliest_look;
} Pace;

/* Lengthens the interval, if the watcher has used more than its part. */
static int64_t paced(Pace *pace, int64_t interval)
{
    int64_t now = time_on(CLOCK_MONOTONIC), worked = time_on(CLOCK_THREAD_CPUTIME_ID);
    if (pace->earliest_look < now - MOST_SAVED_MS * MS)
        pace->earliest_look = now - MOST_SAVED_MS * MS;
    pace->earliest_look += TIMES_OWN_WORK * (worked - pace->worked);
    pace->worked = worked;
    if (pace->earliest_look > now + LONGEST_INTERVAL)
        pace->earliest_look = now + LONGEST_INTERVAL;
    return pace->earliest_look - now > interval ? pace->earliest_look - now : interval;
}

/* Gives the heavy backlog too, since the crowding has begun to build that. */
static bool wait_for_crowding(int64_t *heavy)
{
    int64_t begun = time_on(CLOCK_MONOTONIC);
    Pace pace = {.worked = time_on(CLOCK_THREAD_CPUTIME_ID)};
    Reviews reviews = {0};
    restart_looking(0);
    for (bool was_busy = true;;) {
        show(has_team_that_spins_regardless() ? WATCHER_CANNOT : WATCHER_SPINS);
        if (!sleep_for(paced(&pace, was_busy ? LOOK_INTERVAL : IDLE_LOOK_INTERVAL)))
            return false;
        Delays delays = look();
        *heavy = delays.heavy;
        if (delays.light >= CROWDED_BACKLOG)
            return true;
        if (state.earns_pins && time_on(CLOCK_MONOTONIC) - begun > TIME_TO_SEE_WORK && !has_team_to_watch())
            return false;
        if (delays.has_busy_member && !was_busy)
            reviews.next_time = 0;
        was_busy = delays.has_busy_member;
        tend_places(&reviews, !was_busy);
    }
}

/* While the threads wait even without spinning, a trial is all but sure to fail. A young rest is checked often,
 * since its rival may be a burst, and sleeping beside nobody is what costs most. */
static void rest_for(int64_t least)
{
    set_teams(SLEEPING);
    review_places();
    for (int64_t rested = 0; rested < LONGEST_REST;) {
        int64_t interval = rested < TRIAL_LENGTH ? TRIAL_INTERVAL : LOOK_INTERVAL;
        restart_looking(0);
        rested += interval;
        if (!sleep_for(interval) || (!look().light && rested >= least))
            return;
    }
}

typedef enum { CLEAR, LIGHT, HEAVY } Crowding;

/* Spinning in a heavy crowd wastes CPU time, so after a rest the watcher looks more often. */
static Crowding run_trial(int64_t *heavy, int64_t interval)
{
    int64_t end = time_on(CLOCK_MONOTONIC) + TRIAL_LENGTH;
    Crowding crowding = CLEAR;
    set_teams(FLOATING);
    review_places();
    restart_looking(*heavy);
    for (int readings = 0; time_on(CLOCK_MONOTONIC) < end || readings < readings_for_all_threads(); readings++) {
        if (!sleep_for(time_on(CLOCK_MONOTONIC) < end ? interval : LOOK_INTERVAL))
            break;
        Delays delays = look();
        if ((*heavy = delays.heavy) >= HEAVY_BACKLOG)
            return HEAVY;
        if (delays.light >= TRIAL_BACKLOG)
            crowding = LIGHT;
    }
    return crowding;
}

static bool give_way_until_clear(int64_t heavy)
{
    int64_t rest = SHORTEST_REST;
    Crowding crowding = LIGHT;
    debug("its teams are crowded, and give way");
    show(WATCHER_YIELDS);
    while (!LOAD(is_dismissed)) {
        int64_t begun = time_on(CLOCK_MONOTONIC);
        crowding = run_trial(&heavy, crowding == HEAVY ? TRIAL_INTERVAL : LOOK_INTERVAL);
        if (crowding == CLEAR)
            return !LOAD(is_dismissed);
        if (time_on(CLOCK_MONOTONIC) - begun >= TRIAL_LENGTH / 2) /* This crowd comes and goes. */
            rest = SHORTEST_REST;
        if (crowding == HEAVY) {
            rest_for(rest);
            heavy = HEAVY_BACKLOG - RELAPSE_BACKLOG;
            rest = rest < LONGEST_REST ? 2 * rest : rest;
        }
    }
    return false;
}

void stop_giving_way(void)
{
    set_teams(PINNED);
}

bool watch_teams(const sigset_t *programs_blocked_signals)
{
    blocked_signals = *programs_blocked_signals;
    if (!open_delays()) {
        debug("cannot see its threads wait, so its teams never give way");
        show(WATCHER_CANNOT);
        for (Reviews reviews = {0}; !state.earns_pins && sleep_for(IDLE_LOOK_INTERVAL);)
            tend_places(&reviews, true);
        return false;
    }
    for (int64_t heavy; wait_for_crowding(&heavy) && give_way_until_clear(heavy);) {
        debug("its teams are no longer crowded");
        drop_roaming_places();
        set_teams(PINNED);
    }
    return_earned_places();
    set_teams(PINNED);
    return true;
}
