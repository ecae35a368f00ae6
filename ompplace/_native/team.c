/* Decides which team of this process is pinned, and when. It runs as a runtime's threads start and end, and in the
 * watcher.
 *
 * Under a spelled-out plan a team is pinned as it starts. Otherwise it must earn that: the watcher pins it once it
 * has seen it at work, and unpins it when it has been idle for a while. So short-lived and idle teams hold no
 * cores. */
#include "team.h"
#include "host_load.h"
#include "held_cpus.h"
#include "pinning.h"
#include "spinning.h"
#include "state.h"

static const int64_t
    IDLE_TIME = 2000 * MS,   /* longer than the serial steps of a job that is at work */
    SHRINK_TIME = 1000 * MS; /* A library may change its team's size at every call. */

enum { CLASSES_A_REVIEW = 8 };

static bool has_wanted_pins;
static int64_t full_size_time; /* when the pinned team last needed all its CPUs */

static pthread_key_t primary_key;
static PER_THREAD bool is_primary, has_registered_members;

bool is_member(void)
{
    return own_record;
}

bool has_started_a_team(void)
{
    return is_primary;
}

static void end_primary(void *unused)
{
    (void)unused;
    if (!has_registered_members && pinned_primary() != own_primary_token()) /* libgomp ends them by itself. */
        return;
    lock_state();
    EACH_MEMBER(member) {
        if (member->primary == own_primary_token()) {
            unassign_cpu(member);
            member->primary = NULL;
        }
    }
    if (pinned_primary() == own_primary_token()) {
        unpin_team();
        debug("the pinned team has ended");
    }
    unlock_state();
}

static void make_primary_key(void)
{
    pthread_key_create(&primary_key, end_primary);
}

static void become_primary(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_primary_key);
    pthread_setspecific(primary_key, own_primary_token());
    is_primary = true;
}

static bool has_worked_lately(const Member *member)
{
    return member->busy_time && read_clock(CLOCK_MONOTONIC_COARSE) - member->busy_time < IDLE_TIME;
}

/* A watcher for each nested region would cost many times as much as the region. */
static bool is_to_be_watched(const Member *member)
{
    SpinControl spin = spin_control_of(member->runtime);
    if (state.pins_when_busy)
        return has_worked_lately(member);
    return !member->is_nested && (spin == SPIN_NONE ? member->may_pin : spin != SPIN_BY_USER);
}

/* Its primary thread and its members in one runtime. */
static int size_of_team(const void *primary, int runtime)
{
    int size = 1;
    EACH_MEMBER(member)
        size += member->primary == primary && member->may_pin && member->runtime->number == runtime;
    return size;
}

/* In a runtime that is `starting` a team, threads of its last one may not have ended yet. */
static int count_cpus_needed(const void *primary, const Runtime *starting, int size)
{
    for (int runtime = 0; runtime < count_runtimes(); runtime++)
        if ((!starting || runtime != starting->number) && size_of_team(primary, runtime) > size)
            size = size_of_team(primary, runtime);
    return count_cpus_for_team(size);
}

static void add_thread_location(TeamLocation *team, pid_t thread, int *cpu)
{
    bool is_running;
    if ((*cpu = last_cpu_of(thread, &is_running)) == NO_CPU)
        return;
    team->cpus[team->count++] = (short)*cpu;
    if (is_running)
        add_cpu(&team->own, *cpu);
}

/* Gives the primary thread's CPU. */
static int locate_team(const Member *one, TeamLocation *team)
{
    int primary_cpu;
    add_thread_location(team, one->primary_thread_id, &primary_cpu);
    EACH_MEMBER(member) {
        if (member->primary == one->primary && member->thread && team->count < MAX_CPUS)
            add_thread_location(team, member->thread, &member->last_cpu);
    }
    return primary_cpu;
}

static bool has_thread_placed_by_program(const void *primary)
{
    EACH_MEMBER(member) {
        if (member->primary == primary && member->thread && !member->is_pinned && !member->is_placed_by_program
            && !may_pin_thread(member->thread))
            leave_affinity_to_program(member);
        if (member->primary == primary && member->is_placed_by_program)
            return true;
    }
    return false;
}

/* For the team of this `one` member. Without `busy`, nothing is known of others' work. */
static void pin_team(const Member *one, int size, const Mask *busy)
{
    static TeamLocation team;
    static Mask others;
    bool is_caller = one->primary == own_primary_token(), is_running;
    assert_locked();
    team.own = pinned_primary() ? held.cpus : (Mask){0};
    team.count = 0;
    if (pinned_primary())
        unpin_team();
    if (size < 2 || (state.pins_when_busy && !are_enough_cores_free(size)))
        return;
    int cpu = busy || state.pins_when_busy ? locate_team(one, &team)
              : is_caller              ? sched_getcpu()
                                       : last_cpu_of(one->primary_thread_id, &is_running);
    if (!state.pins_when_busy) /* A new team has touched no memory, and is best off near its primary thread. */
        team.count = 0;
    if (busy) {
        others = *busy;
        remove_cpus(&others, &team.own);
    }
    if ((state.pins_when_busy && has_thread_placed_by_program(one->primary))
        || !acquire_cpus(size, cpu, &team, busy ? &others : NULL))
        return;
    debug("the team of thread %d is pinned, on %d CPUs", one->primary_thread_id, size);
    full_size_time = read_clock(CLOCK_MONOTONIC_COARSE);
    choose_unpinned_mask();
    assign_team_cpus(one->primary, team.count ? cpu : NO_CPU);
    if (is_caller && state.goes_home) /* Not every runtime tells us of its regions. */
        move_primary_home();
}

static bool wants_pinning(const Member *member)
{
    bool is_free = !pinned_primary() || pinned_primary() == member->primary;
    bool is_outermost = !member->is_nested && !member->is_started_by_member;
    return is_free && is_outermost && member->may_pin && member->primary
           && (!state.pins_when_busy || has_worked_lately(member));
}

static bool may_pin_team_of(const Member *member)
{
    return wants_pinning(member) && may_pin_thread(member->primary_thread_id);
}

/* Nobody should wait here while the host is measured, so where that is needed, it is left to the watcher. */
static void pin_team_at_start(const Member *member, int size)
{
    bool has_watcher = state.gives_way && is_to_be_watched(member);
    if (!has_watcher || !takes_any_cores(size) || !has_unknown_work(size))
        pin_team(member, size, NULL);
    else if (pinned_primary())
        unpin_team();
}

bool has_floating_team(void)
{
    return !pinned_primary() && LOAD(has_wanted_pins);
}

void pin_team_if_free(const Runtime *runtime)
{
    const Member *one = NULL;
    bool has_new_members = false;
    become_primary();
    lock_state();
    EACH_MEMBER(member) {
        if (!member->primary && member->runtime == runtime && !runtime->is_gnu) {
            member->primary = own_primary_token();
            member->primary_thread_id = thread_id_of(pthread_self());
            has_new_members = has_registered_members = true;
        }
        if (member->primary == own_primary_token() && member->may_pin && !member->is_nested)
            one = member;
    }
    bool is_left_to_watcher = one && state.gives_way && is_to_be_watched(one) && !has_new_members;
    if (one && !pinned_primary() && !state.pins_when_busy && !is_left_to_watcher && may_pin_team_of(one))
        pin_team_at_start(one, count_cpus_needed(own_primary_token(), NULL, 0));
    unlock_state();
}

static const Member *member_of_floating_team(void)
{
    const void *refused = NULL; /* A team's members mostly lie side by side. */
    EACH_MEMBER(member) {
        if (pinned_primary() || member->primary == refused || !wants_pinning(member))
            continue;
        if (may_pin_thread(member->primary_thread_id))
            return member;
        refused = member->primary;
    }
    return NULL;
}

bool pin_team_or_ask_for_load(void)
{
    lock_state();
    const Member *one = member_of_floating_team();
    int size = one ? count_cpus_needed(one->primary, NULL, 0) : 0;
    bool must_measure =
        one && takes_any_cores(size) && (!state.pins_when_busy || has_unknown_work(size + 1 /* the watcher */));
    if (one && !must_measure)
        pin_team(one, size, NULL);
    bool may_find_cores = must_measure && count_free_cores() >= size;
    unlock_state();
    return may_find_cores;
}

static const Member *member_of_pinned_team(void)
{
    EACH_MEMBER(member) {
        if (pinned_primary() && member->primary == pinned_primary())
            return has_confined_primary(member) ? NULL : member;
    }
    return NULL;
}

bool may_have_busy_siblings(void)
{
    lock_state();
    bool result = pinned_primary() && takes_any_cores(held.count) && have_held_cpus_unused_siblings();
    unlock_state();
    return result;
}

void pin_team_avoiding(const Mask *busy)
{
    lock_state();
    const Member *one = member_of_floating_team();
    if (pinned_primary() && takes_any_cores(held.count) && are_idle_cores_better(busy))
        one = member_of_pinned_team();
    if (one)
        pin_team(one, count_cpus_needed(one->primary, NULL, 0), busy);
    unlock_state();
}

static bool is_pinned_team_at_work(void)
{
    EACH_MEMBER(member) {
        if (member->primary == pinned_primary() && has_worked_lately(member))
            return true;
    }
    return false;
}

/* A real-time thread that is pinned could wait for ever behind another. There is no hook for every way to become
 * one, so a few are asked at each review. */
static void leave_rescheduled_threads_to_program(void)
{
    static int next_slot;
    for (int asked = 0; asked < CLASSES_A_REVIEW && asked < count_slots(); asked++) {
        Member *member = &members[next_slot++ % count_slots()];
        if (is_registered(member) && member->assigned_cpu != NO_CPU && member->thread
            && !has_default_scheduler(member->thread))
            leave_affinity_to_program(member);
    }
    next_slot %= count_slots() + !count_slots();
}

static bool needs_other_size(void)
{
    int needed = count_cpus_needed(pinned_primary(), NULL, 0);
    int64_t now = read_clock(CLOCK_MONOTONIC_COARSE);
    if (needed >= held.count)
        full_size_time = now;
    if (!state.pins_when_busy) /* It has taken more as it grew. */
        return needed < held.count;
    return needed > held.count || now - full_size_time > SHRINK_TIME;
}

void review_held_cpus(void)
{
    lock_state();
    leave_rescheduled_threads_to_program();
    const Member *one = member_of_pinned_team();
    if (state.pins_when_busy && pinned_primary() && !is_pinned_team_at_work()) {
        debug("the pinned team is idle, and releases its CPUs");
        unpin_team();
    } else if (one && are_held_cpus_claimed()) {
        debug("another job has claimed some of the team's cores");
        unpin_team();
    } else if (one && needs_other_size()) {
        pin_team(one, count_cpus_needed(one->primary, NULL, 0), NULL);
    }
    unlock_state();
}

void unpin_earned_team(void)
{
    lock_state();
    if (state.pins_when_busy)
        unpin_team();
    unlock_state();
}

void unpin_team_on_any_cores(void)
{
    lock_state();
    if (member_of_pinned_team() && takes_any_cores(held.count))
        unpin_team();
    unlock_state();
}

/* The CPUs are acquired with the team's last member, and so before its region begins. */
static void pin_team_if_complete(const Member *member, int size)
{
    int started = size_of_team(own_primary_token(), member->runtime->number);
    bool needs_more =
        !pinned_primary() || (!member->is_nested && count_cpus_for_team(size ? size : started) > held.count);
    if (started >= count_cpus_for_team(size) && needs_more && may_pin_team_of(member))
        pin_team_at_start(member, count_cpus_needed(own_primary_token(), member->runtime, size ? size : started));
}

static void register_new_member(Member *member, int size)
{
    lock_state();
    register_member(member, STARTING);
    has_registered_members = true;
    find_spin_count(member->runtime);
    STORE(has_wanted_pins, has_wanted_pins || member->may_pin);
    if (state.is_strict && state.role != ROLE_HELPER)
        hold_strict_places();
    if (member->may_pin && !state.pins_when_busy)
        pin_team_if_complete(member, size);
    assign_cpu(member);
    if (member->may_pin && member->assigned_cpu == NO_CPU
        && size_of_team(own_primary_token(), member->runtime->number) >= size)
        debug("a new thread floats, since %s",
              pinned_primary() == own_primary_token() ? "its team has no free CPU" : "its team is not pinned");
    unlock_state();
}

Member *add_member(const Runtime *runtime, bool may_pin, int size, ThreadBody *body, void *argument)
{
    become_primary();
    Member *member = new_member((Member){
        runtime, body, argument, own_primary_token(), thread_id_of(pthread_self()),
        .may_pin = may_pin,
        .is_nested = is_starting_nested_team(runtime),
        .is_started_by_member = own_record,
        .assigned_cpu = NO_CPU,
        .last_cpu = NO_CPU,
    });
    /* libomp keeps its threads for good, and passes them from one primary thread to the next. */
    if (member && (!state.pins_when_busy || !runtime->is_gnu))
        register_new_member(member, size);
    return member;
}

void remove_member(void *record)
{
    Member *leaver = record;
    if (free_unless_registered(leaver))
        return;
    lock_state();
    bool frees_a_cpu = leaver->assigned_cpu != NO_CPU;
    unassign_cpu(leaver);
    free_member(leaver);
    /* A team that shrinks and grows again starts its new threads before the old ones have gone. */
    bool has_pinned_members = false;
    EACH_MEMBER(member) {
        has_pinned_members |= member->primary == pinned_primary();
        if (frees_a_cpu)
            assign_cpu(member);
    }
    if (pinned_primary() && !has_pinned_members)
        unpin_team();
    unlock_state();
}

void identify_member(const Runtime *runtime)
{
    if (!own_record)
        return;
    if (runtime == own_record->runtime && !is_registered(own_record)) {
        own_record->thread = thread_id_of(pthread_self());
        note_as_running(own_record);
        return;
    }
    lock_state();
    register_member(own_record, RUNNING);
    if (runtime != own_record->runtime) { /* libomp would take this thread's one CPU for all that there are. */
        unassign_cpu(own_record);
        own_record->primary = NULL;
        unlock_state();
        return;
    }
    /* libgomp has followed our place list, which knows of no other team. And libomp gives each thread the mask
     * that the process had when the runtime started. */
    const Placement *placement = state.placement;
    bool has_lost_placement = placement != &state.launch && has_affinity(0, &state.launch.cpus);
    if (own_record->may_pin && (own_record->runtime->has_our_places || has_lost_placement))
        set_affinity(0, &placement->cpus);
    own_record->thread = own_thread_id();
    pin_member(own_record);
    unlock_state();
}

/* A fork has forgotten the record that its thread had. */
static void end_member(void *unused)
{
    Member *member = own_record;
    (void)unused;
    own_record = NULL;
    if (member)
        remove_member(member);
}

void *run_member(void *record)
{
    void *result;
    own_record = record;
    if (own_record->runtime->is_gnu)
        identify_member(own_record->runtime);
    pthread_cleanup_push(end_member, NULL);
    result = own_record->body(own_record->argument);
    pthread_cleanup_pop(true);
    return result;
}

static void register_running_members(void)
{
    for (Member *member = members; member < members + count_slots(); member++) {
        if (register_member(member, RUNNING)) {
            find_spin_count(member->runtime);
            assign_cpu(member);
        }
    }
}

/* By the mask alone we could not tell the program's pin from ours, if it chose the same CPU. */
void leave_thread_to_program(pid_t thread)
{
    lock_state();
    register_running_members();
    EACH_MEMBER(member) {
        if (member->thread == thread)
            leave_affinity_to_program(member);
    }
    unlock_state();
}

void unpin_for_good(void)
{
    lock_state();
    EACH_MEMBER(member)
        leave_affinity_to_program(member);
    if (pinned_primary())
        unpin_team();
    unlock_state();
}

int list_team_threads(WatchedThread threads[MAX_TEAM_THREADS])
{
    WatchedThread *next = threads;
    pid_t last_primary = 0;
    lock_state();
    register_running_members();
    for (const Member *member = members; member < members + count_slots(); member++) {
        bool gives_way = is_registered(member) && can_give_way(member);
        bool has_new_primary = gives_way && member->primary && member->primary_thread_id != last_primary;
        bool is_watched = gives_way || (state.pins_when_busy && is_registered(member));
        *next++ = (WatchedThread){is_watched ? member->thread : 0, gives_way};
        *next++ = (WatchedThread){has_new_primary ? last_primary = member->primary_thread_id : 0, true};
    }
    unlock_state();
    return (int)(next - threads);
}

void note_busy_thread(int position, pid_t thread)
{
    Member *member = &members[position / 2];
    lock_state();
    if (is_registered(member) && member->thread == thread)
        member->busy_time = read_clock(CLOCK_MONOTONIC_COARSE);
    unlock_state();
}

static bool has_member_that(bool (*is_wanted)(const Member *))
{
    bool has_one = false;
    lock_state();
    EACH_MEMBER(member)
        has_one = has_one || is_wanted(member);
    unlock_state();
    return has_one;
}

static bool spins_unmanaged(const Member *member)
{
    return spin_control_of(member->runtime) == SPIN_UNMANAGED;
}

bool has_unmanaged_spinning(void)
{
    return has_member_that(spins_unmanaged);
}

bool has_team_to_watch(void)
{
    return has_member_that(is_to_be_watched);
}

void forget_teams_in_fork(void)
{
    if (!count_slots())
        return;
    forget_pins_in_fork();
    forget_members_in_fork();
    has_wanted_pins = is_primary = false;
}
