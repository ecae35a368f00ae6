/* Chooses some of the usable cores so that they share an L3 cache or a NUMA node if they can. It runs when a team
 * that is smaller than its mask is pinned, and through _cores.pyx for a claim. It makes no system call, so it can
 * be tested for any machine. */
#include "cores.h"

typedef enum { L3_GROUP, NODE, HOST, LEVELS } Level;

typedef struct {
    short start, end; /* in `cpus` */
    short group[LEVELS];
    short usable_cpu; /* its first allowed CPU, or NO_CPU if it cannot be had */
} Core;

static Core cores[MAX_CPUS];
static short cpus[MAX_CPUS];
static const Core *cores_by_cpu[MAX_CPUS];
static int core_count;

void read_cores(const char *text)
{
    Core core = {0};
    memset(cores_by_cpu, 0, sizeof cores_by_cpu);
    for (core_count = 0; *text >= '0' && *text <= '9' && core.end < MAX_CPUS;) {
        char *end;
        cpus[core.end++] = (short)(strtoul(text, &end, 10) % MAX_CPUS);
        cores_by_cpu[cpus[core.end - 1]] = &cores[core_count];
        if (*end != ',') {
            cores[core_count++] = core;
            core.start = core.end;
            core.group[L3_GROUP] += *end != ':';
            core.group[NODE] += *end == '/';
        }
        text = *end ? end + 1 : end;
    }
}

static int first_among(const Core *core, const Mask *mask)
{
    for (int at = core->start; at < core->end; at++)
        if (has_cpu(mask, cpus[at]))
            return cpus[at];
    return NO_CPU;
}

int count_cores(const Mask *allowed)
{
    int count = 0;
    for (const Core *core = cores; core < cores + core_count; core++)
        count += first_among(core, allowed) != NO_CPU;
    return count;
}

void add_siblings(Mask *mask)
{
    for (const Core *core = cores; core < cores + core_count; core++)
        if (first_among(core, mask) != NO_CPU)
            for (int at = core->start; at < core->end; at++)
                add_cpu(mask, cpus[at]);
}

static const Core *listed_core_of(int cpu)
{
    return cpu >= 0 && cpu < MAX_CPUS ? cores_by_cpu[cpu] : NULL;
}

static const Core *core_of(int cpu)
{
    return listed_core_of(cpu) ? listed_core_of(cpu) : cores;
}

bool are_within(int one, int other, Distance distance)
{
    const Core *ones = listed_core_of(one), *others = listed_core_of(other);
    if (distance == SAME_HOST || one == other)
        return true;
    if (distance == SAME_CPU || !ones || !others)
        return false;
    Level level = distance == SAME_NODE ? NODE : L3_GROUP;
    return distance == SAME_CORE ? ones == others : ones->group[level] == others->group[level];
}

static int count_threads_on_node(const TeamLocation *team, const Core *core)
{
    int count = 0;
    for (int thread = 0; thread < team->count; thread++)
        count += core_of(team->cpus[thread])->group[NODE] == core->group[NODE];
    return count;
}

typedef struct {
    const Core *start, *end;
    int usable;
} Group;

static Group group_of(const Core *core, Level level)
{
    Group group = {core, core, 0};
    while (group.start > cores && group.start[-1].group[level] == core->group[level])
        group.start--;
    for (group.end = group.start; group.end < cores + core_count; group.end++) {
        if (group.end->group[level] != core->group[level])
            break;
        group.usable += group.end->usable_cpu != NO_CPU;
    }
    return group;
}

/* Of those inside `outer` that have room. That leaves the larger ones to larger teams. */
static Group smallest_fitting_group(Group outer, Level level, int size)
{
    Group best = {0};
    for (const Core *next = outer.start; next < outer.end;) {
        Group group = group_of(next, level);
        if (group.usable >= size && (!best.usable || group.usable < best.usable))
            best = group;
        next = group.end;
    }
    return best;
}

static Group best_group_on_host(int size)
{
    Group host = group_of(cores, HOST);
    Group l3_group = smallest_fitting_group(host, L3_GROUP, size), node = smallest_fitting_group(host, NODE, size);
    return l3_group.usable ? l3_group : node.usable ? node : host;
}

static Group best_group_near(const Core *near, int size)
{
    Group own = group_of(near, L3_GROUP), node = group_of(near, NODE);
    Group on_node = smallest_fitting_group(node, L3_GROUP, size);
    if (own.usable >= size)
        return own;
    return on_node.usable ? on_node : node.usable >= size ? node : best_group_on_host(size);
}

/* There must be that many. Gives the CPU of the first. */
static int take_cores_near(const Core *near, int missing, const Mask *own, Mask *chosen)
{
    Group group = best_group_near(near, missing);
    int first = NO_CPU;
    /* That core itself comes first, and each further round takes cores that are less near to it. */
    enum { ROUND_NEAREST, ROUND_OWN_CORES, ROUND_L3_GROUP, ROUND_NODE, ROUND_ANY };
    for (int round = ROUND_NEAREST; round <= ROUND_ANY; round++)
        for (Core *core = cores + (group.start - cores); core < group.end && missing; core++) {
            bool is_in_round[] = {
                [ROUND_NEAREST] = core == near,
                [ROUND_OWN_CORES] = first_among(core, own) != NO_CPU,
                [ROUND_L3_GROUP] = core->group[L3_GROUP] == near->group[L3_GROUP],
                [ROUND_NODE] = core->group[NODE] == near->group[NODE],
                [ROUND_ANY] = true,
            };
            if (is_in_round[round] && core->usable_cpu != NO_CPU) {
                add_cpu(chosen, core->usable_cpu);
                first = first == NO_CPU ? core->usable_cpu : first;
                core->usable_cpu = NO_CPU;
                missing--;
            }
        }
    return first;
}

static int smaller(int one, int other)
{
    return one < other ? one : other;
}

int choose_cores(const CoreRequest *request, Mask *chosen)
{
    const TeamLocation *team = request->team;
    for (Core *core = cores; core < cores + core_count; core++)
        core->usable_cpu =
            first_among(core, request->unusable) == NO_CPU ? first_among(core, request->allowed) : NO_CPU;
    memset(chosen, 0, sizeof *chosen);
    if (group_of(cores, HOST).usable < request->size)
        return NO_CPU;
    Mask nodes_served = {0};
    int home = NO_CPU, missing = request->size;
    for (int thread = 0; missing; thread++) {
        bool is_rest = thread == team->count;
        const Core *near = core_of(is_rest ? request->primary_cpu : team->cpus[thread]);
        if (is_rest && request->primary_cpu == NO_CPU)
            near = best_group_on_host(missing).start;
        if (!is_rest && has_cpu(&nodes_served, near->group[NODE]))
            continue;
        add_cpu(&nodes_served, near->group[NODE]);
        int wanted = is_rest ? missing : smaller(count_threads_on_node(team, near), group_of(near, NODE).usable);
        int first = take_cores_near(near, smaller(wanted, missing), &team->own, chosen);
        home = home == NO_CPU ? first : home;
        missing -= smaller(wanted, missing);
    }
    return home;
}

/* Each round gives a core one more, so that none gets three while another has one. Gives how many it has added. */
static int add_siblings_in(Group group, int wanted, const Mask *allowed, Mask *chosen)
{
    int added = 0;
    for (int before = -1; added < wanted && added > before;) {
        before = added;
        for (const Core *core = group.start; core < group.end && added < wanted; core++) {
            int at = core->start;
            while (at < core->end && (has_cpu(chosen, cpus[at]) || !has_cpu(allowed, cpus[at])))
                at++;
            if (at < core->end)
                add_cpu(chosen, cpus[at]), added++;
        }
    }
    return added;
}

void add_siblings_for(const CoreRequest *request, Mask *chosen)
{
    int missing = request->size - count_cpus(chosen);
    for (const Core *next = cores; next < cores + core_count;) {
        Group node = group_of(next, NODE);
        int without_core = count_threads_on_node(request->team, next) - (int)(node.end - node.start);
        missing -= add_siblings_in(node, smaller(without_core, missing), request->allowed, chosen);
        next = node.end;
    }
    add_siblings_in(group_of(cores, HOST), missing, request->allowed, chosen);
}
