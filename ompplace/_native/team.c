/* Under a spelled-out plan a team is pinned as it starts. Otherwise it earns its places: the watcher pins it once
 * it has seen it at work, and takes them back when it has been idle for a while. */
#include "team.h"
#include "host.h"
#include "places.h"
#include "seats.h"
#include "spinning.h"
#include "state.h"

static const int64_t
    IDLE_TIME = 2000 * MS,   /* longer than the serial steps of a job that is at work */
    SHRINK_TIME = 1000 * MS; /* A library may change its team's size at every call. */

enum { CLASSES_A_REVIEW = 8 };

static bool has_wanted_pins;
static int64_t full_size_time; /* when the pinned team last needed all its places */

static pthread_key_t leader_key;
static PER_THREAD bool is_leader, has_enrolled_members;

bool is_member(void)
{
    return own_record;
}

bool has_led_a_team(void)
{
    return is_leader;
}

static void end_leader(void *unused)
{
    (void)unused;
    if (!has_enrolled_members && owner_of_places() != this_leader()) /* libgomp ends them by itself. */
        return;
    lock_state();
    EACH_MEMBER(member) {
        if (member->leader == this_leader()) {
            take_seat_away(member);
            member->leader = NULL;
        }
    }
    if (owner_of_places() == this_leader()) {
        give_up_places();
        debug("the pinned team has ended");
    }
    unlock_state();
}

static void make_leader_key(void)
{
    pthread_key_create(&leader_key, end_leader);
}

static void become_leader(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_leader_key);
    pthread_setspecific(leader_key, this_leader());
    is_leader = true;
}

static bool has_worked_lately(const Member *member)
{
    return member->busy_time && time_on(CLOCK_MONOTONIC_COARSE) - member->busy_time < IDLE_TIME;
}

/* A watcher for each nested region would cost many times as much as the region. */
static bool is_to_be_watched(const Member *member)
{
    Waiting waiting = waiting_of(member->runtime);
    if (state.earns_pins)
        return has_worked_lately(member);
    return !member->is_nested && (waiting == SLEEPS ? member->may_pin : waiting != SPINS_BY_CHOICE);
}

/* Its leader and its members in one runtime. */
static int size_of_team(const void *leader, int runtime)
{
    int size = 1;
    EACH_MEMBER(member)
        size += member->leader == leader && member->may_pin && member->runtime->number == runtime;
    return size;
}

/* In a runtime that is `starting` a team, threads of its last one may not have ended yet. */
static int places_needed(const void *leader, const Runtime *starting, int size)
{
    for (int runtime = 0; runtime < count_runtimes(); runtime++)
        if ((!starting || runtime != starting->number) && size_of_team(leader, runtime) > size)
            size = size_of_team(leader, runtime);
    return places_for(size);
}

static void note_whereabouts(Whereabouts *team, pid_t thread, int *cpu)
{
    bool is_running;
    if ((*cpu = cpu_of(thread, &is_running)) == NO_CPU)
        return;
    team->cpus[team->count++] = (short)*cpu;
    if (is_running)
        add_cpu(&team->own, *cpu);
}

/* Gives the leader's CPU. */
static int locate_team(const Member *one, Whereabouts *team)
{
    int leaders_cpu;
    note_whereabouts(team, one->leaders_thread, &leaders_cpu);
    EACH_MEMBER(member) {
        if (member->leader == one->leader && member->thread && team->count < MOST_CPUS)
            note_whereabouts(team, member->thread, &member->last_cpu);
    }
    return leaders_cpu;
}

static bool has_thread_of_programs(const void *leader)
{
    EACH_MEMBER(member) {
        if (member->leader == leader && member->thread && !member->is_pinned && !member->is_programs
            && !is_ours_to_place(member->thread))
            leave_alone(member);
        if (member->leader == leader && member->is_programs)
            return true;
    }
    return false;
}

/* For the team of this `one` member. Without `busy`, nothing is known of others' work. */
static void take_places_for(const Member *one, int size, const Mask *busy)
{
    static Whereabouts team;
    static Mask others;
    bool is_caller = one->leader == this_leader(), is_running;
    assert_locked();
    team.own = owner_of_places() ? places.cpus : (Mask){0};
    team.count = 0;
    if (owner_of_places())
        give_up_places();
    if (size < 2 || (state.earns_pins && !may_find_places(size)))
        return;
    int cpu = busy || state.earns_pins ? locate_team(one, &team)
              : is_caller              ? sched_getcpu()
                                       : cpu_of(one->leaders_thread, &is_running);
    if (!state.earns_pins) /* A new team has touched no memory, and is best off near its leader. */
        team.count = 0;
    if (busy) {
        CPU_XOR_S(sizeof others, others.part, busy->part, team.own.part);
        CPU_AND_S(sizeof others, others.part, others.part, busy->part);
    }
    if ((state.earns_pins && has_thread_of_programs(one->leader))
        || !take_places(size, cpu, &team, busy ? &others : NULL))
        return;
    debug("the team of thread %d has %d places", one->leaders_thread, size);
    full_size_time = time_on(CLOCK_MONOTONIC_COARSE);
    learn_how_to_float();
    seat_team(one->leader, team.count ? cpu : NO_CPU);
    if (is_caller && state.goes_home) /* Not every runtime tells us of its regions. */
        go_home();
}

static bool wants_places(const Member *member)
{
    bool is_free = !owner_of_places() || owner_of_places() == member->leader;
    bool is_outermost = !member->is_nested && !member->has_member_for_leader;
    return is_free && is_outermost && member->may_pin && member->leader
           && (!state.earns_pins || has_worked_lately(member));
}

static bool may_have_places(const Member *member)
{
    return wants_places(member) && is_ours_to_place(member->leaders_thread);
}

/* Nobody should wait here while the host is measured, so where that is needed, it is left to the watcher. */
static void take_places_at_once(const Member *member, int size)
{
    bool has_watcher = state.gives_way && is_to_be_watched(member);
    if (!has_watcher || !roams(size) || !has_unknown_work(size))
        take_places_for(member, size, NULL);
    else if (owner_of_places())
        give_up_places();
}

bool has_floating_team(void)
{
    return !owner_of_places() && LOAD(has_wanted_pins);
}

void pin_team_if_free(const Runtime *runtime)
{
    const Member *one = NULL;
    bool has_new_members = false;
    become_leader();
    lock_state();
    EACH_MEMBER(member) {
        if (!member->leader && member->runtime == runtime && !runtime->is_gnu) {
            member->leader = this_leader();
            member->leaders_thread = id_of(pthread_self());
            has_new_members = has_enrolled_members = true;
        }
        if (member->leader == this_leader() && member->may_pin && !member->is_nested)
            one = member;
    }
    bool is_left_to_watcher = one && state.gives_way && is_to_be_watched(one) && !has_new_members;
    if (one && !owner_of_places() && !state.earns_pins && !is_left_to_watcher && may_have_places(one))
        take_places_at_once(one, places_needed(this_leader(), NULL, 0));
    unlock_state();
}

static const Member *member_of_floating_team(void)
{
    const void *refused = NULL; /* A team's members mostly lie side by side. */
    EACH_MEMBER(member) {
        if (owner_of_places() || member->leader == refused || !wants_places(member))
            continue;
        if (is_ours_to_place(member->leaders_thread))
            return member;
        refused = member->leader;
    }
    return NULL;
}

bool pin_team_unless_it_roams(void)
{
    lock_state();
    const Member *one = member_of_floating_team();
    int size = one ? places_needed(one->leader, NULL, 0) : 0;
    bool must_measure = one && roams(size) && (!state.earns_pins || has_unknown_work(size + 1 /* the watcher */));
    if (one && !must_measure)
        take_places_for(one, size, NULL);
    bool may_find_cores = must_measure && count_free_cores() >= size;
    unlock_state();
    return may_find_cores;
}

static const Member *member_of_pinned_team(void)
{
    EACH_MEMBER(member) {
        if (owner_of_places() && member->leader == owner_of_places())
            return has_moved_leader(member) ? NULL : member;
    }
    return NULL;
}

bool may_have_busy_siblings(void)
{
    lock_state();
    bool result = owner_of_places() && roams(places.count) && have_places_free_siblings();
    unlock_state();
    return result;
}

void pin_team_beside(const Mask *busy)
{
    lock_state();
    const Member *one = member_of_floating_team();
    if (owner_of_places() && roams(places.count) && are_idle_cores_better(busy))
        one = member_of_pinned_team();
    if (one)
        take_places_for(one, places_needed(one->leader, NULL, 0), busy);
    unlock_state();
}

static bool is_pinned_team_at_work(void)
{
    EACH_MEMBER(member) {
        if (member->leader == owner_of_places() && has_worked_lately(member))
            return true;
    }
    return false;
}

/* A real-time thread that is pinned could wait for ever behind another. There is no hook for every way to become
 * one, so a few are asked at each review. */
static void hand_over_other_classes(void)
{
    static int next_slot;
    for (int asked = 0; asked < CLASSES_A_REVIEW && asked < count_slots(); asked++) {
        Member *member = &members[next_slot++ % count_slots()];
        if (is_enrolled(member) && member->seat != NO_CPU && member->thread && !has_usual_class(member->thread))
            leave_alone(member);
    }
    next_slot %= count_slots() + !count_slots();
}

static bool needs_other_size(void)
{
    int needed = places_needed(owner_of_places(), NULL, 0);
    int64_t now = time_on(CLOCK_MONOTONIC_COARSE);
    if (needed >= places.count)
        full_size_time = now;
    if (!state.earns_pins) /* It has taken more as it grew. */
        return needed < places.count;
    return needed > places.count || now - full_size_time > SHRINK_TIME;
}

void review_places(void)
{
    lock_state();
    hand_over_other_classes();
    const Member *one = member_of_pinned_team();
    if (state.earns_pins && owner_of_places() && !is_pinned_team_at_work()) {
        debug("the pinned team is idle, and returns its places");
        give_up_places();
    } else if (one && are_places_claimed()) {
        debug("another job has claimed some of the team's cores");
        give_up_places();
    } else if (one && needs_other_size()) {
        take_places_for(one, places_needed(one->leader, NULL, 0), NULL);
    }
    unlock_state();
}

void return_earned_places(void)
{
    lock_state();
    if (state.earns_pins)
        give_up_places();
    unlock_state();
}

void drop_roaming_places(void)
{
    lock_state();
    if (member_of_pinned_team() && roams(places.count))
        give_up_places();
    unlock_state();
}

/* The places are taken with the team's last member, and so before its region begins. */
static void find_places(const Member *member, int size)
{
    int started = size_of_team(this_leader(), member->runtime->number);
    bool needs_more = !owner_of_places() || (!member->is_nested && places_for(size ? size : started) > places.count);
    if (started >= places_for(size) && needs_more && may_have_places(member))
        take_places_at_once(member, places_needed(this_leader(), member->runtime, size ? size : started));
}

static void enrol_new_member(Member *member, int size)
{
    lock_state();
    enrol(member, STARTING);
    has_enrolled_members = true;
    find_spin_count(member->runtime);
    STORE(has_wanted_pins, has_wanted_pins || member->may_pin);
    if (state.is_strict && state.role != AS_HELPER)
        hold_strict_places();
    if (member->may_pin && !state.earns_pins)
        find_places(member, size);
    give_seat(member);
    if (member->may_pin && member->seat == NO_CPU && size_of_team(this_leader(), member->runtime->number) >= size)
        debug("a new thread floats, since %s",
              owner_of_places() == this_leader() ? "all seats are taken" : "its team has no places");
    unlock_state();
}

Member *add_member(const Runtime *runtime, bool may_pin, int size, ThreadBody *body, void *argument)
{
    become_leader();
    Member *member = new_member((Member){
        runtime, body, argument, this_leader(), id_of(pthread_self()),
        .may_pin = may_pin,
        .is_nested = is_starting_nested_team(runtime),
        .has_member_for_leader = own_record,
        .seat = NO_CPU,
        .last_cpu = NO_CPU,
    });
    /* libomp keeps its threads for good, and passes them from one leader to the next. */
    if (member && (!state.earns_pins || !runtime->is_gnu))
        enrol_new_member(member, size);
    return member;
}

void remove_member(void *record)
{
    Member *leaver = record;
    if (leave_unless_enrolled(leaver))
        return;
    lock_state();
    bool frees_a_seat = leaver->seat != NO_CPU;
    take_seat_away(leaver);
    leave(leaver);
    /* A team that shrinks and grows again starts its new threads before the old ones have gone. */
    bool has_owner_members = false;
    EACH_MEMBER(member) {
        has_owner_members |= member->leader == owner_of_places();
        if (frees_a_seat)
            give_seat(member);
    }
    if (owner_of_places() && !has_owner_members)
        give_up_places();
    unlock_state();
}

void settle_member(const Runtime *runtime)
{
    if (!own_record)
        return;
    if (runtime == own_record->runtime && !is_enrolled(own_record)) {
        own_record->thread = id_of(pthread_self());
        note_as_running(own_record);
        return;
    }
    lock_state();
    enrol(own_record, RUNNING);
    if (runtime != own_record->runtime) { /* libomp would take this thread's one CPU for all that there are. */
        take_seat_away(own_record);
        own_record->leader = NULL;
        unlock_state();
        return;
    }
    /* libgomp has followed our place list, which knows of no other team. And libomp gives each thread the mask
     * that the process had when the runtime started. */
    const Placement *placement = state.placement;
    bool has_lost_placement = placement != &state.launch && has_mask(0, &state.launch.cpus);
    if (own_record->may_pin && (own_record->runtime->has_our_places || has_lost_placement))
        set_mask(0, &placement->cpus);
    own_record->thread = this_thread();
    pin(own_record);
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
        settle_member(own_record->runtime);
    pthread_cleanup_push(end_member, NULL);
    result = own_record->body(own_record->argument);
    pthread_cleanup_pop(true);
    return result;
}

static void enrol_running_members(void)
{
    for (Member *member = members; member < members + count_slots(); member++) {
        if (enrol(member, RUNNING)) {
            find_spin_count(member->runtime);
            give_seat(member);
        }
    }
}

/* By the mask alone we could not tell the program's pin from ours, if it chose the same CPU. */
void hand_over_thread(pid_t thread)
{
    lock_state();
    enrol_running_members();
    EACH_MEMBER(member) {
        if (member->thread == thread)
            leave_alone(member);
    }
    unlock_state();
}

void unpin_for_good(void)
{
    lock_state();
    EACH_MEMBER(member)
        leave_alone(member);
    if (owner_of_places())
        give_up_places();
    unlock_state();
}

int list_team_threads(Watched threads[MOST_TEAM_THREADS])
{
    Watched *next = threads;
    pid_t last_leader = 0;
    lock_state();
    enrol_running_members();
    for (const Member *member = members; member < members + count_slots(); member++) {
        bool gives_way = is_enrolled(member) && can_give_way(member);
        bool has_new_leader = gives_way && member->leader && member->leaders_thread != last_leader;
        *next++ = (Watched){gives_way || (state.earns_pins && is_enrolled(member)) ? member->thread : 0, gives_way};
        *next++ = (Watched){has_new_leader ? last_leader = member->leaders_thread : 0, true};
    }
    unlock_state();
    return (int)(next - threads);
}

void note_busy_thread(int position, pid_t thread)
{
    Member *member = &members[position / 2];
    lock_state();
    if (is_enrolled(member) && member->thread == thread)
        member->busy_time = time_on(CLOCK_MONOTONIC_COARSE);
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

static bool spins_regardless(const Member *member)
{
    return waiting_of(member->runtime) == SPINS_REGARDLESS;
}

bool has_team_that_spins_regardless(void)
{
    return has_member_that(spins_regardless);
}

bool has_team_to_watch(void)
{
    return has_member_that(is_to_be_watched);
}

void forget_teams_in_fork(void)
{
    if (!count_slots())
        return;
    forget_seats_in_fork();
    forget_members_in_fork();
    has_wanted_pins = is_leader = false;
}
