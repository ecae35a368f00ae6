/* The loop of the watcher thread. It pins busy teams, and makes them give way while they wait for CPUs, since
 * pinned or spinning threads are far slower on CPUs that they share.
 *
 * A crowded team is first only unpinned, and then runs as it would without us. That is a probe. Sleeping between
 * regions can make a team ten times as slow, so it sleeps only if a probe shows heavy crowding. Threads that sleep
 * always wait a little as they wake, so only another probe can tell that the rival has gone. docs/crowding.md has
 * the thresholds. */
#include "crowding.h"
#include "schedstat.h"
#include "host_load.h"
#include "pinning.h"
#include "spinning.h"
#include "state.h"
#include "team.h"

#include <sys/prctl.h>

static const int64_t
    /* A rival on a thread's CPU builds this excess delay in 40 to 65 ms, and a passing command does not. */
    CROWDED_DELAY = 15 * MS,
    SAMPLE_INTERVAL = 30 * MS, IDLE_SAMPLE_INTERVAL = 80 * MS,
    LONGEST_INTERVAL = 500 * MS,
    TIME_TO_SEE_WORK = 500 * MS, /* The primary thread that has started the watcher may be about to pause. */
    /* A probe must outlast a quota's period of 100 ms. */
    PROBE_DELAY = 8 * MS, PROBE_INTERVAL = 10 * MS, PROBE_LENGTH = 200 * MS,
    RELAPSE_DELAY = 20 * MS, /* Right after a sleep, this much of the team's is proof enough. */
    /* The time between probes doubles while they fail at once. It stays under a second. */
    MIN_BACKOFF = 10 * MS, MAX_BACKOFF = 640 * MS,
    REVIEW_INTERVAL = 150 * MS; /* of the held CPUs, against other jobs' pins and claims */

/* Reading every CPU's load takes milliseconds on a large host, which an idle or a pinned team rarely spends. */
enum { IDLE_REVIEWS_A_MEASUREMENT = 16, PINNED_REVIEWS_A_MEASUREMENT = 4 };

/* While a team is pinned, one member pays for the watcher. That gets this part of the time, and may save some. */
enum { CPU_BUDGET_DIVISOR = 400, MAX_SAVED_MS = 2000 };

static int has_stop_request;
static sigset_t blocked_signals; /* in the program's thread that started the watcher */

void set_stop_request(bool is_to_stop)
{
    STORE(has_stop_request, is_to_stop);
    if (is_to_stop)
        futex_wake(&has_stop_request);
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
static bool pause_watcher(int64_t time)
{
    futex_wait(&has_stop_request, false, time);
    take_own_signals();
    return !LOAD(has_stop_request);
}

/* The watcher's name is how `check` and `ps -T` see the state. */
static void set_watcher_name(const char *name)
{
    static PER_THREAD const char *shown;
    if (name != shown)
        prctl(PR_SET_NAME, shown = name);
}

typedef enum {
    MODE_NORMAL,   /* Teams spin, and one may be pinned. */
    MODE_UNPINNED, /* They are crowded, and spin without pins. */
    MODE_PASSIVE,  /* They are heavily crowded, and sleep between regions. */
} TeamMode;

static TeamMode present_mode;
static int64_t last_sample_time;

static void reset_sampling(int64_t team_delay)
{
    reset_schedstat(team_delay);
    last_sample_time = read_clock(CLOCK_MONOTONIC);
}

static SchedstatReading take_sample(void)
{
    SchedstatReading reading = read_schedstat();
    int64_t now = read_clock(CLOCK_MONOTONIC);
    TeamState team_state = pinned_primary() ? TEAM_PINNED : TEAM_UNPINNED;
    if (present_mode != MODE_NORMAL)
        team_state = present_mode == MODE_PASSIVE ? TEAM_SLEEPING : TEAM_CROWDED;
    if (reading.has_busy_member || reading.worst_delay)
        report_activity(team_state, now - last_sample_time, reading.activity);
    last_sample_time = now;
    return reading;
}

static void set_team_mode(TeamMode mode)
{
    present_mode = mode;
    lock_state();
    allow_spinning(mode != MODE_PASSIVE);
    set_pinning(mode == MODE_NORMAL);
    unlock_state();
}

typedef struct {
    int64_t next_time;
    unsigned count;
    bool is_measuring;
} Reviews;

/* For each sample. A team that needs idle cores gets them at the next one. */
static void update_pins(Reviews *reviews, bool is_idle)
{
    static Mask busy;
    int64_t now = read_clock(CLOCK_MONOTONIC);
    if (reviews->is_measuring) {
        read_busy_cpus(&busy);
        pin_team_avoiding(&busy);
        reviews->is_measuring = false;
    } else if (now >= reviews->next_time) {
        reviews->next_time = now + REVIEW_INTERVAL;
        review_held_cpus();
        unsigned count = reviews->count++;
        bool seeks_cores = pin_team_or_ask_for_load() && (!is_idle || count % IDLE_REVIEWS_A_MEASUREMENT == 0);
        bool checks_siblings = !is_idle && count % PINNED_REVIEWS_A_MEASUREMENT == 0 && may_have_busy_siblings();
        if ((reviews->is_measuring = seeks_cores || checks_siblings))
            start_measuring_load();
    }
}

typedef struct {
    int64_t worked, earliest_sample;
} CpuBudget;

/* Lengthens the interval, if the watcher has used more than its part. */
static int64_t interval_within_budget(CpuBudget *budget, int64_t interval)
{
    int64_t now = read_clock(CLOCK_MONOTONIC), worked = read_clock(CLOCK_THREAD_CPUTIME_ID);
    if (budget->earliest_sample < now - MAX_SAVED_MS * MS)
        budget->earliest_sample = now - MAX_SAVED_MS * MS;
    budget->earliest_sample += CPU_BUDGET_DIVISOR * (worked - budget->worked);
    budget->worked = worked;
    if (budget->earliest_sample > now + LONGEST_INTERVAL)
        budget->earliest_sample = now + LONGEST_INTERVAL;
    return budget->earliest_sample - now > interval ? budget->earliest_sample - now : interval;
}

/* True once a thread is crowded, and false if the watcher is to end. `team_delay` gets what has built up by then. */
static bool wait_for_crowding(int64_t *team_delay)
{
    int64_t begun = read_clock(CLOCK_MONOTONIC);
    CpuBudget budget = {.worked = read_clock(CLOCK_THREAD_CPUTIME_ID)};
    Reviews reviews = {0};
    reset_sampling(0);
    for (bool was_busy = true;;) {
        set_watcher_name(has_unmanaged_spinning() ? WATCHER_CANNOT : WATCHER_READY);
        if (!pause_watcher(interval_within_budget(&budget, was_busy ? SAMPLE_INTERVAL : IDLE_SAMPLE_INTERVAL)))
            return false;
        SchedstatReading reading = take_sample();
        *team_delay = reading.team_delay;
        if (reading.worst_delay >= CROWDED_DELAY)
            return true;
        if (state.pins_when_busy && read_clock(CLOCK_MONOTONIC) - begun > TIME_TO_SEE_WORK && !has_team_to_watch())
            return false;
        if (reading.has_busy_member && !was_busy)
            reviews.next_time = 0;
        was_busy = reading.has_busy_member;
        update_pins(&reviews, !was_busy);
    }
}

/* While the threads wait even without spinning, a probe is all but sure to fail. The first part of a backoff is
 * checked often,
 * since its rival may be a burst, and sleeping beside nobody is what costs most. */
static void let_teams_sleep(int64_t least)
{
    set_team_mode(MODE_PASSIVE);
    review_held_cpus();
    for (int64_t slept = 0; slept < MAX_BACKOFF;) {
        int64_t interval = slept < PROBE_LENGTH ? PROBE_INTERVAL : SAMPLE_INTERVAL;
        reset_sampling(0);
        slept += interval;
        if (!pause_watcher(interval) || (!take_sample().worst_delay && slept >= least))
            return;
    }
}

typedef enum { CLEAR, LIGHT, HEAVY } Crowding;

/* Spinning in a heavy crowd wastes CPU time, so after a sleep the watcher samples more often. */
static Crowding probe_crowding(int64_t *team_delay, int64_t interval)
{
    int64_t end = read_clock(CLOCK_MONOTONIC) + PROBE_LENGTH;
    Crowding crowding = CLEAR;
    set_team_mode(MODE_UNPINNED);
    review_held_cpus();
    reset_sampling(*team_delay);
    for (int readings = 0; read_clock(CLOCK_MONOTONIC) < end || readings < readings_for_all_threads(); readings++) {
        if (!pause_watcher(read_clock(CLOCK_MONOTONIC) < end ? interval : SAMPLE_INTERVAL))
            break;
        SchedstatReading reading = take_sample();
        if ((*team_delay = reading.team_delay) >= HEAVY_DELAY)
            return HEAVY;
        if (reading.worst_delay >= PROBE_DELAY)
            crowding = LIGHT;
    }
    return crowding;
}

static bool give_way_until_clear(int64_t team_delay)
{
    int64_t backoff = MIN_BACKOFF;
    Crowding crowding = LIGHT;
    debug("its teams are crowded, and give way");
    set_watcher_name(WATCHER_CROWDED);
    while (!LOAD(has_stop_request)) {
        int64_t begun = read_clock(CLOCK_MONOTONIC);
        crowding = probe_crowding(&team_delay, crowding == HEAVY ? PROBE_INTERVAL : SAMPLE_INTERVAL);
        if (crowding == CLEAR)
            return !LOAD(has_stop_request);
        if (read_clock(CLOCK_MONOTONIC) - begun >= PROBE_LENGTH / 2) /* This crowd comes and goes. */
            backoff = MIN_BACKOFF;
        if (crowding == HEAVY) {
            let_teams_sleep(backoff);
            team_delay = HEAVY_DELAY - RELAPSE_DELAY;
            backoff = backoff < MAX_BACKOFF ? 2 * backoff : backoff;
        }
    }
    return false;
}

void stop_giving_way(void)
{
    set_team_mode(MODE_NORMAL);
}

bool watch_teams(const sigset_t *programs_blocked_signals)
{
    blocked_signals = *programs_blocked_signals;
    if (!open_schedstat()) {
        debug("cannot see its threads wait, so its teams never give way");
        set_watcher_name(WATCHER_CANNOT);
        for (Reviews reviews = {0}; !state.pins_when_busy && pause_watcher(IDLE_SAMPLE_INTERVAL);)
            update_pins(&reviews, true);
        return false;
    }
    for (int64_t team_delay; wait_for_crowding(&team_delay) && give_way_until_clear(team_delay);) {
        debug("its teams are no longer crowded");
        unpin_team_on_any_cores();
        set_team_mode(MODE_NORMAL);
    }
    unpin_earned_team();
    set_team_mode(MODE_NORMAL);
    return true;
}
