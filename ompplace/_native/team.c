/* A member is a thread that a runtime has started, and its leader is the thread that it was started by.
 * The leader for whose team the process has places is the owner. Each of its members has a seat, one of those
 * CPUs. Another is the owner's home, and nobody's seat. A mask that the program has set is never touched.
 */
#include "team.h"
#include "host.h"
#include "places.h"
#include "spinning.h"
#include "state.h"

struct Member {
    const Runtime *runtime; /* NULL in a free slot */
    void *(*body)(void *), *argument;
    const void *leader; /* NULL once that has ended. libomp then lends the thread to the next leader. */
    pid_t leaders_thread;
    pid_t thread; /* 0 until it has settled */
    int seat;
    bool may_pin, is_starting_child, is_nested, has_member_for_leader;
};

static Member members[MOST_CPUS];
static int slots_used;
static bool has_wanted_pins;
/* For each CPU, a bit for each runtime with a member there. One leader runs one team at a time. */
static uint16_t seats[MOST_CPUS];
_Static_assert(MOST_RUNTIMES <= 16, "a bit for each runtime");

static const void *owner;
static int home;
static bool is_giving_way;

static pthread_key_t leader_key;
static PER_THREAD Member *own_record;
static PER_THREAD char identity; /* Its address stands for the thread. */

#define EACH_MEMBER(member)                                                                                   \
    for (Member *member = members; member < members + slots_used; member++)                                   \
        if (member->runtime)

bool is_member(void)
{
    return own_record;
}

static bool can_give_way(const Member *member)
{
    Waiting waiting = waiting_of(member->runtime);
    return waiting == SPINS_UNLESS_CROWDED || (waiting == SLEEPS && member->seat != NO_CPU);
}

/* A thread that goes on spinning keeps its pin, since two such threads on one CPU are far slower. */
static bool is_to_float(const Member *member)
{
    return member->seat == NO_CPU || member->is_starting_child || (is_giving_way && can_give_way(member));
}

/* Whoever has confined the leader, be it the program or `fix`, may have chosen our very CPU for the member. */
static bool has_moved_leader(const Member *member)
{
    return !may_use_all(member->leaders_thread, &state.placement->cpus);
}

static void unpin(const Member *member)
{
    if (member->seat != NO_CPU && member->thread && is_pinned_to(member->thread, member->seat))
        set_mask(member->thread, &state.placement->cpus);
}

static void pin(const Member *member)
{
    assert_locked();
    bool floats = !is_to_float(member) && member->thread && floats_in(member->thread, state.placement);
    if (floats && pin_to(member->thread, member->seat))
        debug("thread %d is pinned to CPU %d", member->thread, member->seat);
}

static void give_seat(Member *member)
{
    assert_locked();
    if (!owner || member->leader != owner || !member->may_pin || member->seat != NO_CPU)
        return;
    int bit = 1 << member->runtime->number, cpu = NO_CPU;
    do
        cpu = next_cpu(&places.cpus, cpu);
    while (cpu != NO_CPU && (cpu == home || seats[cpu] & bit));
    if (cpu == NO_CPU)
        return;
    STORE(seats[cpu], seats[cpu] | bit);
    STORE(member->seat, cpu);
    pin(member);
}

static void take_seat_away(Member *member)
{
    assert_locked();
    if (member->seat == NO_CPU)
        return;
    unpin(member);
    STORE(seats[member->seat], seats[member->seat] & ~(1 << member->runtime->number));
    STORE(member->seat, NO_CPU);
}

static void give_up_places(void)
{
    EACH_MEMBER(member)
        take_seat_away(member);
    drop_places();
    STORE(owner, NULL);
}

static void end_leader(void *unused)
{
    (void)unused;
    lock_state();
    EACH_MEMBER(member) {
        if (member->leader == &identity) {
            take_seat_away(member);
            member->leader = NULL;
        }
    }
    if (owner == &identity) {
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
    pthread_setspecific(leader_key, &identity);
}

/* A watcher for each nested region would cost many times as much as the region. */
static bool is_to_be_watched(const Member *member)
{
    Waiting waiting = waiting_of(member->runtime);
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

static void find_own_cpus(const Member *one, Mask *own)
{
    bool is_running;
    int cpu = cpu_of(one->leaders_thread, &is_running);
    if (is_running)
        add_cpu(own, cpu);
    EACH_MEMBER(member) {
        if (member->leader == one->leader && (cpu = cpu_of(member->thread, &is_running), is_running))
            add_cpu(own, cpu);
    }
}

/* For the team of this `one` member. Without `busy`, nothing is known of others' work. */
static void take_places_for(const Member *one, int size, const Mask *busy)
{
    static Mask own, others;
    bool is_leader = one->leader == &identity, is_running;
    assert_locked();
    own = owner ? places.cpus : (Mask){0};
    if (owner)
        give_up_places();
    if (busy) {
        find_own_cpus(one, &own);
        CPU_XOR_S(sizeof others, others.part, busy->part, own.part);
        CPU_AND_S(sizeof others, others.part, others.part, busy->part);
    }
    int cpu = is_leader ? sched_getcpu() : cpu_of(one->leaders_thread, &is_running);
    if (size < 2 || !take_places(size, cpu, &own, busy ? &others : NULL))
        return;
    STORE(home, places.home);
    STORE(owner, one->leader);
    debug("the team of thread %d has %d places, from CPU %d", one->leaders_thread, size, home);
    EACH_MEMBER(member)
        give_seat(member);
    if (is_leader && state.goes_home) /* Not every runtime tells us of its regions. */
        go_home();
}

static bool may_have_places(const Member *member)
{
    bool is_free = !owner || owner == member->leader;
    bool is_outermost = !member->is_nested && !member->has_member_for_leader;
    return is_free && is_outermost && member->may_pin && member->leader
           && floats_in(member->leaders_thread, state.placement);
}

/* Nobody should wait here while the host is measured, so where that is needed, it is left to the watcher. */
static void take_places_at_once(const Member *member, int size)
{
    bool has_watcher = state.gives_way && is_to_be_watched(member);
    if (!has_watcher || !roams(size) || !has_unknown_work(size))
        take_places_for(member, size, NULL);
    else if (owner)
        give_up_places();
}

bool has_floating_team(void)
{
    return !LOAD(owner) && LOAD(has_wanted_pins);
}

void pin_team_if_free(const Runtime *runtime)
{
    const Member *one = NULL;
    bool has_new_members = false;
    become_leader();
    lock_state();
    EACH_MEMBER(member) {
        if (!member->leader && member->runtime == runtime && !runtime->is_gnu) {
            member->leader = &identity;
            member->leaders_thread = this_thread();
            has_new_members = true;
        }
        if (member->leader == &identity && member->may_pin && !member->is_nested)
            one = member;
    }
    bool is_left_to_watcher = one && state.gives_way && is_to_be_watched(one) && !has_new_members;
    if (one && !owner && !is_left_to_watcher && may_have_places(one))
        take_places_at_once(one, places_needed(&identity, NULL, 0));
    unlock_state();
}

static const Member *member_of_floating_team(void)
{
    EACH_MEMBER(member) {
        if (!owner && may_have_places(member))
            return member;
    }
    return NULL;
}

bool pin_team_unless_it_roams(void)
{
    lock_state();
    const Member *one = member_of_floating_team();
    int size = one ? places_needed(one->leader, NULL, 0) : 0;
    if (one && !roams(size))
        take_places_for(one, size, NULL);
    bool may_find_cores = one && roams(size) && count_free_cores() >= size;
    unlock_state();
    return may_find_cores;
}

static const Member *member_of_pinned_team(void)
{
    EACH_MEMBER(member) {
        if (owner && member->leader == owner && !has_moved_leader(member))
            return member;
    }
    return NULL;
}

bool may_have_busy_siblings(void)
{
    lock_state();
    bool result = owner && roams(places.count) && have_places_free_siblings();
    unlock_state();
    return result;
}

void pin_team_beside(const Mask *busy)
{
    lock_state();
    const Member *one = member_of_floating_team();
    if (owner && roams(places.count) && are_idle_cores_better(busy))
        one = member_of_pinned_team();
    if (one)
        take_places_for(one, places_needed(one->leader, NULL, 0), busy);
    unlock_state();
}

void review_places(void)
{
    lock_state();
    const Member *one = member_of_pinned_team();
    if (one && are_places_claimed()) {
        debug("another job has claimed some of the team's cores");
        give_up_places();
    } else if (one && places_needed(owner, NULL, 0) < places.count) {
        take_places_for(one, places_needed(owner, NULL, 0), NULL);
    }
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
    int started = size_of_team(&identity, member->runtime->number);
    bool needs_more = !owner || (!member->is_nested && places_for(size ? size : started) > places.count);
    if (started >= places_for(size) && needs_more && may_have_places(member))
        take_places_at_once(member, places_needed(&identity, member->runtime, size ? size : started));
}

Member *add_member(const Runtime *runtime, bool may_pin, int size, void *(*body)(void *), void *argument)
{
    Member *member = members;
    become_leader();
    lock_state();
    while (member < members + slots_used && member->runtime)
        member++;
    if (member == members + COUNT(members)) {
        unlock_state();
        return NULL;
    }
    if (member == members + slots_used)
        slots_used++;
    *member = (Member){runtime, body, argument, &identity, this_thread(), .seat = NO_CPU, .may_pin = may_pin};
    member->is_nested = is_starting_nested_team(runtime);
    member->has_member_for_leader = own_record;
    STORE(has_wanted_pins, has_wanted_pins || may_pin);
    if (state.is_strict && state.role != AS_HELPER)
        hold_strict_places();
    if (may_pin)
        find_places(member, size);
    give_seat(member);
    if (may_pin && member->seat == NO_CPU && size_of_team(&identity, runtime->number) >= size)
        debug("a new thread floats, since %s",
              owner == &identity ? "all seats are taken" : "its team has no places");
    unlock_state();
    return member;
}

void remove_member(void *record)
{
    Member *leaver = record;
    lock_state();
    bool frees_a_seat = leaver->seat != NO_CPU;
    take_seat_away(leaver);
    leaver->runtime = NULL;
    /* A team that shrinks and grows again starts its new threads before the old ones have gone. */
    bool has_owner_members = false;
    EACH_MEMBER(member) {
        has_owner_members |= member->leader == owner;
        if (frees_a_seat)
            give_seat(member);
    }
    if (owner && !has_owner_members)
        give_up_places();
    unlock_state();
}

void settle_member(const Runtime *runtime)
{
    if (!own_record)
        return;
    lock_state();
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

/* The owner may run anywhere in the mask, and the scheduler can leave it far from its team, or on the seat of
 * a member that spins waiting for it. So it moves to its home, and gets its mask back. */
void go_home(void)
{
    if (LOAD(owner) != &identity || LOAD(is_giving_way))
        return;
    KEEP_ERRNO;
    if (sched_getcpu() == LOAD(home))
        return;
    const Placement *placement = LOAD(state.placement);
    const Mask *mask = has_mask(0, &placement->cpus) ? &placement->cpus : &placement->share;
    if (floats_in(0, placement) && pin_to(0, LOAD(home)))
        set_mask(0, mask);
}

/* This may run after vfork, so it takes no lock. */
static bool is_on_own_seat(void)
{
    int seat = own_record ? LOAD(own_record->seat) : NO_CPU;
    return seat != NO_CPU && is_pinned_to(0, seat);
}

bool is_own_seat(size_t size, const cpu_set_t *cpus)
{
    int seat = own_record ? LOAD(own_record->seat) : NO_CPU;
    return seat != NO_CPU && CPU_COUNT_S(size, cpus) == 1 && CPU_ISSET_S(seat, size, cpus);
}

/* After vfork or _Fork the record is another thread's, and the lock may be held for ever. */
static bool owns_record(void)
{
    return own_record && own_record->thread == this_thread();
}

void unpin_for_child(void)
{
    if (owns_record()) {
        lock_state();
        own_record->is_starting_child = true;
        unlock_state();
    }
    if (is_on_own_seat())
        set_mask(0, &LOAD(state.placement)->cpus);
}

void pin_again(void)
{
    if (!owns_record())
        return;
    lock_state();
    own_record->is_starting_child = false;
    pin(own_record);
    unlock_state();
}

static void leave_alone(Member *member)
{
    take_seat_away(member);
    member->may_pin = false;
}

void unpin_for_good(void)
{
    lock_state();
    EACH_MEMBER(member)
        leave_alone(member);
    if (owner)
        give_up_places();
    unlock_state();
}

static bool has_left_seat(const Member *member)
{
    return !is_to_float(member) && member->thread && !is_pinned_to(member->thread, member->seat);
}

void set_pinning(bool pins)
{
    assert_locked();
    if (pins && !is_giving_way) /* Unpinning is tried again, since a leader may be confined for a moment. */
        return;
    /* Once the others float too, nothing would show that such a mask is the program's. */
    EACH_MEMBER(member) {
        if (has_left_seat(member))
            leave_alone(member);
    }
    STORE(is_giving_way, !pins);
    EACH_MEMBER(member) {
        if (!is_to_float(member))
            pin(member);
        else if (member->seat != NO_CPU && !has_moved_leader(member))
            unpin(member);
    }
}

int list_threads_that_can_give_way(pid_t threads[MOST_TEAM_THREADS])
{
    pid_t *next = threads, last_leader = 0;
    lock_state();
    for (const Member *member = members; member < members + slots_used; member++) {
        bool is_listed = member->runtime && can_give_way(member);
        bool has_new_leader = is_listed && member->leader && member->leaders_thread != last_leader;
        *next++ = is_listed ? member->thread : 0;
        *next++ = has_new_leader ? last_leader = member->leaders_thread : 0;
    }
    unlock_state();
    return (int)(next - threads);
}

static bool has_member_that(bool (*is_wanted)(const Member *))
{
    bool has_one = false;
    lock_state();
    EACH_MEMBER(member)
        has_one |= is_wanted(member);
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
    if (!slots_used)
        return;
    unpin_for_child();
    forget_places_in_fork();
    memset(seats, 0, sizeof seats);
    slots_used = 0;
    has_wanted_pins = false;
    own_record = NULL;
    owner = NULL;
}
