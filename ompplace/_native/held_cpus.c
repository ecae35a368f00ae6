/* Chooses the CPUs for this process's pinned team, and holds a lock on their cores that the whole host sees. That
 * keeps two jobs from pinning to the same core. It runs whenever team.c pins a team or unpins it. */
#include "held_cpus.h"
#include "host_load.h"
#include "locks.h"
#include "state.h"

/* Another team may take the same cores between our look and our lock. */
enum { MAX_TRIES = 4 };

HeldCpus held;
static Lock *lock;
static bool holds_strict_places;
static Mask unusable, whole_cores; /* The stack may be small. */

static int count_allowed_cores(void)
{
    static bool has_read;
    assert_locked();
    if (!has_read)
        read_cores(state.cores);
    has_read = true;
    return count_cores(&state.placement->cpus);
}

int count_cpus_for_team(int threads)
{
    int planned = count_cpus(&state.placement->team), cores = count_allowed_cores();
    int most = planned && cores > planned ? cores : planned;
    if (state.is_plain) { /* Its planned team has one CPU of each core. */
        whole_cores = state.placement->team;
        add_siblings(&whole_cores);
        most = count_cpus(&whole_cores);
    }
    return threads < most ? threads : most;
}

bool takes_any_cores(int size)
{
    return state.may_take_any_cores && size < count_allowed_cores();
}

static void find_unusable(const Mask *busy)
{
    unusable = busy ? *busy : (Mask){0};
    add_pinned_cpus(&unusable);
    add_claimed_cpus(&unusable);
}

int count_free_cores(void)
{
    find_unusable(NULL);
    return count_allowed_cores() - count_cores(&unusable);
}

bool are_enough_cores_free(int size)
{
    return count_free_cores() >= (size < count_allowed_cores() ? size : count_allowed_cores());
}

bool has_unknown_work(int own_threads)
{
    int running = count_running_threads();
    if (running <= own_threads)
        return false;
    memset(&unusable, 0, sizeof unusable);
    add_pinned_cpus(&unusable);
    return running > own_threads + count_cores(&unusable);
}

bool are_held_cpus_claimed(void)
{
    whole_cores = held.cpus;
    add_siblings(&whole_cores);
    memset(&unusable, 0, sizeof unusable);
    add_claimed_cpus(&unusable);
    return count_common_cpus(&whole_cores, &unusable);
}

static void find_unused_siblings(void)
{
    whole_cores = held.cpus;
    add_siblings(&whole_cores);
    remove_cpus(&whole_cores, &held.cpus);
}

bool have_held_cpus_unused_siblings(void)
{
    find_unused_siblings();
    return count_cpus(&whole_cores);
}

bool are_idle_cores_better(const Mask *busy)
{
    find_unused_siblings();
    return count_common_cpus(&whole_cores, busy) && count_cores(busy) < count_allowed_cores();
}

static bool lock_held_cpus(int size)
{
    whole_cores = held.cpus;
    add_siblings(&whole_cores);
    if (!(lock = lock_cpus(PINS, 0, &whole_cores)))
        return false;
    held.count = size;
    if (are_held_cpus_claimed())
        release_held_cpus();
    return held.count;
}

static bool acquire_planned_cpus(const CoreRequest *request)
{
    const Mask *team = &state.placement->team;
    memset(&held.cpus, 0, sizeof held.cpus);
    for (int cpu = NO_CPU, count = 0; count < request->size && (cpu = next_cpu(team, cpu)) != NO_CPU; count++)
        add_cpu(&held.cpus, cpu);
    if (state.is_plain)
        add_siblings_for(request, &held.cpus);
    held.home = next_cpu(team, NO_CPU);
    return count_cpus(&held.cpus) == request->size && lock_held_cpus(request->size);
}

bool acquire_cpus(int size, int primary_cpu, const TeamLocation *team, const Mask *busy)
{
    CoreRequest request = {size, &state.placement->cpus, &unusable, team, primary_cpu};
    if (!takes_any_cores(size) && acquire_planned_cpus(&request))
        return true;
    bool has_a_choice = size < count_allowed_cores() || size > count_cpus(&state.placement->team);
    for (int tries = 0; has_a_choice && tries < MAX_TRIES; tries++) {
        find_unusable(busy);
        if ((held.home = choose_cores(&request, &held.cpus)) == NO_CPU)
            return false;
        if (lock_held_cpus(size))
            return true;
    }
    return false;
}

void release_held_cpus(void)
{
    assert_locked();
    release_lock(lock);
    held.count = 0;
}

/* The runtime pins that team by itself, whoever else is there. Others can at least keep away. */
void hold_strict_places(void)
{
    if (holds_strict_places)
        return;
    count_allowed_cores();
    whole_cores = state.placement->team;
    add_siblings(&whole_cores);
    holds_strict_places = lock_cpus(PINS, 0, &whole_cores);
}

void forget_held_cpus_in_fork(void)
{
    held.count = 0;
    holds_strict_places = false;
}
