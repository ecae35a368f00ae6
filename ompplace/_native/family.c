/* Under --children: decides what each process below the command is. docs/parents.md has the rules.
 *
 * A worker takes a placement at birth, when nothing shows yet whether it will compute. The watcher corrects
 * that later.
 */
#include "worker.h"

#include <signal.h>
#include <sys/stat.h>

/* How long a fork in a new session waits to see whether its forker ends, as a daemon's does. */
#define DAEMON_TIME (500 * MILLISECOND)

Family family = {.number = NO_PLACEMENT, .last_number = NO_PLACEMENT, .rank = NO_PLACEMENT};

static bool is_parent_known; /* Otherwise the command was a shell or the like, and the parent may be behind it. */
static bool is_parents_fork, has_had_company;
static pid_t forker, forkers_session;
static int64_t born;
static int next_births_locks = -1, next_births_number = NO_PLACEMENT;
static bool next_birth_has_own_mask;

bool starts_workers(void)
{
    return family.standing == AS_PARENT || family.standing == AS_SERVICE;
}

static bool is_this_program(const char *path)
{
    struct stat named, own;
    return !stat(path, &named) && !stat(OWN_PROGRAM, &own) && named.st_dev == own.st_dev
           && named.st_ino == own.st_ino;
}

/* multiprocessing's and loky's resource trackers, and the fork server. */
static bool is_pythons_service(void)
{
    static const char *const marks[] = {".resource_tracker import main", ".forkserver import main"};
    char words[512];
    size_t size = read_file("/proc/self/cmdline", words, sizeof words);
    for (size_t index = 0; index < COUNT(marks); index++)
        if (memmem(words, size, marks[index], strlen(marks[index])))
            return true;
    return false;
}

static int number_in(const char *name)
{
    const char *value = getenv(name);
    return value && *value >= '0' && *value <= '9' ? atoi(value) : NO_PLACEMENT;
}

static int local_rank(void)
{
    char *names = copy_of(RANK_SOURCES, ""), *name;
    int rank = NO_PLACEMENT;
    while (rank == NO_PLACEMENT && (name = strsep(&names, ":")))
        rank = number_in(name);
    /* Under torchrun's --virtual-local-rank every local rank is 0. If the hosts are alike, RANK still tells. */
    int size = number_in("LOCAL_WORLD_SIZE");
    if (rank == 0 && size > 0 && number_in("RANK") > 0 && number_in("WORLD_SIZE") % size == 0)
        rank = number_in("RANK") % size;
    return rank;
}

static void become_worker(int number, int locks)
{
    family.standing = AS_WORKER;
    plan.places_key = plan.key + ((uint64_t)family.pid << 16) - 1;
    has_had_company = locks >= 0 && count_held(locks) > 0;
    start_in(number, locks);
}

/* A process with a mask or places of its own takes no placement. */
static void join(void)
{
    if (!has_planned_mask() || has_own_binding(environ)) {
        family.standing = AS_FORK;
        return;
    }
    int locks = open_locks(), rank = family.rank = local_rank(), number;
    if (rank == NO_PLACEMENT)
        number = lock_any_placement(locks, 1);
    else
        number = lock_placement(locks, rank) ? rank : NO_PLACEMENT;
    become_worker(number, locks);
}

/* Before main. */
void start_family(void)
{
    bool is_command = same(getenv(ROLE), PARENT);
    family.pid = getpid();
    family.has_reserved = parse_cpus(copy_of(RESERVED, ""), &family.reserved) != NO_CPU;
    is_parent_known = !is_command;
    pthread_mutex_lock(&places_lock);
    /* On SIGUSR2 gunicorn starts a second master, which later replaces the first. */
    if (is_command ? is_this_program(family.program) : number_in("GUNICORN_PID") == getppid()) {
        family.standing = AS_PARENT;
        is_parent_known = true;
    } else if (plan.is_worker && is_pythons_service()) {
        family.standing = AS_SERVICE;
    } else if (plan.is_worker) {
        join();
        if (family.number != NO_PLACEMENT)
            start_with_count(threads_of(family.number));
    }
    pthread_mutex_unlock(&places_lock);
    start_watcher();
}

/* For a program that loads or uses OpenMP late, as Julia does. */
void note_openmp_use(void)
{
    if (plan.is_worker || !plan.is_active)
        return;
    int saved = errno;
    pthread_mutex_lock(&places_lock);
    plan.is_worker = true;
    if (family.standing == AS_WRAPPER && has_started_main)
        join();
    pthread_mutex_unlock(&places_lock);
    start_watcher();
    errno = saved;
}

static bool has_ended(pid_t process)
{
    return process_state(process, process) == 'Z' || (kill(process, 0) && errno == ESRCH);
}

void note_company(int locks)
{
    has_had_company = has_had_company || count_held(locks) > (family.standing == AS_WORKER && family.number >= 0);
}

static bool may_become_parent(void)
{
    bool is_taken_for_worker = family.standing == AS_WORKER || family.standing == AS_FORK;
    return is_taken_for_worker && !has_had_company && family.rank == NO_PLACEMENT;
}

bool is_daemon(void)
{
    return may_become_parent() && is_parents_fork && has_ended(forker);
}

void become_parent(void)
{
    family.standing = AS_PARENT;
    family.last_number = NO_PLACEMENT;
    change_to(NO_PLACEMENT, -1);
}

/* A process that has been the only worker, and starts a child, is the parent if there is no other: either
 * the command was only a wrapper, or the parent has daemonized. This may run after vfork. */
void before_any_child(void)
{
    if (!may_become_parent() || (is_parent_known && !is_parents_fork))
        return;
    int saved = errno;
    if (is_parents_fork && getsid(family.pid) != forkers_session)
        while (is_awake(forker, forker) && now() - born < DAEMON_TIME)
            nap();
    pthread_mutex_lock(&places_lock);
    int locks = open_locks();
    if (locks >= 0 && (is_daemon() || (!is_parent_known && family.standing == AS_WORKER))) {
        note_company(locks);
        if (may_become_parent())
            become_parent();
    }
    if (locks >= 0)
        close(locks);
    pthread_mutex_unlock(&places_lock);
    errno = saved;
}

/* Whether the next program must not take itself for the parent. */
bool is_next_under_parent(bool is_child)
{
    return is_parent_known && (is_child || family.standing != AS_PARENT);
}

/* The forker takes the lock, so that the placements go out in the order of the forks. */
void prepare_placement(void)
{
    int saved = errno;
    next_birth_has_own_mask = starts_workers() && !has_planned_mask();
    next_births_locks = starts_workers() && plan.is_worker && !next_birth_has_own_mask ? open_locks() : -1;
    next_births_number = next_births_locks < 0 ? NO_PLACEMENT : lock_any_placement(next_births_locks, 1);
    errno = saved;
}

void finish_placement_in_parent(void)
{
    int saved = errno;
    if (next_births_locks >= 0)
        close(next_births_locks);
    errno = saved;
}

void take_placement_in_child(void)
{
    if (family.standing == WITHOUT_PARENT)
        return;
    bool is_from_starter = starts_workers();
    forker = family.pid, forkers_session = getsid(0), born = now();
    family.pid = getpid();
    is_parents_fork |= family.standing == AS_PARENT;
    forget_lock();
    if (!is_from_starter || next_birth_has_own_mask) {
        family.standing = plan.is_worker ? AS_FORK : AS_WRAPPER;
    } else if (plan.is_worker) {
        become_worker(next_births_number, next_births_locks);
        if (family.number != NO_PLACEMENT)
            fork_with_count(threads_of(family.number));
    } else { /* of xargs or make, on its way to exec */
        family.standing = AS_WRAPPER;
        enter_pool();
    }
}
