/* Works out which variables the next program gets. We take back only what we gave: a value that differs from
 * the given one is the program's own, and stays.
 *
 * This may run after vfork, so it allocates nothing and takes no lock.
 */
#include "worker.h"

static const char *const counts[] = {COUNT_VARIABLES}, *const followers[] = {FOLLOWING_COUNTS};
static const char *const bindings[] = {BINDING_VARIABLES}, *const internals[] = {WORKER_ONLY_VARIABLES};

/* The count that this process has put in its own environment, if that is no longer the given one. */
static char count_entry[sizeof OMP_NUM_THREADS + 12] = OMP_NUM_THREADS "=";
static char *const published_count = count_entry + sizeof OMP_NUM_THREADS;

#define IS_ONE_OF(name, names) is_one_of(name, names, COUNT(names))
static bool is_one_of(const char *name, const char *const *names, size_t count)
{
    while (count--)
        if (same(name, names[count]))
            return true;
    return false;
}

static List find_entry(List environment, const char *prefix, const char *name, size_t size)
{
    size_t skip = strlen(prefix);
    for (; environment && *environment; environment++)
        if (starts_with(*environment, prefix) && !strncmp(*environment + skip, name, size)
            && (*environment)[skip + size] == '=')
            return environment;
    return NULL;
}

static const char *value_at(List entry)
{
    return entry ? strchr(*entry, '=') + 1 : NULL;
}

const char *value_in(List environment, const char *name)
{
    return value_at(find_entry(environment, "", name, strlen(name)));
}

static List users_entry(List environment, const char *name)
{
    return find_entry(environment, USER_PREFIX, name, strlen(name));
}

static bool is_as_given(List environment, const char *name)
{
    const char *value = value_in(environment, name);
    return same(value, given_value(name))
           || (same(name, OMP_NUM_THREADS) && *published_count && same(value, published_count));
}

static bool is_programs_own(List environment, const char *name)
{
    return value_in(environment, name) && !is_as_given(environment, name);
}

static bool is_overruled(List environment, const char *name)
{
    return IS_ONE_OF(name, followers) && is_programs_own(environment, OMP_NUM_THREADS);
}

/* The depth differs in the variables that ompplace, run inside this worker, makes for another worker. */
bool is_our_plan(List environment)
{
    return plan.is_active && same(value_in(environment, DEPTH), plan.depth)
           && !same(value_in(environment, ROLE), HELPER);
}

/* OMP_PROC_BIND only says how places are used, so it does not compete with ours. */
bool has_own_binding(List environment)
{
    for (size_t index = 0; index < COUNT(bindings); index++)
        if (!same(bindings[index], OMP_PROC_BIND) && is_programs_own(environment, bindings[index]))
            return true;
    return false;
}

bool has_our_places(List environment)
{
    bool has_seats = family.standing != WITHOUT_PARENT;
    return (has_seats || is_as_given(environment, OMP_PLACES)) && !has_own_binding(environment);
}

static void edit_by_size(Edits *edits, const char *name, size_t size, const char *value)
{
    if (edits->count < MOST_EDITS) {
        edits->list[edits->count].name = name;
        edits->list[edits->count].size = size;
        edits->list[edits->count++].value = value;
    }
}

static void edit(Edits *edits, const char *name, const char *value)
{
    edit_by_size(edits, name, strlen(name), value);
}

static void take_back(Edits *edits, List environment, const char *name)
{
    if (is_as_given(environment, name))
        edit(edits, name, value_at(users_entry(environment, name)));
}

/* joblib gives each worker cpus / n_jobs threads, but only in the counts that it finds unset, and it repeats
 * the others. So ours hide its figure, except in Accelerate's, which ompplace leaves unset on Linux. */
static const char *joblibs_count(List environment, List argv)
{
    bool is_joblibs_worker = false;
    for (size_t index = 0; argv && argv[index] && index < 8; index++)
        is_joblibs_worker |= starts_with(argv[index], "joblib.externals.loky.backend.popen_loky");
    if (!is_joblibs_worker)
        return NULL;
    return value_in(environ, ACCELERATE_THREADS) ? "1" : value_in(environment, ACCELERATE_THREADS);
}

static void take_back_count(Edits *edits, List environment, const Variable *given, const char *fallback,
                            bool cap)
{
    const char *value = value_at(users_entry(environment, given->name));
    bool follows = IS_ONE_OF(given->name, followers);
    if (!value && !is_overruled(environment, given->name))
        value = fallback;
    /* A cap here would overrule a smaller OMP_NUM_THREADS, which is capped itself unless it is the program's. */
    if (follows && !value)
        cap &= !is_programs_own(environment, OMP_NUM_THREADS) && !users_entry(environment, OMP_NUM_THREADS);
    bool fits = value && atoi(value) >= 1 && atoi(value) <= plan.threads;
    edit(edits, given->name, cap && !fits ? given->value : value);
}

/* The variables that the launch removed come back, unless the program has set them since. */
static void restore_removed(Edits *edits, List environment, bool for_joblib)
{
    for (List entry = environment; *entry; entry++) {
        if (!starts_with(*entry, USER_PREFIX) || !strchr(*entry, '='))
            continue;
        const char *name = *entry + strlen(USER_PREFIX);
        size_t size = strcspn(name, "=");
        bool was_replaced = false;
        for (size_t index = 0; index < plan.given_count; index++)
            was_replaced |= !strncmp(plan.given[index].name, name, size) && !plan.given[index].name[size];
        bool is_joblibs = for_joblib && starts_with(name, ACCELERATE_THREADS "=");
        if (!was_replaced && (is_joblibs || !find_entry(environment, "", name, size)))
            edit_by_size(edits, name, size, name + size + 1);
        edit_by_size(edits, *entry, strlen(USER_PREFIX) + size, NULL);
    }
}

void edit_for_helper(Edits *edits, List environment, List argv)
{
    Mask mask = mask_of(0);
    bool is_mask_wider_than_team = count_cpus(&mask) > plan.threads;
    const char *joblibs = joblibs_count(environment, argv);
    for (const Variable *given = plan.given; given < plan.given + plan.given_count; given++)
        if (!IS_ONE_OF(given->name, counts))
            take_back(edits, environment, given->name);
        else if (is_as_given(environment, given->name))
            take_back_count(edits, environment, given, joblibs, is_mask_wider_than_team);
    restore_removed(edits, environment, joblibs);
    for (size_t index = 0; index < COUNT(internals); index++)
        edit(edits, internals[index], NULL);
    edit(edits, ROLE, HELPER);
    edits->dropped_preloads = plan.preloads;
}

/* The next program finds a placement for itself. */
static void edit_for_pool(Edits *edits, List environment, bool is_child)
{
    if (is_next_under_parent(is_child))
        edit(edits, ROLE, UNDER_PARENT);
    edit(edits, CPUS, family.pool_text);
    edit(edits, CHILD, NULL);
    for (size_t index = 0; index < COUNT(counts); index++)
        if (is_as_given(environment, counts[index]) && !is_overruled(environment, counts[index]))
            edit(edits, counts[index], plan.launch_count);
}

/* For what a wrapper or a parent starts, or a worker replaces itself with. Ours must not overrule what they
 * have set. */
void edit_for_successor(Edits *edits, List environment, const char *path, bool is_child)
{
    if (family.standing != WITHOUT_PARENT)
        edit_for_pool(edits, environment, is_child);
    for (size_t index = 0; index < COUNT(followers); index++)
        if (is_overruled(environment, followers[index]))
            take_back(edits, environment, followers[index]);
    if (has_own_binding(environment)) {
        if (!is_programs_own(environment, OMP_PLACES))
            take_back(edits, environment, OMP_PROC_BIND);
        take_back(edits, environment, OMP_PLACES);
        take_back(edits, environment, KMP_AFFINITY);
        take_back(edits, environment, KMP_TOPOLOGY_METHOD);
    }
    if (plan.is_worker && !same(path, family.program)) { /* The runtime was proved safe for that one only. */
        take_back(edits, environment, MKL_THREADING_LAYER);
        edits->dropped_preloads = plan.runtime_preloads;
    }
}

/* The rest edit this process's own environment. They do so in place, since a fork may have inherited the
 * lock that setenv takes. */

/* Nothing is freed, since another thread may be reading. A value of NULL removes the variable. */
void set_own_variable(const char *name, const char *value, size_t size)
{
    char **entry = (char **)find_entry(environ, "", name, strlen(name)), *text, **longer;
    const char *present = value_at(entry);
    size_t count = 0;
    for (; !value && entry && *entry; entry++)
        entry[0] = entry[1];
    if (!value || (present && !strncmp(present, value, size) && !present[size])
        || asprintf(&text, "%s=%.*s", name, (int)size, value) < 0)
        return;
    while (environ && environ[count])
        count++;
    if (entry) {
        *entry = text;
    } else if ((longer = calloc(count + 2, sizeof *longer))) {
        *(char **)mempcpy(longer, environ, count * sizeof *longer) = text;
        __atomic_store_n(&environ, longer, __ATOMIC_RELEASE);
    }
}

/* Before main, the new count can stand as the given one. Returns false if the count is the program's own. */
bool publish_all_counts(int count)
{
    static char text[12];
    if (!is_as_given(environ, OMP_NUM_THREADS))
        return false;
    snprintf(text, sizeof text, "%d", count);
    for (Variable *given = plan.given; given < plan.given + plan.given_count; given++)
        if (IS_ONE_OF(given->name, counts) && is_as_given(environ, given->name))
            set_own_variable(given->name, given->value = text, strlen(text));
    return true;
}

static void withdraw(const char *name, bool restores_users)
{
    if (!is_as_given(environ, name))
        return;
    char **entry = (char **)find_entry(environ, "", name, strlen(name));
    List users = restores_users ? users_entry(environ, name) : NULL;
    if (users)
        *entry = *users + strlen(USER_PREFIX);
    else
        for (; *entry; entry++)
            entry[0] = entry[1];
}

/* When LLVM 14's libomp starts again in a fork, a place list crashes it, and KMP_INIT_AT_FORK makes it
 * register its handlers twice, so that the next fork hangs. */
void withdraw_for_kmp_restart(void)
{
    withdraw(KMP_INIT_AT_FORK, false);
    for (size_t index = 0; index < COUNT(bindings); index++)
        withdraw(bindings[index], true);
}

/* MKL, OpenBLAS and BLIS obey OMP_NUM_THREADS, but only where their own count is unset. */
void release_followers(void)
{
    for (size_t index = 0; index < COUNT(followers); index++) {
        const char *users = value_at(users_entry(environ, followers[index]));
        withdraw(followers[index], users && atoi(users) <= plan.threads);
    }
}

/* For the runtimes that start later. Returns false, and changes nothing, if the count is the program's own. */
bool publish_count(int count)
{
    if (!is_our_plan(environ) || !is_as_given(environ, OMP_NUM_THREADS))
        return false;
    snprintf(published_count, sizeof count_entry - sizeof OMP_NUM_THREADS, "%d", count);
    *(char **)find_entry(environ, "", OMP_NUM_THREADS, strlen(OMP_NUM_THREADS)) = count_entry;
    release_followers();
    return true;
}
