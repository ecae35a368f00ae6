/* Assigns one of the held CPUs to each member of the pinned team, and sets that thread's mask. It runs when team.c
 * pins a team, when a team gives way, and around the start of a thread or program, which must not inherit a pin. A
 * thread whose mask or scheduling class the program has set is never touched. */
#include "pinning.h"
#include "cores.h"
#include "held_cpus.h"
#include "spinning.h"
#include "state.h"

/* For each CPU, a bit for each runtime with a member there. One primary thread runs one team at a time. */
static uint16_t runtimes_on_cpu[MAX_CPUS];
_Static_assert(MAX_RUNTIMES <= 16, "a bit for each runtime");

static const void *pinned_teams_primary;
static int home;
static bool is_giving_way;

const void *pinned_primary(void)
{
    return LOAD(pinned_teams_primary);
}

bool can_give_way(const Member *member)
{
    SpinControl spin = spin_control_of(member->runtime);
    return spin == SPIN_MANAGED || (spin == SPIN_NONE && member->assigned_cpu != NO_CPU);
}

/* A thread that goes on spinning keeps its pin, since two such threads on one CPU are far slower. */
static bool should_be_unpinned(const Member *member)
{
    return member->assigned_cpu == NO_CPU || member->is_starting_child || (is_giving_way && can_give_way(member));
}

/* Whoever has confined the primary thread, be it the program or `fix`, may have chosen our very CPU for the member. */
bool has_confined_primary(const Member *member)
{
    return !has_all_cpus_of(member->primary_thread_id, &state.placement->cpus);
}

static void unpin_member(Member *member)
{
    if (member->is_pinned && is_pinned_to(member->thread, member->assigned_cpu))
        unpin_thread(member->thread);
    member->is_pinned = false;
}

void pin_member(Member *member)
{
    assert_locked();
    if (should_be_unpinned(member) || !member->thread || !may_pin_thread(member->thread))
        return;
    if ((member->is_pinned = pin_to(member->thread, member->assigned_cpu)))
        debug("thread %d is pinned to CPU %d", member->thread, member->assigned_cpu);
}

/* Of the held CPUs that no runtime in the bits of `taken` uses. NO_CPU if none is that close. */
static int held_cpu_near(int cpu, Distance distance, int taken)
{
    for (int held_cpu = NO_CPU; (held_cpu = next_cpu(&held.cpus, held_cpu)) != NO_CPU;)
        if (held_cpu != home && !(runtimes_on_cpu[held_cpu] & taken) && are_within(cpu, held_cpu, distance))
            return held_cpu;
    return NO_CPU;
}

static void assign_cpu_within(Member *member, Distance distance)
{
    assert_locked();
    if (!pinned_teams_primary || member->primary != pinned_teams_primary || !member->may_pin
        || member->assigned_cpu != NO_CPU)
        return;
    int bit = 1 << member->runtime->number, cpu = held_cpu_near(member->last_cpu, distance, bit);
    if (cpu == NO_CPU)
        return;
    STORE(runtimes_on_cpu[cpu], runtimes_on_cpu[cpu] | bit);
    STORE(member->assigned_cpu, cpu);
    pin_member(member);
}

void assign_cpu(Member *member)
{
    assign_cpu_within(member, SAME_HOST);
}

/* The memory that a thread has first touched is on the node where it has been running. Each round goes further
 * afield, so that no thread takes the CPU of one that is there already. */
void assign_team_cpus(const void *primary, int primary_cpu)
{
    int primarys_cpu = primary_cpu == NO_CPU ? held.home : NO_CPU;
    STORE(home, NO_CPU);
    for (Distance distance = 0; primarys_cpu == NO_CPU; distance++)
        primarys_cpu = held_cpu_near(primary_cpu, distance, 0);
    STORE(home, primarys_cpu);
    STORE(pinned_teams_primary, primary);
    for (Distance distance = primary_cpu == NO_CPU ? SAME_HOST : 0; distance <= SAME_HOST; distance++)
        EACH_MEMBER(member)
            assign_cpu_within(member, distance);
}

void unassign_cpu(Member *member)
{
    assert_locked();
    if (member->assigned_cpu == NO_CPU)
        return;
    unpin_member(member);
    int cpu = member->assigned_cpu;
    STORE(runtimes_on_cpu[cpu], runtimes_on_cpu[cpu] & ~(1 << member->runtime->number));
    STORE(member->assigned_cpu, NO_CPU);
}

void unpin_team(void)
{
    EACH_MEMBER(member)
        unassign_cpu(member);
    if (pinned_teams_primary)
        release_held_cpus();
    STORE(pinned_teams_primary, NULL);
}

/* Where nobody has planned the CPUs, the program's own pins could be anywhere among ours. So all of those go. */
void leave_affinity_to_program(Member *member)
{
    if (state.is_plain && pinned_teams_primary && member->primary == pinned_teams_primary)
        unpin_team();
    unassign_cpu(member);
    member->may_pin = false;
    member->is_placed_by_program = true;
}

static bool was_moved_by_program(const Member *member)
{
    return member->is_pinned && !should_be_unpinned(member) && !is_pinned_to(member->thread, member->assigned_cpu);
}

void set_pinning(bool pins)
{
    assert_locked();
    if (pins && !is_giving_way) /* Unpinning is tried again, since a primary thread may be confined for a moment. */
        return;
    /* Once the others float too, nothing would show that such a mask is the program's. */
    EACH_MEMBER(member) {
        if (was_moved_by_program(member))
            leave_affinity_to_program(member);
    }
    STORE(is_giving_way, !pins);
    EACH_MEMBER(member) {
        if (!should_be_unpinned(member))
            pin_member(member);
        else if (member->is_pinned && !has_confined_primary(member))
            unpin_member(member);
    }
}

/* The primary thread may run anywhere in the mask, and the scheduler can leave it far from its team, or on the CPU
 * of a member that spins waiting for it. So it moves to its home, and gets its mask back. */
void move_primary_home(void)
{
    if (LOAD(pinned_teams_primary) != own_primary_token() || LOAD(is_giving_way))
        return;
    KEEP_ERRNO;
    int cpu = LOAD(home);
    if (cpu == NO_CPU || sched_getcpu() == cpu)
        return;
    const Placement *placement = LOAD(state.placement);
    bool has_share = !has_affinity(0, &placement->cpus);
    if (may_pin_thread(0) && pin_to(0, cpu))
        has_share ? (void)set_affinity(0, &placement->share) : unpin_thread(0);
}

bool is_own_assigned_cpu(size_t size, const cpu_set_t *cpus)
{
    int assigned_cpu = own_record ? LOAD(own_record->assigned_cpu) : NO_CPU;
    return assigned_cpu != NO_CPU && CPU_COUNT_S(size, cpus) == 1 && CPU_ISSET_S(assigned_cpu, size, cpus);
}

/* After vfork or _Fork the record is another thread's, and the lock may be held for ever. */
static bool owns_record(void)
{
    return own_record && own_record->thread == own_thread_id();
}

/* A member that has no CPU yet takes the lock too, or the watcher could pin it in the meantime. */
void unpin_for_child(void)
{
    if (owns_record()) {
        lock_state();
        own_record->is_starting_child = true;
        unlock_state();
    }
    int assigned_cpu = own_record ? LOAD(own_record->assigned_cpu) : NO_CPU;
    if (assigned_cpu != NO_CPU && is_pinned_to(0, assigned_cpu))
        unpin_thread(0);
}

void repin_after_child(void)
{
    if (!owns_record())
        return;
    lock_state();
    own_record->is_starting_child = false;
    pin_member(own_record);
    unlock_state();
}

void forget_pins_in_fork(void)
{
    unpin_for_child();
    forget_held_cpus_in_fork();
    memset(runtimes_on_cpu, 0, sizeof runtimes_on_cpu);
    pinned_teams_primary = NULL;
}
