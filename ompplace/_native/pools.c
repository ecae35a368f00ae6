/* Keeps the threads of a shared libgomp pool alive. It runs as libgomp starts or ends a thread, and before each
 * outermost region.
 *
 * libgomp ends a pool's surplus threads when a smaller team starts: gomp_team_start in team.c (GCC 4.4 to 16). In a
 * pool that two libraries share, each would so lose its `threadprivate` data to the other's count, and pay for new
 * threads at every turn. So there such a thread is parked, and gets its old number when libgomp next asks for one.
 * Only the primary thread walks its lists. A record is freed by the thread or by its primary thread, whichever lets
 * go last. */
#include "pools.h"
#include "kernel.h"
#include "spinning.h"

typedef enum { WORKING, WORKING_UNTIL_PARKED, PARKED, PARKED_ASLEEP, RELEASED, ENDED } Stage;

struct PoolThread {
    int stage;
    const Runtime *runtime;
    const Routes *routes;
    ThreadBody *body;
    void *argument;
    pthread_t handle;
    bool may_spin, is_to_detach;
    PoolThread *next;
};

typedef struct {
    PoolThread *first;     /* in the order of their numbers in a team */
    unsigned most_working; /* libgomp has let go of any others, though they may not have noticed yet. */
    bool parks_surplus;
} Pool;

enum { CACHE_LINE = 64 };

static PER_THREAD Pool pools[MAX_COPIES];
/* The team reads it at each call, so nothing that changes more often may share its cache line. */
static PER_THREAD struct {
    _Alignas(CACHE_LINE) Routes routes;
} team;
static PER_THREAD PoolThread *own_record;
static struct {
    void **slot, *hook;
} starters[MAX_COPIES];
static pthread_key_t primary_key;

static bool change_stage(PoolThread *thread, int from, int to)
{
    return __atomic_compare_exchange_n(&thread->stage, &from, to, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static int set_stage(PoolThread *thread, int stage)
{
    int *word = &thread->stage, before = __atomic_exchange_n(word, stage, __ATOMIC_ACQ_REL);
    if (before == PARKED_ASLEEP)
        futex_wake(word);
    return before;
}

static bool is_parked(const PoolThread *thread)
{
    int stage = LOAD(thread->stage);
    return stage == PARKED || stage == PARKED_ASLEEP;
}

static void release_threads(Pool *pool)
{
    for (PoolThread *next, *thread = pool->first; thread; thread = next) {
        next = thread->next;
        if (set_stage(thread, RELEASED) == ENDED)
            free(thread);
    }
    *pool = (Pool){0};
}

void release_pool(const Runtime *libgomp)
{
    release_threads(&pools[libgomp->number]);
}

static void release_pools(void *unused)
{
    (void)unused;
    for (size_t copy = 0; copy < ARRAY_SIZE(pools); copy++)
        release_threads(&pools[copy]);
}

static void make_primary_key(void)
{
    pthread_key_create(&primary_key, release_pools);
}

/* Frees the records of threads that have ended on the way. Gives the number of those before the new one. */
static int append(Pool *pool, PoolThread *added)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    PoolThread **link = &pool->first;
    int count = 0;
    for (PoolThread *thread; (thread = *link);) {
        if (LOAD(thread->stage) == ENDED) {
            *link = thread->next;
            free(thread);
        } else {
            link = &thread->next;
            count++;
        }
    }
    *link = added;
    pthread_once(&once, make_primary_key);
    pthread_setspecific(primary_key, pools);
    return count;
}

PoolThread *add_pool_thread(const Runtime *libgomp, ThreadBody *body, void *argument)
{
    Pool *pool = &pools[libgomp->number];
    PoolThread *thread = malloc(sizeof *thread);
    if (!thread)
        return NULL;
    const Routes *routes = own_record ? followed_routes() : &team.routes;
    *thread = (PoolThread){.stage = RELEASED, libgomp, routes, body, argument};
    if (!is_starting_nested_team(libgomp)) {
        thread->stage = pool->parks_surplus ? WORKING_UNTIL_PARKED : WORKING;
        thread->may_spin = append(pool, thread) + 1 < libgomp->cpu_count;
    }
    return thread;
}

/* Under a place list, libgomp says by the attributes where the thread belongs: gomp_init_thread_affinity. */
static void move_to_place(pthread_t thread, const pthread_attr_t *attributes)
{
#ifdef __GLIBC__
    Mask place;
    cpu_set_t *cpus = (cpu_set_t *)&place;
    if (!pthread_attr_getaffinity_np(attributes, sizeof place, cpus) && count_cpus(&place) < MAX_CPUS)
        pthread_setaffinity_np(thread, sizeof place, cpus);
#endif
    (void)thread, (void)attributes;
}

bool unpark_thread(const Runtime *libgomp, pthread_t *handle, const pthread_attr_t *attributes, ThreadBody *body,
                void *argument)
{
    Pool *pool = &pools[libgomp->number];
    if (is_starting_nested_team(libgomp))
        return false;
    pool->most_working = size_of_starting_team(libgomp) - 1;
    PoolThread *parked = pool->parks_surplus ? pool->first : NULL;
    while (parked && !is_parked(parked))
        parked = parked->next;
    if (!parked)
        return false;
    if (libgomp->binds_itself)
        move_to_place(parked->handle, attributes);
    *handle = parked->handle;
    parked->is_to_detach = false;
    parked->body = body;
    parked->argument = argument;
    set_stage(parked, WORKING_UNTIL_PARKED);
    return true;
}

/* It waits as the pool's idle threads do. False if it is to end. */
static bool park_thread(PoolThread *thread)
{
    if (!change_stage(thread, WORKING_UNTIL_PARKED, PARKED))
        return false;
    for (SpinCount spins = thread->may_spin ? spin_count_of(thread->runtime) : 0; spins && is_parked(thread); spins--)
        cpu_relax();
    if (change_stage(thread, PARKED, PARKED_ASLEEP))
        while (is_parked(thread))
            futex_wait(&thread->stage, PARKED_ASLEEP, FOR_EVER);
    return LOAD(thread->stage) != RELEASED;
}

void end_pool_thread(void *record)
{
    if (set_stage(record, ENDED) == RELEASED)
        free(record);
}

/* From GCC 9 a thread detaches itself as it leaves: gomp_thread_start in team.c. A parked one must stay joinable, for
 * gomp_pause_host. */
int detach_pool_thread(pthread_t thread)
{
    if (!own_record || !pthread_equal(thread, pthread_self()))
        return pthread_detach(thread);
    own_record->is_to_detach = true;
    return 0;
}

static void leave_pool(void *record)
{
    if (own_record->is_to_detach)
        pthread_detach(pthread_self());
    own_record = NULL;
    follow_routes(&no_routes); /* The primary thread's may go before this thread's destructors have run. */
    end_pool_thread(record);
}

void *run_pool_thread(void *record)
{
    PoolThread *thread = record;
    thread->handle = pthread_self();
    own_record = thread;
    follow_routes(thread->routes);
    pthread_cleanup_push(leave_pool, thread);
    do
        thread->body(thread->argument);
    while (park_thread(thread));
    pthread_cleanup_pop(true);
    return NULL;
}

bool is_pool_thread(void)
{
    return own_record;
}

void note_slot_for_threads(const Runtime *libgomp, void **slot)
{
    starters[libgomp->number].hook = *slot;
    starters[libgomp->number].slot = slot;
}

bool reports_its_threads(const Runtime *libgomp)
{
    void **slot = starters[libgomp->number].slot;
    return slot && LOAD(*slot) == starters[libgomp->number].hook;
}

const Routes *set_teams_routes(Routes routes)
{
    if (team.routes != routes)
        STORE(team.routes, routes);
    return &team.routes;
}

static unsigned count_working(const Pool *pool)
{
    unsigned count = 0;
    for (const PoolThread *thread = pool->first; thread; thread = thread->next)
        count += LOAD(thread->stage) == WORKING_UNTIL_PARKED;
    return count;
}

/* They were let go as an earlier region began, and so need only a turn on a CPU. The wait has an end, because a
 * `target` region on the host has a second pool (gomp_target_fallback in target.c), which confuses the count. */
static void wait_until_parked(Pool *pool)
{
    enum { QUICK_LOOKS = 200, MAX_LOOKS = 100000 };
    for (int looks = 0, never_set = 0; count_working(pool) > pool->most_working; looks++) {
        KEEP_ERRNO;
        if (looks == MAX_LOOKS)
            release_threads(pool);
        looks < QUICK_LOOKS ? cpu_relax() : futex_wait(&never_set, 0, MS / 100);
    }
}

/* libgomp may give a team fewer threads than it asks for, and one of a single thread leaves the pool as it is:
 * gomp_resolve_num_threads in parallel.c, and gomp_team_start in team.c. */
static bool is_sure_to_use_pool(const Runtime *libgomp)
{
    return !libgomp->omp.get_dynamic() && libgomp->omp.get_max_active_levels() > 0;
}

void prepare_pool(const Runtime *libgomp, unsigned threads, bool is_lent)
{
    Pool *pool = &pools[libgomp->number];
    if (is_lent && !pool->parks_surplus) {
        pool->parks_surplus = true;
        for (PoolThread *thread = pool->first; thread; thread = thread->next)
            change_stage(thread, WORKING, WORKING_UNTIL_PARKED);
    }
    unsigned wanted = (threads ? threads : (unsigned)libgomp->omp.get_max_threads()) - 1;
    if (wanted > pool->most_working)
        wait_until_parked(pool);
    else if (wanted && wanted < pool->most_working && is_sure_to_use_pool(libgomp))
        pool->most_working = wanted;
}

/* The records stay where a leak checker finds them. */
void forget_pools_in_fork(void)
{
    static PoolThread *forgotten[MAX_COPIES];
    for (size_t copy = 0; copy < ARRAY_SIZE(pools); copy++) {
        PoolThread **end = &forgotten[copy];
        while (*end)
            end = &(*end)->next;
        *end = pools[copy].first;
        pools[copy] = (Pool){0};
    }
    /* A new thread may get the stack of a primary thread that the fork has not got, and with it these routes. */
    if (own_record)
        follow_routes(set_teams_routes(*followed_routes()));
}
