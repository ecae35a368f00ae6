#include "cores.h"

typedef enum { L3_GROUP, NODE, HOST, LEVELS } Level;

typedef struct {
    short start, end; /* in `cpus` */
    short group[LEVELS];
    short seat; /* its first CPU in the pool, or NO_CPU if it cannot be had */
} Core;

static Core cores[MOST_CPUS];
static short cpus[MOST_CPUS];
static int core_count;

void read_cores(const char *text)
{
    Core core = {0};
    for (core_count = 0; *text >= '0' && *text <= '9' && core.end < MOST_CPUS;) {
        char *end;
        cpus[core.end++] = (short)(strtoul(text, &end, 10) % MOST_CPUS);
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

static const Core *core_of(int cpu)
{
    for (const Core *core = cores; core < cores + core_count; core++)
        for (int at = core->start; at < core->end; at++)
            if (cpus[at] == cpu)
                return core;
    return cores;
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

int choose_cores(const Request *request, Mask *chosen)
{
    for (Core *core = cores; core < cores + core_count; core++)
        core->seat = first_among(core, request->unusable) == NO_CPU ? first_among(core, request->pool) : NO_CPU;
    const Core *near = core_of(request->leaders_cpu);
    Group group = best_group(near, request->size);
    int home = NO_CPU, missing = request->size;
    memset(chosen, 0, sizeof *chosen);
    /* The leader's own core comes first, and each further round takes cores that are less near to it. */
    enum { LEADERS, MEMBERS, SAME_L3_GROUP, SAME_NODE, ANY };
    for (int round = LEADERS; round <= ANY; round++)
        for (const Core *core = group.start; core < group.end && missing; core++) {
            bool is_in_round[] = {
                [LEADERS] = core == near,
                [MEMBERS] = first_among(core, request->own) != NO_CPU,
                [SAME_L3_GROUP] = core->group[L3_GROUP] == near->group[L3_GROUP],
                [SAME_NODE] = core->group[NODE] == near->group[NODE],
                [ANY] = true,
            };
            if (is_in_round[round] && core->seat != NO_CPU && !has_cpu(chosen, core->seat)) {
                add_cpu(chosen, core->seat);
                home = home == NO_CPU ? core->seat : home;
                missing--;
            }
        }
    return home;
}
