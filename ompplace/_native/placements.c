/* Gives each child of a parent, such as a pool's worker under --children, a placement of its own from the launch's
 * table. A child takes one as it starts or is forked, or later when it uses OpenMP. A lock holds it, so it is free
 * again however the child ends. */
#include "placements.h"
#include "locks.h"
#include "variables.h"

/* An entry of the table is CPUS:SHARE:TEAM:THREADS:MEMORY_MODE:MEMORY_NODES. The first entry is the parent's. */
enum { CPUS_COLUMN, SHARE_COLUMN, TEAM_COLUMN, THREADS_COLUMN, MODE_COLUMN, NODES_COLUMN, COLUMNS };
typedef const char *Entry[COLUMNS];

static Entry *table;
static int placement_count, rank = NO_NUMBER, launchers_number = NO_NUMBER;
static Placement own;
static bool has_set_policy;

static void read_entry(const Entry entry, int number, Placement *placement)
{
    memset(placement, 0, sizeof *placement);
    placement->number = number;
    placement->cpu_list = entry[CPUS_COLUMN];
    placement->threads = atoi(entry[THREADS_COLUMN]);
    placement->memory_mode = atoi(entry[MODE_COLUMN]);
    add_cpus(&placement->cpus, entry[CPUS_COLUMN]);
    add_cpus(&placement->share, entry[SHARE_COLUMN]);
    add_cpus(&placement->team, entry[TEAM_COLUMN]);
    add_cpus(&placement->nodes, entry[NODES_COLUMN]);
}

/* False if the table is missing or damaged. */
bool read_placements(void)
{
    char *text = copy_permanent(value_in(launch_fields(), PLACEMENTS_FIELD));
    int count = 1;
    for (const char *letter = text; *letter; letter++)
        count += *letter == *GIVEN_SEPARATOR;
    if (!*text || !(table = allocate_permanent(count * sizeof *table)))
        return false;
    for (int index = 0; index < count; index++) {
        char *fields = strsep(&text, GIVEN_SEPARATOR);
        for (int field = 0; field < COLUMNS; field++)
            if (!(table[index][field] = strsep(&fields, ":")))
                return false;
    }
    placement_count = count - 1;
    read_entry(table[0], NO_NUMBER, &state.launch);
    return next_cpu(&state.launch.cpus, NO_CPU) != NO_CPU;
}

void read_rank(void)
{
    const char *sources = value_in(launch_fields(), RANK_SOURCES_FIELD);
    for (char *names = sources ? copy_permanent(sources) : NULL; rank == NO_NUMBER && names && *names;)
        rank = number_in(environ, strsep(&names, ":"));
    /* Under torchrun's --virtual-local-rank every local rank is 0. On like hosts, RANK still tells. */
    int size = number_in(environ, "LOCAL_WORLD_SIZE"), global_rank = number_in(environ, "RANK");
    if (rank == 0 && size > 0 && global_rank > 0 && number_in(environ, "WORLD_SIZE") % size == 0)
        rank = global_rank % size;
    launchers_number = number_in(environ, STARTERS_CHILD);
}

bool has_rank(void)
{
    return rank != NO_NUMBER;
}

void apply_placement(const Placement *placement)
{
    if (!state.sets_masks || LOAD(state.is_sandboxed))
        return;
    set_affinity(0, &placement->cpus);
    if (placement->memory_mode)
        STORE(has_set_policy, true);
    if (LOAD(has_set_policy)) /* Otherwise the one in force may be the user's. */
        set_memory_policy(placement->memory_mode, &placement->nodes);
}

/* A launcher that was taken for a worker only waits for its ranks, so one of them may use its placement.
 * The locks for that come after the parent's. */
static int lock_a_placement(void)
{
    if (has_rank()) {
        int number = rank == launchers_number ? placement_count + 1 + rank : rank;
        return rank < placement_count && lock_number(state.launch_hash + number) ? rank : NO_NUMBER;
    }
    for (int number = 0; number < placement_count; number++)
        if (lock_number(state.launch_hash + number))
            return number;
    return NO_NUMBER;
}

bool take_placement(void)
{
    assert_locked();
    int number = lock_a_placement();
    if (number == NO_NUMBER)
        return false;
    read_entry(table[number + 1], number, &own);
    STORE(state.placement, &own);
    debug("takes placement %d, on CPUs %s", number, own.cpu_list);
    return true;
}

/* It has the workers' CPUs and the reserved ones. Its lock comes after theirs. */
void take_parents_placement(void)
{
    lock_number(state.launch_hash + placement_count);
    own = state.launch;
    if (add_cpus(&own.cpus, value_in(launch_fields(), RESERVED_FIELD)) && has_our_mask()) {
        state.placement = &own;
        apply_placement(&own);
    }
}

bool has_parent_ended(void)
{
    return !is_number_locked(state.launch_hash + placement_count);
}

void forget_placement_in_fork(void)
{
    state.placement = &state.launch;
}

void publish_placement(void)
{
    const Placement *placement = state.placement;
    if (!is_our_launch(environ)) /* The program has cleared its variables. */
        return;
    set_variable(CPUS, placement->cpu_list);
    set_variable(CHILD, placement->number == NO_NUMBER ? NULL : to_decimal(placement->number).text);
}
