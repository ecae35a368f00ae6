#include "members.h"

Member members[MOST_CPUS];
PER_THREAD Member *own_record;

static int standings[MOST_CPUS], slots_used, living;

static bool change(const Member *member, int from, Standing to)
{
    return __atomic_compare_exchange_n(&standings[member - members], &from, to, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

const void *this_leader(void)
{
    return &own_record;
}

Member *new_member(Member description)
{
    for (int slot = 0; slot < MOST_CPUS; slot++) {
        if (LOAD(standings[slot]) != FREE_SLOT || !change(&members[slot], FREE_SLOT, STARTING))
            continue;
        members[slot] = description;
        __atomic_add_fetch(&living, 1, __ATOMIC_ACQ_REL);
        for (int used = LOAD(slots_used); used <= slot;)
            __atomic_compare_exchange_n(&slots_used, &used, slot + 1, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
        return &members[slot];
    }
    return NULL;
}

int count_slots(void)
{
    return LOAD(slots_used);
}

bool has_living_members(void)
{
    return LOAD(living);
}

bool is_enrolled(const Member *member)
{
    return LOAD(standings[member - members]) == ENROLLED;
}

void note_as_running(Member *member)
{
    change(member, STARTING, RUNNING);
}

bool enrol(Member *member, Standing from)
{
    return LOAD(standings[member - members]) == (int)from && change(member, from, ENROLLED);
}

bool leave_unless_enrolled(Member *member)
{
    if (!change(member, RUNNING, FREE_SLOT) && !change(member, STARTING, FREE_SLOT))
        return false;
    __atomic_sub_fetch(&living, 1, __ATOMIC_ACQ_REL);
    return true;
}

void leave(Member *member)
{
    change(member, ENROLLED, FREE_SLOT);
    __atomic_sub_fetch(&living, 1, __ATOMIC_ACQ_REL);
}

void forget_members_in_fork(void)
{
    memset(standings, 0, slots_used * sizeof *standings);
    slots_used = living = 0;
    own_record = NULL;
}
