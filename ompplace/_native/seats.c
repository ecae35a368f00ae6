/* A thread whose mask or scheduling class the program has set is the program's, and is never touched. */
#include "seats.h"
#include "cores.h"
#include "places.h"
#include "spinning.h"
#include "state.h"

/* For each CPU, a bit for each runtime with a member there. One leader runs one team at a time. */
static uint16_t seats[MOST_CPUS];
_Static_assert(MOST_RUNTIMES <= 16, "a bit for each runtime");

static const void *owner;
static int home;
static bool is_giving_way;

const void *owner_of_places(void)
{
    return LOAD(owner);
}

bool can_give_way(const Member *member)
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
bool has_moved_leader(const Member *member)
{
    return !may_use_all(member->leaders_thread, &state.placement->cpus);
}

static void unpin(Member *member)
{
    if (member->is_pinned && is_pinned_to(member->thread, member->seat))
        let_float(member->thread);
    member->is_pinned = false;
}

void pin(Member *member)
{
    assert_locked();
    if (is_to_float(member) || !member->thread || !is_ours_to_place(member->thread))
        return;
    if ((member->is_pinned = pin_to(member->thread, member->seat)))
        debug("thread %d is pinned to CPU %d", member->thread, member->seat);
}

/* Of the places that are not yet in `taken`. NO_CPU if none is that close. */
static int place_near(int cpu, Closeness closeness, int taken)
{
    for (int place = NO_CPU; (place = next_cpu(&places.cpus, place)) != NO_CPU;)
        if (place != home && !(seats[place] & taken) && are_close(cpu, place, closeness))
            return place;
    return NO_CPU;
}

static void give_seat_within(Member *member, Closeness closeness)
{
    assert_locked();
    if (!owner || member->leader != owner || !member->may_pin || member->seat != NO_CPU)
        return;
    int bit = 1 << member->runtime->number, cpu = place_near(member->last_cpu, closeness, bit);
    if (cpu == NO_CPU)
        return;
    STORE(seats[cpu], seats[cpu] | bit);
    STORE(member->seat, cpu);
    pin(member);
}

void give_seat(Member *member)
{
    give_seat_within(member, ON_ONE_HOST);
}

/* The memory that a thread has first touched is on the node where it has been running. Each round goes further
 * afield, so that no thread takes the CPU of one that is there already. */
void seat_team(const void *leader, int leaders_cpu)
{
    int leaders_place = leaders_cpu == NO_CPU ? places.home : NO_CPU;
    STORE(home, NO_CPU);
    for (Closeness closeness = 0; leaders_place == NO_CPU; closeness++)
        leaders_place = place_near(leaders_cpu, closeness, 0);
    STORE(home, leaders_place);
    STORE(owner, leader);
    for (Closeness closeness = leaders_cpu == NO_CPU ? ON_ONE_HOST : 0; closeness <= ON_ONE_HOST; closeness++)
        EACH_MEMBER(member)
            give_seat_within(member, closeness);
}

void take_seat_away(Member *member)
{
    assert_locked();
    if (member->seat == NO_CPU)
        return;
    unpin(member);
    STORE(seats[member->seat], seats[member->seat] & ~(1 << member->runtime->number));
    STORE(member->seat, NO_CPU);
}

void give_up_places(void)
{
    EACH_MEMBER(member)
        take_seat_away(member);
    if (owner)
        drop_places();
    STORE(owner, NULL);
}

/* Where nobody has planned the places, the program's own pins could be anywhere among ours. So all of those go. */
void leave_alone(Member *member)
{
    if (state.is_plain && owner && member->leader == owner)
        give_up_places();
    take_seat_away(member);
    member->may_pin = false;
    member->is_programs = true;
}

static bool has_left_seat(const Member *member)
{
    return member->is_pinned && !is_to_float(member) && !is_pinned_to(member->thread, member->seat);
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
        else if (member->is_pinned && !has_moved_leader(member))
            unpin(member);
    }
}

/* The owner may run anywhere in the mask, and the scheduler can leave it far from its team, or on the seat of
 * a member that spins waiting for it. So it moves to its home, and gets its mask back. */
void go_home(void)
{
    if (LOAD(owner) != this_leader() || LOAD(is_giving_way))
        return;
    KEEP_ERRNO;
    int cpu = LOAD(home);
    if (cpu == NO_CPU || sched_getcpu() == cpu)
        return;
    const Placement *placement = LOAD(state.placement);
    bool has_share = !has_mask(0, &placement->cpus);
    if (is_ours_to_place(0) && pin_to(0, cpu))
        has_share ? (void)set_mask(0, &placement->share) : let_float(0);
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

/* A member that has no seat yet takes the lock too, or the watcher could pin it in the meantime. */
void unpin_for_child(void)
{
    if (owns_record()) {
        lock_state();
        own_record->is_starting_child = true;
        unlock_state();
    }
    int seat = own_record ? LOAD(own_record->seat) : NO_CPU;
    if (seat != NO_CPU && is_pinned_to(0, seat))
        let_float(0);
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

void forget_seats_in_fork(void)
{
    unpin_for_child();
    forget_places_in_fork();
    memset(seats, 0, sizeof seats);
    owner = NULL;
}
