#include "lifecycle.h"
#include "counts.h"
#include "heap.h"
#include "huge_pages.h"
#include "imports.h"
#include "locks.h"
#include "placements.h"
#include "pools.h"
#include "programs.h"
#include "python.h"
#include "report.h"
#include "seats.h"
#include "spinning.h"
#include "team.h"
#include "variables.h"
#include "watcher.h"

/* Asking whether a lock is free costs more than a small region. */
enum { ASKING_INTERVAL_MS = 20 };

static bool is_past_constructors;
static bool may_take_placement; /* It has none, and the program has chosen no CPUs of its own. */
static const Mask *mask_at_birth; /* of a fork, if we have changed it */
static bool is_before_parent; /* a wrapper between the launch and the parent */
static PER_THREAD const Placement *entered;

static const char *const role_names[] = {
    [AS_WRAPPER] = "wrapper", [AS_WORKER] = "worker", [AS_FORK] = "fork",
    [AS_HELPER] = "helper",   [AS_PARENT] = "parent",
};

/* Behind a shell, and in a daemon, what looks like a worker may be the real parent. Its children must not all
 * be confined to its one placement, so they look for their own. */
static bool may_be_parent(pid_t session)
{
    if (state.parentage == NO_PARENT || LOAD(state.role) != AS_WORKER || has_rank())
        return false;
    return state.parentage == UNKNOWN_PARENT || session != state.session || has_parent_ended();
}

/* Before main or in a fresh fork, where the variables can still say where the worker is. */
static void join_as_worker(void)
{
    lock_state();
    may_take_placement = !take_placement();
    unlock_state();
    if (may_take_placement)
        debug("finds no free placement, and floats");
    enter(entered = state.placement);
    publish_placement();
}

/* The worker has one CPU of each core, so that its team has that size. Other processes may use them all. */
static bool move_to_share(void)
{
    const Placement *placement = LOAD(state.placement);
    bool is_wider = memcmp(&placement->share, &placement->cpus, sizeof(Mask)) && state.role != AS_PARENT;
    bool may_move = is_wider && !LOAD(state.is_sandboxed);
    return may_move && has_mask(0, &placement->cpus) && set_mask(0, &placement->share);
}

static void leave_share(void)
{
    bool is_wider = memcmp(&state.launch.share, &state.launch.cpus, sizeof(Mask));
    if (is_wider && state.parentage == NO_PARENT && !LOAD(state.is_sandboxed))
        move_threads(&state.launch.share, &state.launch.cpus);
}

static void after_fork(void)
{
    KEEP_ERRNO;
    reset_lock_in_fork();
    forget_teams_in_fork();
    forget_watcher_in_fork();
    forget_pools_in_fork();
    forget_spare_memory_in_fork();
    forget_sizes_in_fork();
    restart_report_in_fork();
    state.pid = getpid();
    mask_at_birth = NULL;
    pid_t session = state.parentage == NO_PARENT ? 0 : getsid(0);
    bool is_in_doubt = may_be_parent(session), is_parents_child = is_in_doubt || state.role == AS_PARENT;
    if (is_in_doubt)
        state.parentage = UNKNOWN_PARENT;
    state.session = session;
    if (is_parents_child && !state.is_sandboxed && has_our_mask()) {
        forget_placement_in_fork();
        state.role = state.computes ? AS_WORKER : AS_WRAPPER;
        may_take_placement = true;
        if (state.computes) {
            join_as_worker();
            tell_python_of_placement();
        } else {
            enter(state.placement);
        }
        mask_at_birth = &state.placement->cpus;
    } else {
        if (move_to_share())
            mask_at_birth = &state.placement->share;
        if (state.role == AS_WORKER || state.role == AS_PARENT) {
            state.role = AS_FORK;
            may_take_placement = false;
        }
    }
    debug("is forked, as %s", role_names[state.role]);
    restart_runtimes_in_fork();
}

/* libomp's own handler runs after ours, and gives the fork the parent's mask again. libiomp5 does so once
 * more as it opens its first region. */
void return_to_placement_in_fork(void)
{
    KEEP_ERRNO;
    if (mask_at_birth && state.sets_masks && !state.is_sandboxed)
        set_mask(0, mask_at_birth);
    entered = NULL;
}

static Role role_under_parent(const char *given_role)
{
    bool is_command = same(given_role, PARENT) && (state.computes || is_this_program(state.program));
    /* On SIGUSR2 gunicorn starts a second master, which later replaces the first. */
    bool is_next_master = number_in(environ, "GUNICORN_PID") == getppid();
    if (is_command || is_next_master) {
        take_parents_placement();
        return AS_PARENT;
    }
    is_before_parent = same(given_role, PARENT);
    if (!state.computes)
        return AS_WRAPPER;
    return is_pythons_service() ? AS_PARENT : AS_WORKER;
}

static void start_under_parent(const char *given_role)
{
    state.parentage = same(given_role, UNDER_UNKNOWN_PARENT) ? UNKNOWN_PARENT : KNOWN_PARENT;
    state.session = getsid(0);
    state.role = role_under_parent(given_role);
    read_rank();
    may_take_placement = state.role != AS_PARENT && has_our_mask() && !has_own_places(environ);
    if (state.role == AS_WORKER && may_take_placement) {
        join_as_worker();
        replace_given_counts(state.placement->threads);
    }
}

static void find_role(const char *given_role)
{
    if (same(given_role, HELPER)) {
        state.role = AS_HELPER;
        return;
    }
    prepare_locks(number_in(environ, LOCK_SPACE));
    /* Any other program is a wrapper until it loads or uses OpenMP, as R and Julia do late. */
    state.computes = is_python() || has_loaded_openmp_code();
    if (!state.is_plain || state.computes) /* Otherwise it makes no call until a runtime starts. */
        check_surroundings();
    if (state.is_plain) {
        state.role = AS_WORKER;
    } else if (same(given_role, WORKER)) {
        state.role = state.computes ? AS_WORKER : AS_WRAPPER;
        if (state.computes)
            leave_share();
        /* One that is started from variables alone has no mask yet, and its first place is the mask. */
        if (state.pins_threads && is_as_given(environ, OMP_PLACES) && may_use_all(0, &state.launch.cpus))
            set_mask(0, &state.launch.cpus);
    } else if (IS_ONE_OF(given_role, PARENT, UNDER_PARENT, UNDER_UNKNOWN_PARENT) && read_placements()) {
        start_under_parent(given_role);
    }
}

bool start(void)
{
    static bool has_started;
    if (!has_started) {
        KEEP_ERRNO;
        has_started = true;
        bind_imports_to_libc();
        strip_carriage_returns();
        if (read_state())
            find_role(value_in(environ, ROLE));
        if (state.role != AS_STRANGER) {
            start_report();
            pthread_atfork(NULL, NULL, after_fork);
            debug("starts as %s", role_names[state.role]);
        }
    }
    return LOAD(state.role) != AS_STRANGER;
}

static __attribute__((constructor)) void start_with_library(void)
{
    start();
    STORE(is_past_constructors, true);
}

/* Only a thread itself can change its memory policy, so after a late move each does that when it next calls
 * us. */
static void follow_placement(void)
{
    const Placement *placement = LOAD(state.placement);
    if (entered == placement || placement->number == NO_NUMBER)
        return;
    KEEP_ERRNO;
    entered = placement;
    if (has_our_mask())
        enter(placement);
}

void note_openmp_use(void)
{
    if (state.is_plain) { /* Every process is the same there, and has no placement to take. */
        if (!LOAD(state.computes))
            check_surroundings();
        STORE(state.computes, true);
        return;
    }
    KEEP_ERRNO;
    bool has_moved = false;
    lock_state();
    STORE(state.computes, true);
    if (state.role == AS_WRAPPER) {
        STORE(state.role, AS_WORKER);
        leave_share();
        debug("uses OpenMP, and so is a worker");
    }
    if (may_take_placement && !state.is_sandboxed && has_our_mask() && take_placement()) {
        STORE(may_take_placement, false);
        move_threads(&state.launch.cpus, &state.placement->cpus);
        has_moved = true;
    }
    unlock_state();
    follow_placement();
    if (has_moved)
        tell_python_of_placement();
}

const Runtime *start_runtime(const void *address)
{
    if (!start())
        return NULL;
    const Runtime *runtime = runtime_at(address);
    if (runtime ? LOAD(runtime->has_started) : !(runtime = add_runtime(address)))
        return NULL;
    note_runtime_start(runtime);
    choose_waiting(runtime);
    if (LOAD(is_past_constructors)) /* One that the user has preloaded starts in every wrapper. */
        note_openmp_use();
    return runtime;
}

bool pins_threads_of(const Runtime *runtime)
{
    Role role = LOAD(state.role);
    bool may_pin = state.pins_threads && !LOAD(state.is_sandboxed);
    return may_pin && !runtime->binds_itself && role != AS_HELPER && role != AS_PARENT;
}

static bool is_time_to_ask(void)
{
    static PER_THREAD int64_t next_time_ms;
    int64_t now_ms = time_on(CLOCK_MONOTONIC_COARSE) / MS;
    if (now_ms < next_time_ms)
        return false;
    next_time_ms = now_ms + ASKING_INTERVAL_MS;
    return true;
}

void enter_region(const Runtime *runtime, unsigned threads)
{
    if (LOAD(state.is_sandboxed) || is_member())
        return;
    bool wants_pins = threads != 1 && has_floating_team();
    bool is_unsettled = !LOAD(state.computes) || LOAD(may_take_placement) || wants_pins;
    if (is_unsettled && is_time_to_ask()) {
        KEEP_ERRNO;
        note_openmp_use();
        if (wants_pins)
            pin_team_if_free(runtime);
    }
    if (*state.report_file && (threads ? (int)threads : runtime->is_gnu ? runtime->omp.get_max_threads() : 0) == 1)
        report_team(1); /* A larger one is seen as it starts its threads. */
    follow_placement();
    note_region_start();
    if (threads != 1 && state.goes_home)
        go_home();
}

static const char *role_of_successor(List environment, bool is_new_process)
{
    Role role = LOAD(state.role);
    bool is_child = is_new_process || getpid() != state.pid || role == AS_FORK;
    bool is_in_doubt = state.parentage != NO_PARENT && may_be_parent(getsid(state.pid));
    const char *given_role = value_in(environment, ROLE); /* The shell of system() has changed it. */
    if (state.is_plain && same(given_role, PLAIN))
        return PLAIN;
    if (role == AS_HELPER || same(given_role, HELPER))
        return HELPER;
    if (state.is_inherited)
        return WORKER;
    bool is_workers_child = is_child && (role == AS_FORK || (role == AS_WORKER && !is_in_doubt));
    bool has_own_mask = state.keeps_mask && !has_our_mask(); /* as from taskset or numactl */
    if (is_workers_child || has_own_mask)
        return HELPER;
    if (state.parentage == NO_PARENT)
        return WORKER;
    if (state.parentage == UNKNOWN_PARENT || is_in_doubt || same(given_role, UNDER_UNKNOWN_PARENT))
        return UNDER_UNKNOWN_PARENT;
    bool is_or_leads_to_parent = role == AS_PARENT ? !is_child : is_before_parent && same(given_role, PARENT);
    return is_or_leads_to_parent ? PARENT : UNDER_PARENT;
}

/* This may run after vfork. It sets the program's role, or leaves that NULL if the variables are not ours. */
Detour prepare_to_start(Successor *next, bool is_new_process)
{
    Detour detour = {0};
    if (LOAD(state.may_start_sandbox)) { /* The next program inherits the filter, and is better off without us. */
        next->role = is_our_launch(next->environment) ? HELPER : NULL;
        next->is_sandboxed = true;
        if (!LOAD(state.is_sandboxed))
            unpin_for_child();
        return detour;
    }
    unpin_for_child();
    if (!is_our_launch(next->environment))
        return detour;
    next->role = role_of_successor(next->environment, is_new_process);
    detour.has_left_placement = !same(next->role, HELPER) && LOAD(state.placement) != &state.launch;
    if (detour.has_left_placement)
        enter(&state.launch);
    else if (is_new_process || getpid() != state.pid)
        detour.has_moved_to_share = move_to_share();
    return detour;
}

void end_detour(Detour detour)
{
    KEEP_ERRNO;
    if (detour.has_left_placement)
        enter(LOAD(state.placement));
    if (detour.has_moved_to_share && has_mask(0, &LOAD(state.placement)->share))
        set_mask(0, &LOAD(state.placement)->cpus);
    pin_again();
}
