/* Reads what the launch gave this process, decides its role, and ties the other parts to fork. */
#include "worker.h"

Plan plan;
bool has_started_main;

/* A copy, since a program that sets its title overwrites its original environment. */
char *copy_of(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    char *copy = strdup(value ? value : fallback);
    return copy ? copy : "";
}

static uint64_t hash(uint64_t sum, const char *text)
{
    do
        sum = (sum ^ (unsigned char)*text) * 0x100000001b3; /* FNV-1a */
    while (*text++);
    return sum;
}

static void read_given(void)
{
    char *rest = copy_of(GIVEN, ""), *entry;
    while ((entry = strsep(&rest, GIVEN_SEPARATOR)) && plan.given_count < MOST_GIVEN) {
        const char *name = strsep(&entry, "=");
        if (entry)
            plan.given[plan.given_count++] = (Variable){name, entry};
    }
    plan.is_inherited = same(getenv(INHERIT), ON);
    plan.runtime_preloads = copy_of(RUNTIME, "");
}

/* An env file from 3046706 only lists the names that are the worker's, and under --inherit leaves them out.
 * Its first preload is this library. */
static void read_given_by_3046706(void)
{
    char *rest = copy_of(SCOPED, ""), *name;
    plan.is_inherited = !listed(rest, PRELOAD, strlen(PRELOAD));
    if (plan.is_inherited)
        plan.given[plan.given_count++] = (Variable){OMP_PLACES, copy_of(OMP_PLACES, "")};
    while ((name = strsep(&rest, ":")) && plan.given_count < MOST_GIVEN)
        plan.given[plan.given_count++] = (Variable){name, copy_of(name, "")};
    plan.runtime_preloads = plan.preloads + strcspn(plan.preloads, ":");
}

const char *given_value(const char *name)
{
    for (size_t index = 0; index < plan.given_count; index++)
        if (same(plan.given[index].name, name))
            return plan.given[index].value;
    return NULL;
}

static PER_THREAD bool has_paused_watcher;

static void before_fork(void)
{
    before_any_child();
    has_paused_watcher = python_warns_of_threads() && this_thread() == family.pid;
    if (has_paused_watcher)
        stop_watcher();
    pthread_mutex_lock(&places_lock);
    prepare_placement();
    prepare_share();
}

static void after_fork_in_parent(void)
{
    finish_share_in_parent();
    finish_placement_in_parent();
    bool will_python_resume = has_paused_watcher && tell_python();
    pthread_mutex_unlock(&places_lock);
    if (!will_python_resume)
        start_watcher();
}

static void after_fork_in_child(void)
{
    int saved = errno;
    forget_teams();
    forget_pools();
    forget_watcher();
    take_share_in_child();
    take_placement_in_child();
    pthread_mutex_unlock(&places_lock);
    start_watcher();
    errno = saved;
}

/* libgomp's constructor calls this library before ours has run, so each hook may be the first to ask. */
void read_plan(void)
{
    static bool is_read;
    if (is_read)
        return;
    is_read = true;
    bool is_from_3046706 = !getenv(ROLE) && getenv(SCOPED);
    bool has_parent = same(getenv(ROLE), PARENT) || same(getenv(ROLE), UNDER_PARENT);
    if (!is_from_3046706 && !has_parent && !same(getenv(ROLE), WORKER))
        return;
    char *cpus = copy_of(has_parent ? PLACEMENTS : CPUS, "");
    const char *bind = getenv(BIND), *job = getenv(JOB);
    plan.depth = copy_of(DEPTH, "");
    plan.key = plan.places_key = hash(hash(hash(0xcbf29ce484222325, job ? job : ""), plan.depth), cpus);
    plan.launch_count = copy_of(THREADS, "");
    plan.threads = plan.launch_threads = atoi(plan.launch_count);
    bool has_cpus = has_parent ? read_placements(cpus) : (plan.first_cpu = parse_cpus(cpus, &plan.cpus)) >= 0;
    if (!has_cpus || plan.threads < 1)
        return;
    family.standing = has_parent ? AS_WRAPPER : WITHOUT_PARENT;
    family.program = copy_of(PROGRAM, "");
    plan.pins_threads = same(bind, "threads");
    plan.is_strict = same(bind, "strict");
    plan.is_unbound = same(bind, "none");
    plan.goes_home = same(getenv(HOME), ON);
    plan.start_mask = mask_of(0);
    plan.pid = getpid();
    plan.preloads = copy_of(PRELOAD, "");
    is_from_3046706 ? read_given_by_3046706() : read_given();
    plan.is_active = true;
}

/* False if the program has given the calling thread a mask of its own. A worker that was started without its
 * mask, from variables alone, has not. */
bool has_planned_mask(void)
{
    Mask current = mask_of(0), common;
    if (family.standing == AS_PARENT && family.has_reserved && has_mask(0, &family.reserved))
        return true;
    CPU_AND_S(sizeof common, common.part, current.part, plan.cpus.part);
    bool covers_plan = !memcmp(&common, &plan.cpus, sizeof common);
    return covers_plan && (count_cpus(&current) == count_cpus(&common) || has_mask(0, &plan.start_mask));
}

static int stop_at_consumer(struct dl_phdr_info *listing, size_t size, void *unused)
{
    Object object = object_from(listing);
    (void)size, (void)unused;
    return needs_a_runtime(&object);
}

/* Not for a fork, which may have inherited the lock of the loader's list. */
bool has_loaded_openmp_code(void)
{
    return dl_iterate_phdr(stop_at_consumer, NULL);
}

static __attribute__((constructor)) void start(void)
{
    int saved = errno;
    read_plan();
    if (plan.is_active) {
        /* Any other program is a wrapper until it loads or uses OpenMP, as R and Julia do late. */
        bool runs_python = is_python();
        plan.is_worker |= runs_python || has_loaded_openmp_code();
        if (family.standing != WITHOUT_PARENT) {
            if (runs_python)
                find_python();
            start_family();
        }
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
        dlerror();
    }
    has_started_main = true;
    errno = saved;
}

/* AddressSanitizer refuses to start behind any preload, lest that replace malloc. This one does not. */
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
