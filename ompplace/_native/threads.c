/* Interposes the calls that start a thread, fork or set a mask, but for pthread_setaffinity_np in loading.c. That
 * is how we learn of each thread that a runtime starts, and of each mask that the program chooses for itself. It
 * also keeps a new thread from inheriting the one CPU of a pinned one. */
#include "threads.h"
#include "consumers.h"
#include "lifecycle.h"
#include "next.h"
#include "protection.h"
#include "pools.h"
#include "report.h"
#include "pinning.h"
#include "team.h"
#include "watcher.h"

EXPORT int thrd_create(void *thread, int (*body)(void *), void *argument);

DECLARE_NEXT(fork)
DECLARE_NEXT(pthread_create)
DECLARE_NEXT(sched_setaffinity)
DECLARE_NEXT(thrd_create)

typedef __typeof__(pthread_create) Creator;

const Runtime *runtime_of_tool;
PER_THREAD unsigned requested_threads;
static Creator *first_creator; /* ours, or a sanitizer's or a profiler's that then calls ours */

static int start_thread(pthread_t *thread, const pthread_attr_t *attributes, ThreadBody *body, void *argument)
{
    unpin_for_child();
    int error = NEXT(pthread_create)(thread, attributes, body, argument);
    /* Under a limit on threads the program's come first. */
    if (error == EAGAIN && stop_watcher_for_good())
        error = NEXT(pthread_create)(thread, attributes, body, argument);
    repin_after_child();
    return error;
}

static int start_member(const Runtime *runtime, Creator *create, pthread_t *thread,
                        const pthread_attr_t *attributes, ThreadBody *body, void *argument)
{
    note_openmp_use();
    note_new_thread(runtime);
    bool may_pin = pins_threads_of(runtime) && (runtime->is_gnu || runtime == LOAD(runtime_of_tool));
    int size = runtime->is_gnu ? size_of_starting_team(runtime) : (int)requested_threads;
    report_team(size);
    Member *member = add_member(runtime, may_pin, size, body, argument);
    if (!member)
        return create(thread, attributes, body, argument);
    int error = create(thread, attributes, run_watched_member, member);
    if (error)
        remove_member(member);
    note_thread_start();
    start_or_stop_watcher();
    return error;
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, ThreadBody *body, void *argument)
{
    KEEP_ERRNO;
    const Runtime *runtime = initialize_library() ? runtime_at(body) : NULL;
    return runtime ? start_member(runtime, start_thread, thread, attributes, body, argument)
                   : start_thread(thread, attributes, body, argument);
}

/* C11's way, which reaches pthread_create inside libc. */
EXPORT int thrd_create(void *thread, int (*body)(void *), void *argument)
{
    unpin_for_child();
    int failure = NEXT(thrd_create)(thread, body, argument);
    if (failure && stop_watcher_for_good())
        failure = NEXT(thrd_create)(thread, body, argument);
    repin_after_child();
    return failure;
}

EXPORT pid_t fork(void)
{
    pid_t child = NEXT(fork)();
    return child < 0 && errno == EAGAIN && getpid() == state.pid && stop_watcher_for_good() ? NEXT(fork)() : child;
}

void note_new_mask_of(pid_t thread)
{
    KEEP_ERRNO;
    if (has_living_members() && getpid() == state.pid)
        leave_thread_to_program(thread ? thread : own_thread_id());
}

EXPORT int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cpus)
{
    note_new_mask_of(thread);
    return NEXT(sched_setaffinity)(thread, size, cpus);
}

static int start_pool_thread(pthread_t *thread, const pthread_attr_t *attributes, ThreadBody *body, void *argument)
{
    KEEP_ERRNO;
    const Runtime *libgomp = runtime_at(body);
    if (unpark_thread(libgomp, thread, attributes, body, argument))
        return 0;
    PoolThread *record = add_pool_thread(libgomp, body, argument);
    if (!record)
        return EAGAIN;
    int error = start_member(libgomp, LOAD(first_creator), thread, attributes, run_pool_thread, record);
    if (error)
        end_pool_thread(record);
    return error;
}

void intercept_thread_creation(const Runtime *libgomp)
{
    Pages pages;
    Reference reference;
    STORE(first_creator, find_global("pthread_create", NULL));
    if (!make_relro_writable(&libgomp->object, &pages))
        return;
    for (References walk = references_of(&libgomp->object, false); next_reference(&walk, &reference);) {
        if (strings_equal(reference.name, "pthread_detach"))
            *reference.slot = detach_pool_thread;
        if (strings_equal(reference.name, "pthread_create")) {
            *reference.slot = start_pool_thread;
            note_slot_for_threads(libgomp, reference.slot);
        }
    }
    restore_protection(&pages);
}
