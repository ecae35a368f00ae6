/* Gives a worker's places one owner.
 *
 * A runtime would pin every team to the same first places. So its calls to set a mask are taken as wishes,
 * and only those of one team are granted: the team of the thread that holds the worker's lock. Other teams
 * float. A mask that the program has set itself is never touched.
 *
 * Under --children the runtimes have no places, since a fork could not change them. There each team mate
 * gets a seat, its number in the team, and wishes for that CPU of whichever placement the process has.
 */
#include "worker.h"

#include <stdarg.h>
#include <sys/syscall.h>
#include <time.h>

DECLARE_NEXT(pthread_create)
DECLARE_NEXT(pthread_getaffinity_np)
DECLARE_NEXT(pthread_setaffinity_np)

/* A thread that a runtime has started. */
typedef struct Mate {
    void *(*body)(void *), *argument;
    const Runtime *runtime;
    const void *leader; /* NULL once that has ended. libomp then lends the thread to any other leader. */
    pid_t thread;
    int wish, seat; /* Seat 0 is the leader's, and stands for none. */
    bool is_pinned;
    struct Mate *next;
} Mate;

pthread_mutex_t places_lock = PTHREAD_MUTEX_INITIALIZER;
PER_THREAD bool is_going_home;
static Mate *mates;
static const void *owner;
static void *owners_lock;
static pthread_key_t leader_key;
static PER_THREAD Mate *own_record;
static PER_THREAD int next_mates_wish = NO_CPU;
static PER_THREAD char identity; /* Its address stands for the thread. */

bool is_team_mate(void)
{
    return own_record;
}

/* From here to `end_leader` everything needs `places_lock`. */

static void let_float(Mate *mate)
{
    Mask pinned = only_cpu(mate->wish);
    if (mate->is_pinned && has_mask(mate->thread, &pinned))
        set_mask(mate->thread, &plan.cpus);
    mate->is_pinned = false;
}

static void grant_wish(Mate *mate)
{
    bool is_owners = owner && (mate->leader == owner || (!mate->leader && !mate->runtime->is_gnu));
    if (!is_owners || !mate->thread || mate->is_pinned || mate->wish == NO_CPU
        || !has_mask(mate->thread, &plan.cpus))
        return;
    for (Mate *other = mates; other; other = other->next) {
        if (!other->is_pinned || other->wish != mate->wish)
            continue;
        if (!mate->leader) /* It may be idle, so it displaces nobody. */
            return;
        /* The other is on its way out, or the team is larger than its places. The leader's mate in another
         * runtime may stay, since one leader runs one team at a time. */
        if (other->runtime == mate->runtime || !other->leader)
            let_float(other);
    }
    Mask pinned = only_cpu(mate->wish);
    mate->is_pinned = set_mask(mate->thread, &pinned);
}

static void take_places_if_free(void)
{
    int locks = owner || own_record || !has_mask(0, &plan.cpus) ? -1 : open_locks();
    if (locks < 0)
        return;
    if (!try_lock(locks, plan.places_key)) {
        close(locks);
    } else if ((owners_lock = hold_locks(locks))) {
        owner = &identity;
        for (Mate *mate = mates; mate; mate = mate->next)
            grant_wish(mate);
    }
}

static bool sit_together(const Mate *one, const Mate *other)
{
    bool are_lent = !one->runtime->is_gnu && (!one->leader || !other->leader);
    return one->runtime == other->runtime && (one->leader == other->leader || are_lent);
}

static int free_seat(const Mate *newcomer)
{
    Mask taken = {0};
    for (const Mate *mate = mates; mate; mate = mate->next)
        if (sit_together(mate, newcomer))
            CPU_SET_S(mate->seat, sizeof taken, taken.part);
    for (int seat = 1; seat < plan.threads; seat++)
        if (!CPU_ISSET_S(seat, sizeof taken, taken.part))
            return seat;
    return 0;
}

static void take_seat(Mate *mate, int seat)
{
    int passed = 0;
    mate->seat = seat;
    mate->wish = NO_CPU;
    for (int cpu = plan.first_cpu + 1; plan.first_cpu != NO_CPU && passed < seat && cpu < MOST_CPUS; cpu++)
        if (CPU_ISSET_S(cpu, sizeof plan.cpus, plan.cpus.part) && ++passed == seat)
            mate->wish = cpu;
    grant_wish(mate);
}

void unseat_mates(void)
{
    for (Mate *mate = mates; mate; mate = mate->next)
        let_float(mate);
}

void seat_mates(void)
{
    for (Mate *mate = mates; mate; mate = mate->next)
        take_seat(mate, mate->seat);
}

static void remove_mate(Mate *leaver)
{
    Mate **link = &mates, *heir = NULL;
    while (*link && *link != leaver)
        link = &(*link)->next;
    if (*link)
        *link = leaver->next;
    /* A team that shrinks and grows again starts its new threads before the old ones have gone. */
    for (Mate *mate = mates; leaver->seat && mate; mate = mate->next)
        heir = !mate->seat && sit_together(mate, leaver) ? mate : heir;
    if (heir)
        take_seat(heir, leaver->seat);
}

static void give_places_up(void)
{
    unseat_mates();
    release_locks(owners_lock);
    owner = NULL;
}

static void end_leader(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&places_lock);
    if (owner == &identity)
        give_places_up();
    for (Mate *mate = mates; mate; mate = mate->next)
        mate->leader = mate->leader == &identity ? NULL : mate->leader;
    pthread_mutex_unlock(&places_lock);
}

static void make_leader_key(void)
{
    pthread_key_create(&leader_key, end_leader);
}

static void lead_a_team(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int saved = errno;
    pthread_once(&once, make_leader_key);
    pthread_setspecific(leader_key, &identity);
    pthread_mutex_lock(&places_lock);
    take_places_if_free();
    pthread_mutex_unlock(&places_lock);
    errno = saved;
}

static void add_mate(Mate *mate)
{
    pthread_mutex_lock(&places_lock);
    if (family.standing != WITHOUT_PARENT)
        take_seat(mate, free_seat(mate));
    mate->next = mates;
    mates = mate;
    pthread_mutex_unlock(&places_lock);
}

static void end_mate(void *record)
{
    pthread_mutex_lock(&places_lock);
    remove_mate(record);
    own_record = own_record == record ? NULL : own_record;
    pthread_mutex_unlock(&places_lock);
    free(record);
}

static void *run_mate(void *record)
{
    void *result;
    pthread_mutex_lock(&places_lock);
    own_record = record;
    own_record->thread = this_thread();
    grant_wish(own_record);
    pthread_mutex_unlock(&places_lock);
    pthread_cleanup_push(end_mate, record);
    result = own_record->body(own_record->argument);
    pthread_cleanup_pop(true);
    return result;
}

/* Takes no lock, since it may run after vfork. Returns whether to call `pin_again`. */
bool unpin_for_child(void)
{
    if (!own_record || !own_record->is_pinned)
        return false;
    Mask pinned = only_cpu(own_record->wish);
    return has_mask(0, &pinned) && set_mask(0, &plan.cpus);
}

void pin_again(void)
{
    int saved = errno;
    /* After vfork the record is the parent's, whose mask has not changed. */
    if (own_record->thread == this_thread()) {
        pthread_mutex_lock(&places_lock);
        own_record->is_pinned = false;
        grant_wish(own_record);
        pthread_mutex_unlock(&places_lock);
    }
    errno = saved;
}

/* In a fork, which has neither its parent's threads nor its lock. */
void forget_teams(void)
{
    unpin_for_child();
    mates = own_record = NULL;
    owner = NULL;
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                          void *argument)
{
    Runtime *runtime = runtime_at(CALLER);
    Mate *mate = runtime && runtime->has_our_places && !runtime->must_float ? malloc(sizeof *mate) : NULL;
    if (runtime) {
        note_openmp_use();
        note_pool(runtime);
    }
    if (mate) {
        *mate = (Mate){body, argument, runtime, .leader = &identity, .wish = next_mates_wish};
        next_mates_wish = NO_CPU;
        body = run_mate, argument = mate;
        lead_a_team();
        add_mate(mate);
    }
    follow_memory_policy();
    bool was_pinned = unpin_for_child();
    int error = NEXT(pthread_create)(thread, attributes, body, argument);
    if (was_pinned)
        pin_again();
    if (error && mate)
        end_mate(mate);
    return error;
}

static int wish_in(size_t size, const cpu_set_t *cpus)
{
    int cpu = 0;
    if (CPU_COUNT_S(size, cpus) != 1)
        return NO_CPU;
    while (!CPU_ISSET_S(cpu, size, cpus))
        cpu++;
    return cpu;
}

static bool takes_wishes_from(const void *caller)
{
    const Runtime *runtime = runtime_at(caller);
    return runtime && runtime->has_our_places;
}

/* A runtime wants this mask for the calling thread. A leader gets the whole mask, whatever it asks for. */
static int wish_for_self(size_t size, const cpu_set_t *cpus)
{
    int wish = wish_in(size, cpus);
    if (family.standing != WITHOUT_PARENT)
        return 0;
    if (own_record && wish != own_record->wish) {
        pthread_mutex_lock(&places_lock);
        let_float(own_record);
        own_record->wish = wish;
        grant_wish(own_record);
        pthread_mutex_unlock(&places_lock);
    } else if (!own_record && !has_mask(0, &plan.cpus) && has_planned_mask()) {
        set_mask(0, &plan.cpus);
    }
    return 0;
}

/* A runtime drops each place that is outside the mask of the thread that starts it, and prints a complaint.
 * So it is shown the plan's. Under strict places that is only to undo an earlier libgomp's pinning. */
static void show_planned_mask(const void *caller, size_t size, cpu_set_t *cpus)
{
    int saved = errno;
    const Runtime *runtime = notice_runtime(caller);
    bool is_at_first_place = runtime && runtime->is_gnu && plan.is_strict && has_our_places(environ)
                             && wish_in(size, cpus) == plan.first_cpu;
    if (is_at_first_place || (runtime && runtime->has_our_places && family.standing == WITHOUT_PARENT))
        memcpy(cpus, &plan.cpus, size < sizeof plan.cpus ? size : sizeof plan.cpus);
    errno = saved;
}

/* libgomp's three calls. */

EXPORT int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *cpus)
{
    int error = NEXT(pthread_getaffinity_np)(thread, size, cpus);
    if (!error)
        show_planned_mask(CALLER, size, cpus);
    return error;
}

EXPORT int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus)
{
    if (takes_wishes_from(CALLER) && pthread_equal(thread, pthread_self()))
        return wish_for_self(size, cpus);
    return NEXT(pthread_setaffinity_np)(thread, size, cpus);
}

#ifdef __GLIBC__
DECLARE_NEXT(pthread_attr_setaffinity_np)

EXPORT int pthread_attr_setaffinity_np(pthread_attr_t *attributes, size_t size, const cpu_set_t *cpus)
{
    if (!takes_wishes_from(CALLER))
        return NEXT(pthread_attr_setaffinity_np)(attributes, size, cpus);
    next_mates_wish = wish_in(size, cpus);
    return 0;
}
#endif

/* libomp and libiomp5 go through this one. */
EXPORT long syscall(long number, ...)
{
    long words[6];
    va_list arguments;
    va_start(arguments, number);
    for (size_t index = 0; index < COUNT(words); index++)
        words[index] = va_arg(arguments, long);
    va_end(arguments);
    cpu_set_t *cpus = (cpu_set_t *)words[2];
    if (number == SYS_sched_setaffinity && !(pid_t)words[0] && cpus && takes_wishes_from(CALLER))
        return wish_for_self(words[1], cpus);
    long result = plain_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
    if (number == SYS_sched_getaffinity && !(pid_t)words[0] && result > 0)
        show_planned_mask(CALLER, result, cpus);
    return result;
}

/* A leader may run anywhere in the mask, and beside a busy process the scheduler can leave it on the CPU of a
 * team mate that spins waiting for it. So it moves to the one CPU that no mate has, and gets its mask back. */
static __attribute__((noinline)) void go_home(void)
{
    int saved = errno;
    Mask home = only_cpu(plan.first_cpu);
    is_going_home = true;
    if (has_mask(0, &plan.cpus) && !sched_setaffinity(0, sizeof home, home.part))
        sched_setaffinity(0, sizeof plan.cpus, plan.cpus.part);
    is_going_home = false;
    errno = saved;
}

/* Asking the kernel whether the places are free costs more than a small region, so it is done once a tick. */
static bool is_time_to_ask(void)
{
    static PER_THREAD struct timespec last;
    struct timespec now, before = last;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    last = now;
    return now.tv_nsec != before.tv_nsec || now.tv_sec != before.tv_sec;
}

static bool opens_a_team(const Api *api, unsigned threads)
{
    return api->get_level() == 0 && (threads || api->get_max_threads() > 1);
}

EXPORT void ompplace_before_region(const Api *api, unsigned threads)
{
    follow_memory_policy();
    if (threads == 1)
        return;
    if (!owner && mates && !own_record && is_time_to_ask() && opens_a_team(api, threads))
        lead_a_team();
    bool has_home = owner == &identity && plan.goes_home && plan.first_cpu != NO_CPU;
    if (has_home && sched_getcpu() != plan.first_cpu && opens_a_team(api, threads))
        go_home();
}
