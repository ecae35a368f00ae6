/* Under --children: a thread that keeps the placements with the processes that compute.
 *
 * In a worker without a placement it looks for a free one. In an idle worker it gives the placement to a busy
 * one that has none. In a parent it runs only under --reserve, and moves the parent to the reserved cores.
 */
#include "worker.h"

#include <signal.h>
#include <time.h>

#define TICK (100 * MILLISECOND)

enum {
    FULL_LOAD = 1000, /* one busy CPU, or more */
    BUSY_LOAD = 50,
    BUSIER = 4,       /* A worker gives way only to one with this many times its load, so that none flap. */
    GRACE_TICKS = 3,  /* For this long a freed placement is kept for a replacement, or for a busy worker. */
    STEADY_TICKS = 10 /* Fewer workers than placements have all started once their number lasts this long. */
};

typedef struct {
    bool is_ready, is_running, must_stop;
    pid_t thread;
    pthread_cond_t alarm;
    int64_t last_tick, cpu_time;
    int load, free_ticks, turn_ticks;
    void *request, *turn; /* locks */
    bool has_moved;
    Mask moved_from;
    int workers, steady_ticks, children_starting;
} Watch;

static Watch watch;

static int64_t cpu_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

static void measure_load(void)
{
    int64_t time = now(), used = cpu_time();
    int64_t load = (used - watch.cpu_time) * FULL_LOAD / (time - watch.last_tick + 1);
    watch.load = (3 * watch.load + (int)(load < FULL_LOAD ? load : FULL_LOAD)) / 4;
    watch.last_tick = time, watch.cpu_time = used;
}

static void drop(void **lock)
{
    if (*lock)
        release_locks(*lock);
    *lock = NULL;
}

static void move(int number, int locks)
{
    watch.has_moved = true, watch.moved_from = plan.cpus;
    change_to(number, locks);
}

/* The next two close `locks`. A request for a placement is a lock whose position tells the asker's load. */

static void give_way_if_idle(int locks)
{
    int needed = BUSY_LOAD + BUSIER * watch.load;
    bool is_wanted = needed <= FULL_LOAD && is_any_locked(locks, plan.key + REQUEST_KEYS + needed,
                                                          FULL_LOAD - needed + 1);
    /* The turn keeps the other idle workers from answering the same request. */
    if (is_wanted && !watch.turn && try_lock(locks, plan.key + TURN_KEY)) {
        watch.turn = hold_locks(locks);
        watch.turn_ticks = GRACE_TICKS - 1;
        move(NO_PLACEMENT, -1);
    } else {
        close(locks);
    }
}

static void look_for_placement(int locks)
{
    bool is_busy = watch.load >= BUSY_LOAD, has_rank = family.rank != NO_PLACEMENT;
    int number = NO_PLACEMENT;
    watch.free_ticks = count_held(locks) < family.placements ? watch.free_ticks + 1 : 0;
    if (has_rank && lock_placement(locks, family.rank))
        number = family.rank;
    else if (watch.free_ticks > (is_busy && !has_rank ? 0 : GRACE_TICKS))
        number = lock_placement(locks, family.last_number) ? family.last_number
                                                           : lock_any_placement(locks, plan.threads);
    drop(&watch.request);
    if (number != NO_PLACEMENT) {
        watch.free_ticks = 0;
        move(number, locks);
    } else if (is_busy && share_lock(locks, plan.key + REQUEST_KEYS + watch.load)) {
        watch.request = hold_locks(locks);
    } else {
        close(locks);
    }
}

static void follow_workers(int locks)
{
    int workers = count_held(locks);
    close(locks);
    watch.steady_ticks = workers == watch.workers ? watch.steady_ticks + (watch.steady_ticks < STEADY_TICKS) : 0;
    watch.workers = workers;
    if (watch.children_starting)
        return;
    if (workers == family.placements || (workers && watch.steady_ticks == STEADY_TICKS))
        move_threads(family.pid, &family.pool, &family.reserved);
    else if (!workers && watch.steady_ticks == GRACE_TICKS)
        move_threads(family.pid, &family.reserved, &family.pool);
}

static bool moves_to_reserved(void)
{
    return family.standing == AS_PARENT && family.has_reserved && family.placements;
}

static bool has_work(void)
{
    bool is_settled_rank = family.rank != NO_PLACEMENT && family.number != NO_PLACEMENT;
    return moves_to_reserved() || (family.standing == AS_WORKER && family.placements && !is_settled_rank);
}

static void tick(void)
{
    measure_load();
    if (watch.has_moved) /* A thread that was being born, or on its way home, may have been missed. */
        move_threads(family.pid, &watch.moved_from, &plan.cpus);
    watch.has_moved = false;
    if (is_python_behind())
        tell_python_when_ready();
    if (watch.turn && !watch.turn_ticks--)
        drop(&watch.turn);
    int locks = open_locks();
    if (locks < 0)
        return;
    note_company(locks);
    if (is_daemon())
        become_parent();
    if (moves_to_reserved())
        follow_workers(locks);
    else if (!has_work())
        close(locks);
    else if (family.number == NO_PLACEMENT)
        look_for_placement(locks);
    else
        give_way_if_idle(locks);
}

static void *run_watcher(void *unused)
{
    use_private_descriptors();
    pthread_setname_np(pthread_self(), WATCHER_NAME);
    pthread_mutex_lock(&places_lock);
    watch.thread = this_thread();
    while (!watch.must_stop && (has_work() || watch.has_moved || is_python_behind())) {
        int64_t due = watch.last_tick + TICK;
        struct timespec time = {due / (1000 * MILLISECOND), due % (1000 * MILLISECOND)};
        if (pthread_cond_timedwait(&watch.alarm, &places_lock, &time))
            tick();
    }
    drop(&watch.request);
    drop(&watch.turn);
    watch.is_running = false;
    pthread_mutex_unlock(&places_lock);
    return unused;
}

/* Returns once the kernel no longer counts the thread. */
void stop_watcher(void)
{
    int saved = errno;
    pthread_mutex_lock(&places_lock);
    watch.must_stop = true;
    while (watch.is_running) {
        pthread_cond_signal(&watch.alarm);
        pthread_mutex_unlock(&places_lock);
        sched_yield();
        pthread_mutex_lock(&places_lock);
    }
    pid_t thread = watch.thread;
    watch.thread = 0, watch.must_stop = false;
    pthread_mutex_unlock(&places_lock);
    while (thread && is_thread_of(family.pid, thread))
        sched_yield();
    errno = saved;
}

/* A program may end by letting its last thread return, and ours must not be that one. */
static void end_with_first_thread(void *unused)
{
    (void)unused;
    stop_watcher();
}

static void get_ready(void)
{
    static pthread_key_t key;
    static bool has_key;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&watch.alarm, &attributes);
    has_key = has_key || !pthread_key_create(&key, end_with_first_thread);
    if (has_key)
        pthread_setspecific(key, &watch);
    watch.last_tick = now(), watch.cpu_time = cpu_time();
    watch.load = family.number == NO_PLACEMENT ? 0 : FULL_LOAD / BUSIER; /* It gets a moment to start work. */
    watch.is_ready = true;
}

/* If there is work for one, and none is running. */
void start_watcher(void)
{
    if (!has_work())
        return;
    int saved = errno;
    pthread_mutex_lock(&places_lock);
    bool is_needed = !watch.is_running;
    if (!watch.is_ready)
        get_ready();
    watch.is_running = true;
    pthread_mutex_unlock(&places_lock);
    if (is_needed) {
        pthread_t thread;
        sigset_t all, former;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &former); /* The program's signals are not for this thread. */
        if (pthread_create(&thread, NULL, run_watcher, NULL))
            watch.is_running = false;
        else
            pthread_detach(thread);
        pthread_sigmask(SIG_SETMASK, &former, NULL);
    }
    errno = saved;
}

/* In a fork, which has neither the thread nor its locks. */
void forget_watcher(void)
{
    watch = (Watch){0};
}

/* While the parent starts a program, it must not be moved back to the reserved cores. */
void note_children_starting(int change)
{
    if (!moves_to_reserved() || getpid() != family.pid)
        return;
    pthread_mutex_lock(&places_lock);
    watch.children_starting += change;
    pthread_mutex_unlock(&places_lock);
}
