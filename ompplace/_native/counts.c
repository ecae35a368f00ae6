/* Keeps the thread count that we gave from being too large: in forks, and after the program's own changes.
 *
 * Forks share their parent's team. Each holds a lock while it lives, so that its siblings can count it. A fork
 * takes a first share at birth. If a runtime is preloaded it counts again when the program first asks for the
 * count, by when the rest of a pool is there. After that the count stands, since buffers are sized by it.
 */
#include "worker.h"

#include <sys/syscall.h>

DECLARE_NEXT(setenv)

/* How long a fork that computes at once waits for a parent that is still forking. */
#define QUIET_TIME (10 * MILLISECOND)
#define LONGEST_WAIT (250 * MILLISECOND)

/* What the parent works out for a fork. */
typedef struct {
    int team, siblings; /* The fork is one of the siblings. */
    uint64_t first_key;
    pid_t parent, thread;
    int64_t begun, born;
} Birth;

static Birth birth, next_birth;
static int next_births_locks = -1;
static int share, mask_size; /* Each limits the count, unless it is 0. */
static bool is_share_final, was_count_read, was_count_set_in_time;
static PER_THREAD int runtimes_count; /* what this library last gave this thread, or 0 */
static PER_THREAD bool is_settled;

static int our_count(void)
{
    int count = share ? share : plan.threads;
    return mask_size && mask_size < count ? mask_size : count;
}

static int part_of(int team, int siblings)
{
    return siblings < team ? team / siblings : 1;
}

static bool manages_counts(void)
{
    return plan.is_active && plan.is_worker && !plan.is_inherited;
}

static bool shares_team(void)
{
    return manages_counts() && !starts_workers();
}

void prepare_share(void)
{
    int saved = errno, team = our_count(), slot = 0;
    next_birth = (Birth){team, 1, plan.key + ((uint64_t)getpid() << 16), getpid(), this_thread(), now(), 0};
    next_births_locks = shares_team() && team > 1 ? open_locks() : -1;
    if (next_births_locks >= 0) {
        next_birth.siblings += count_locks(next_births_locks, next_birth.first_key, team);
        while (slot < team && !try_lock(next_births_locks, next_birth.first_key + slot))
            slot++;
    }
    errno = saved;
}

void finish_share_in_parent(void)
{
    int saved = errno;
    if (next_births_locks >= 0)
        close(next_births_locks);
    errno = saved;
}

void take_share_in_child(void)
{
    if (next_births_locks >= 0)
        hold_locks(next_births_locks);
    if (!shares_team())
        return;
    birth = next_birth;
    birth.born = now();
    share = part_of(birth.team, birth.siblings);
    is_share_final = is_settled = false;
    if (publish_count(share)) {
        replace_count(runtimes_count ? runtimes_count : plan.threads, share);
        runtimes_count = share;
    }
}

/* A worker under --children has the launch's count until it knows its placement. */
void start_with_count(int count)
{
    if (count != plan.threads && publish_all_counts(count)) {
        replace_count(plan.threads, count);
        plan.threads = count;
    }
}

void fork_with_count(int count)
{
    /* Only a preloaded runtime tells us when the count is read. */
    bool may_rise = !was_count_read && (*plan.runtime_preloads || !ompplace_runtimes_started());
    if ((count < plan.threads || (count > plan.threads && may_rise)) && publish_count(count)) {
        replace_count(plan.threads, count);
        plan.threads = count;
        runtimes_count = 0;
    }
}

static int count_siblings(void)
{
    int locks = open_locks(), siblings = birth.siblings;
    int64_t last_birth = birth.born, quiet_time = QUIET_TIME + 2 * (birth.born - birth.begun);
    if (locks < 0)
        return siblings;
    for (;;) {
        bool may_fork_again = is_awake(birth.parent, birth.thread);
        int found = count_locks(locks, birth.first_key, birth.team);
        if (found > siblings)
            siblings = found, last_birth = now();
        if (!may_fork_again || 2 * siblings > birth.team || now() - last_birth > quiet_time
            || now() - birth.born > LONGEST_WAIT)
            break;
        nap();
    }
    close(locks);
    return siblings;
}

static __attribute__((noinline)) void settle_count(const Api *api)
{
    int saved = errno;
    read_plan();
    note_openmp_use();
    if (!manages_counts() || is_team_mate() || api->get_level())
        return;
    if (share > 1 && !is_share_final)
        share = part_of(birth.team, count_siblings());
    is_share_final = was_count_read = true;
    int count = api->get_max_threads();
    bool is_ours = runtimes_count ? count == runtimes_count : count == plan.threads || count == plan.launch_threads;
    bool is_kept = !given_value(OMP_NUM_THREADS); /* by --threads keep */
    const char *wanted = getenv(OMP_NUM_THREADS);
    if (was_count_set_in_time && (is_ours || is_kept) && wanted && atoi(wanted) > 0) {
        api->set_num_threads(atoi(wanted));
    } else if (our_count() != count && is_ours && (our_count() < count || !runtimes_count)
               && publish_count(our_count())) {
        api->set_num_threads(runtimes_count = our_count());
    }
    errno = saved;
}

EXPORT void ompplace_before_reading_count(const Api *api)
{
    if (!is_settled) {
        is_settled = true;
        settle_count(api);
    }
}

EXPORT void ompplace_before_setting_count(void)
{
    is_settled = true;
}

/* Scripts often set OMP_NUM_THREADS before their imports. Without us the runtime would load after that and
 * obey it, as would the pools that follow it. */
EXPORT int setenv(const char *name, const char *value, int overwrite)
{
    int result = NEXT(setenv)(name, value, overwrite);
    if (!result && overwrite && same(name, OMP_NUM_THREADS) && manages_counts() && is_our_plan(environ)
        && !same(value, given_value(name))) {
        release_followers();
        was_count_set_in_time |= !was_count_read && (getpid() != plan.pid || !has_loaded_openmp_code());
    }
    return result;
}

/* Without us, a pool that starts after the program has narrowed its mask would be only that large. */
EXPORT int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cpus)
{
    int result = (int)plain_syscall(SYS_sched_setaffinity, thread, size, (long)cpus, 0, 0, 0);
    if (result || is_going_home || !manages_counts() || runtime_at(CALLER))
        return result;
    pid_t process = getpid();
    if ((!thread || thread == process) && this_thread() == process) {
        int before = our_count();
        mask_size = CPU_COUNT_S(size, cpus);
        if (our_count() != before)
            publish_count(our_count());
    }
    return result;
}
