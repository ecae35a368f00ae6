#include "places.h"
#include "host.h"
#include "locks.h"
#include "state.h"

/* Another team may take the same cores between our look and our lock. */
enum { MOST_TRIES = 4 };

Places places;
static Lock *lock;
static bool holds_strict_places;
static Mask unusable, whole; /* The stack may be small. */

static int cores_in_pool(void)
{
    static bool has_read;
    assert_locked();
    if (!has_read)
        read_cores(state.cores);
    has_read = true;
    return count_cores(&state.placement->cpus);
}

int places_for(int threads)
{
    int planned = count_cpus(&state.placement->team), cores = cores_in_pool();
    int most = planned && cores > planned ? cores : planned;
    if (state.is_plain) { /* Its planned team has one CPU of each core. */
        whole = state.placement->team;
        add_siblings(&whole);
        most = count_cpus(&whole);
    }
    return threads < most ? threads : most;
}

bool roams(int size)
{
    return state.may_roam && size < cores_in_pool();
}

static void find_unusable(const Mask *busy)
{
    unusable = busy ? *busy : (Mask){0};
    add_pinned(&unusable);
    add_claimed(&unusable);
}

int count_free_cores(void)
{
    find_unusable(NULL);
    return cores_in_pool() - count_cores(&unusable);
}

bool may_find_places(int size)
{
    return count_free_cores() >= (size < cores_in_pool() ? size : cores_in_pool());
}

bool has_unknown_work(int own_threads)
{
    int running = count_running_threads();
    if (running <= own_threads)
        return false;
    memset(&unusable, 0, sizeof unusable);
    add_pinned(&unusable);
    return running > own_threads + count_cores(&unusable);
}

bool are_places_claimed(void)
{
    whole = places.cpus;
    add_siblings(&whole);
    memset(&unusable, 0, sizeof unusable);
    add_claimed(&unusable);
    return have_common_cpu(&whole, &unusable);
}

static void find_free_siblings(void)
{
    whole = places.cpus;
    add_siblings(&whole);
    CPU_XOR_S(sizeof whole, whole.part, whole.part, places.cpus.part);
}

bool have_places_free_siblings(void)
{
    find_free_siblings();
    return count_cpus(&whole);
}

bool are_idle_cores_better(const Mask *busy)
{
    find_free_siblings();
    CPU_AND_S(sizeof whole, whole.part, whole.part, busy->part);
    return count_cpus(&whole) && count_cores(busy) < cores_in_pool();
}

static bool lock_places(int size)
{
    whole = places.cpus;
    add_siblings(&whole);
    if (!(lock = lock_cpus(PINS, 0, &whole)))
        return false;
    places.count = size;
    if (are_places_claimed())
        drop_places();
    return places.count;
}

static bool take_planned_places(const Request *request)
{
    const Mask *team = &state.placement->team;
    memset(&places.cpus, 0, sizeof places.cpus);
    for (int cpu = NO_CPU, count = 0; count < request->size && (cpu = next_cpu(team, cpu)) != NO_CPU; count++)
        add_cpu(&places.cpus, cpu);
    if (state.is_plain)
        add_siblings_for(request, &places.cpus);
    places.home = next_cpu(team, NO_CPU);
    return count_cpus(&places.cpus) == request->size && lock_places(request->size);
}

bool take_places(int size, int leaders_cpu, const Whereabouts *team, const Mask *busy)
{
    Request request = {size, &state.placement->cpus, &unusable, team, leaders_cpu};
    if (!roams(size) && take_planned_places(&request))
        return true;
    bool has_a_choice = size < cores_in_pool() || size > count_cpus(&state.placement->team);
    for (int tries = 0; has_a_choice && tries < MOST_TRIES; tries++) {
        find_unusable(busy);
        if ((places.home = choose_cores(&request, &places.cpus)) == NO_CPU)
            return false;
        if (lock_places(size))
            return true;
    }
    return false;
}

void drop_places(void)
{
    assert_locked();
    unlock(lock);
    places.count = 0;
}

/* The runtime pins that team by itself, whoever else is there. Others can at least keep away. */
void hold_strict_places(void)
{
    if (holds_strict_places)
        return;
    cores_in_pool();
    whole = state.placement->team;
    add_siblings(&whole);
    holds_strict_places = lock_cpus(PINS, 0, &whole);
}

void forget_places_in_fork(void)
{
    places.count = 0;
    holds_strict_places = false;
}
