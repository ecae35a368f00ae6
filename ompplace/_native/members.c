/* The table of the threads that the runtimes have started. A slot is taken in pthread_create and freed as the
 * thread ends. Both are done by atomic operations, so that a short-lived team pays for no lock or system call. */
#include "members.h"

Member members[MAX_CPUS];
PER_THREAD Member *own_record;

static int statuses[MAX_CPUS], slots_used, living;

static bool change_status(const Member *member, int from, MemberStatus to)
{
    return __atomic_compare_exchange_n(&statuses[member - members], &from, to, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

const void *own_primary_token(void)
{
    return &own_record;
}

Member *new_member(Member description)
{
    for (int slot = 0; slot < MAX_CPUS; slot++) {
        if (LOAD(statuses[slot]) != FREE_SLOT || !change_status(&members[slot], FREE_SLOT, STARTING))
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

bool is_registered(const Member *member)
{
    return LOAD(statuses[member - members]) == REGISTERED;
}

void note_as_running(Member *member)
{
    change_status(member, STARTING, RUNNING);
}

bool register_member(Member *member, MemberStatus from)
{
    return LOAD(statuses[member - members]) == (int)from && change_status(member, from, REGISTERED);
}

bool free_unless_registered(Member *member)
{
    if (!change_status(member, RUNNING, FREE_SLOT) && !change_status(member, STARTING, FREE_SLOT))
        return false;
    __atomic_sub_fetch(&living, 1, __ATOMIC_ACQ_REL);
    return true;
}

void free_member(Member *member)
{
    change_status(member, REGISTERED, FREE_SLOT);
    __atomic_sub_fetch(&living, 1, __ATOMIC_ACQ_REL);
}

void forget_members_in_fork(void)
{
    memset(statuses, 0, slots_used * sizeof *statuses);
    slots_used = living = 0;
    own_record = NULL;
}
