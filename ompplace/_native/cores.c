#include "cores.h"

typedef enum { L3_GROUP, NODE, HOST, LEVELS } Level;

typedef struct {
    short start, end; /* in `cpus` */
    short group[LEVELS];
    short seat; /* its first CPU in the pool, or NO_CPU if it cannot be had */
} Core;

static Core cores[MOST_CPUS];
static short cpus[MOST_CPUS];
static const Core *cores_by_cpu[MOST_CPUS];
static int core_count;

void read_cores(const char *text)
{
    Core core = {0};
    memset(cores_by_cpu, 0, sizeof cores_by_cpu);
    for (core_count = 0; *text >= '0' && *text <= '9' && core.end < MOST_CPUS;) {
        char *end;
        cpus[core.end++] = (short)(strtoul(text, &end, 10) % MOST_CPUS);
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

int count_cores(const Mask *pool)
{
    int count = 0;
    for (const Core *core = cores; core < cores + core_count; core++)
        count += first_among(core, pool) != NO_CPU;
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
    return cpu >= 0 && cpu < MOST_CPUS ? cores_by_cpu[cpu] : NULL;
}

static const Core *core_of(int cpu)
{
    return listed_core_of(cpu) ? listed_core_of(cpu) : cores;
}

bool are_close(int one, int other, Closeness closeness)
{
    const Core *ones = listed_core_of(one), *others = listed_core_of(other);
    if (closeness == ON_ONE_HOST || one == other)
        return true;
    if (closeness == ON_ONE_CPU || !ones || !others)
        return false;
    Level level = closeness == ON_ONE_NODE ? NODE : L3_GROUP;
    return closeness == ON_ONE_CORE ? ones == others : ones->group[level] == others->group[level];
}

static int count_threads_on_node(const Whereabouts *team, const Core *core)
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
        group.usable += group.end->seat != NO_CPU;
    }
    return group;
}

/* Of those inside `outer` that have room. That leaves the larger ones to larger teams. */
static Group tightest(Group outer, Level level, int size)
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

static Group best_group(const Core *near, int size)
{
    Group node = group_of(near, NODE), host = group_of(near, HOST);
    Group by_preference[] = {
        group_of(near, L3_GROUP),       tightest(node, L3_GROUP, size), node,
        tightest(host, L3_GROUP, size), tightest(host, NODE, size),     host,
    };
    for (size_t index = 0; index < COUNT(by_preference); index++)
        if (by_preference[index].usable >= size)
            return by_preference[index];
    return (Group){0};
}

/* There must be that many. Gives the CPU of the first. */
static int take_cores_near(const Core *near, int missing, const Mask *own, Mask *chosen)
{
    Group group = best_group(near, missing);
    int first = NO_CPU;
    /* That core itself comes first, and each further round takes cores that are less near to it. */
    enum { NEAREST, MEMBERS, SAME_L3_GROUP, SAME_NODE, ANY };
    for (int round = NEAREST; round <= ANY; round++)
        for (Core *core = cores + (group.start - cores); core < group.end && missing; core++) {
            bool is_in_round[] = {
                [NEAREST] = core == near,
                [MEMBERS] = first_among(core, own) != NO_CPU,
                [SAME_L3_GROUP] = core->group[L3_GROUP] == near->group[L3_GROUP],
                [SAME_NODE] = core->group[NODE] == near->group[NODE],
                [ANY] = true,
            };
            if (is_in_round[round] && core->seat != NO_CPU) {
                add_cpu(chosen, core->seat);
                first = first == NO_CPU ? core->seat : first;
                core->seat = NO_CPU;
                missing--;
            }
        }
    return first;
}

static int least(int one, int other)
{
    return one < other ? one : other;
}

int choose_cores(const Request *request, Mask *chosen)
{
    const Whereabouts *team = request->team;
    for (Core *core = cores; core < cores + core_count; core++)
        core->seat = first_among(core, request->unusable) == NO_CPU ? first_among(core, request->pool) : NO_CPU;
    memset(chosen, 0, sizeof *chosen);
    if (group_of(cores, HOST).usable < request->size)
        return NO_CPU;
    Mask nodes_served = {0};
    int home = NO_CPU, missing = request->size;
    for (int thread = 0; missing; thread++) {
        bool is_rest = thread == team->count;
        const Core *near = core_of(is_rest ? request->leaders_cpu : team->cpus[thread]);
        if (!is_rest && has_cpu(&nodes_served, near->group[NODE]))
            continue;
        add_cpu(&nodes_served, near->group[NODE]);
        int wanted = is_rest ? missing : least(count_threads_on_node(team, near), group_of(near, NODE).usable);
        int first = take_cores_near(near, least(wanted, missing), &team->own, chosen);
        home = home == NO_CPU ? first : home;
        missing -= least(wanted, missing);
    }
    return home;
}

/* Each round gives a core one more, so that none gets three while another has one. Gives how many it has added. */
static int add_siblings_in(Group group, int wanted, const Mask *pool, Mask *chosen)
{
    int added = 0;
    for (int before = -1; added < wanted && added > before;) {
        before = added;
        for (const Core *core = group.start; core < group.end && added < wanted; core++) {
            int at = core->start;
            while (at < core->end && (has_cpu(chosen, cpus[at]) || !has_cpu(pool, cpus[at])))
                at++;
            if (at < core->end)
                add_cpu(chosen, cpus[at]), added++;
        }
    }
    return added;
}

void add_siblings_for(const Request *request, Mask *chosen)
{
    int missing = request->size - count_cpus(chosen);
    for (const Core *next = cores; next < cores + core_count;) {
        Group node = group_of(next, NODE);
        int without_core = count_threads_on_node(request->team, next) - (int)(node.end - node.start);
        missing -= add_siblings_in(node, least(without_core, missing), request->pool, chosen);
        next = node.end;
    }
    add_siblings_in(group_of(cores, HOST), missing, request->pool, chosen);
}
