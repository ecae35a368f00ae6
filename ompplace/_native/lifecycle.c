/* Decides this process's role, and acts on it: at the start, in the child of a fork, at the first use of OpenMP,
 * and before an exec. The same library is loaded into shells, workers, pools and their helpers, and only the role
 * says which of them get a placement and pins. state.h has the roles. */
#include "lifecycle.h"
#include "counts.h"
#include "heap.h"
#include "huge_pages.h"
#include "own_imports.h"
#include "locks.h"
#include "placements.h"
#include "pools.h"
#include "executables.h"
#include "python.h"
#include "report.h"
#include "pinning.h"
#include "spinning.h"
#include "team.h"
#include "variables.h"
#include "watcher.h"

/* Asking whether a lock is free costs more than a small region. */
enum { ASKING_INTERVAL_MS = 20 };

static bool is_past_constructors;
static bool may_take_placement; /* It has none, and the program has chosen no CPUs of its own. */
static const Mask *mask_after_fork; /* of a fork, if we have changed it */
static bool is_before_parent; /* a wrapper between the launch and the parent */
static PER_THREAD const Placement *applied_placement;

static const char *const role_names[] = {
    [ROLE_WRAPPER] = "wrapper", [ROLE_WORKER] = "worker", [ROLE_FORK] = "fork",
    [ROLE_HELPER] = "helper",   [ROLE_PARENT] = "parent",
};

/* What looks like a worker may be the real parent: behind a shell, in a daemon, or as one process too many, such as
 * a server's successor. Its children must not all be confined to its one placement, so they look for their own. */
static bool may_be_parent(pid_t session)
{
    if (state.parentage == NO_PARENT || LOAD(state.role) != ROLE_WORKER || has_rank())
        return false;
    return state.parentage == UNKNOWN_PARENT || LOAD(may_take_placement) || session != state.session
           || has_parent_ended();
}

/* Before main or in a fresh fork, where the variables can still say where the worker is. */
static void join_as_worker(void)
{
    lock_state();
    may_take_placement = !take_placement();
    unlock_state();
    if (may_take_placement)
        debug("finds no free placement, and floats");
    apply_placement(applied_placement = state.placement);
    publish_placement();
}

/* The worker has one CPU of each core, so that its team has that size. Other processes may use them all. */
static bool move_to_share(void)
{
    const Placement *placement = LOAD(state.placement);
    bool is_wider = !masks_equal(&placement->share, &placement->cpus) && state.role != ROLE_PARENT;
    bool may_move = is_wider && !LOAD(state.is_sandboxed);
    return may_move && has_affinity(0, &placement->cpus) && set_affinity(0, &placement->share);
}

static void leave_share(void)
{
    bool is_wider = !masks_equal(&state.launch.share, &state.launch.cpus);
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
    mask_after_fork = NULL;
    pid_t session = state.parentage == NO_PARENT ? 0 : getsid(0);
    bool is_in_doubt = may_be_parent(session), is_parents_child = is_in_doubt || state.role == ROLE_PARENT;
    if (is_in_doubt)
        state.parentage = UNKNOWN_PARENT;
    state.session = session;
    if (is_parents_child && !state.is_sandboxed && has_our_mask()) {
        forget_placement_in_fork();
        state.role = state.computes ? ROLE_WORKER : ROLE_WRAPPER;
        may_take_placement = true;
        if (state.computes) {
            join_as_worker();
            tell_python_of_placement();
        } else {
            apply_placement(state.placement);
        }
        mask_after_fork = &state.placement->cpus;
    } else {
        if (move_to_share())
            mask_after_fork = &state.placement->share;
        if (state.role == ROLE_WORKER || state.role == ROLE_PARENT) {
            state.role = ROLE_FORK;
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
    if (mask_after_fork && state.sets_masks && !state.is_sandboxed)
        set_affinity(0, mask_after_fork);
    applied_placement = NULL;
}

static Role role_under_parent(const char *given_role)
{
    bool is_command = strings_equal(given_role, PARENT) && (state.computes || is_this_program(state.program));
    if (is_command) {
        take_parents_placement();
        return ROLE_PARENT;
    }
    is_before_parent = strings_equal(given_role, PARENT);
    if (!state.computes)
        return ROLE_WRAPPER;
    return is_pythons_service() ? ROLE_PARENT : ROLE_WORKER;
}

static void start_under_parent(const char *given_role)
{
    state.parentage = strings_equal(given_role, UNDER_UNKNOWN_PARENT) ? UNKNOWN_PARENT : KNOWN_PARENT;
    state.session = getsid(0);
    state.role = role_under_parent(given_role);
    read_rank();
    may_take_placement = state.role != ROLE_PARENT && has_our_mask() && !has_own_places(environ);
    if (state.role == ROLE_WORKER && may_take_placement) {
        join_as_worker();
        replace_given_counts(state.placement->threads);
    }
}

static void find_role(const char *given_role)
{
    if (strings_equal(given_role, HELPER)) {
        state.role = ROLE_HELPER;
        return;
    }
    prepare_locks(number_in(environ, LOCK_SPACE));
    /* Any other program is a wrapper until it loads or uses OpenMP, as R and Julia do late. */
    state.computes = is_python() || has_loaded_openmp_code();
    if (!state.is_plain || state.computes) /* Otherwise it makes no call until a runtime starts. */
        check_host_and_sandbox();
    if (state.is_plain) {
        state.role = ROLE_WORKER;
    } else if (strings_equal(given_role, WORKER)) {
        state.role = state.computes ? ROLE_WORKER : ROLE_WRAPPER;
        if (state.computes)
            leave_share();
        /* One that is started from variables alone has no mask yet, and its first place is the mask. */
        if (state.pins_threads && is_set_by_launch(environ, OMP_PLACES) && has_all_cpus_of(0, &state.launch.cpus))
            set_affinity(0, &state.launch.cpus);
    } else if (IS_ONE_OF(given_role, PARENT, UNDER_PARENT, UNDER_UNKNOWN_PARENT) && read_placements()) {
        start_under_parent(given_role);
    }
}

bool initialize_library(void)
{
    static bool has_started;
    if (!has_started) {
        KEEP_ERRNO;
        has_started = true;
        bind_imports_to_libc();
        if (read_state())
            find_role(value_in(environ, ROLE));
        if (state.role != ROLE_NONE) {
            start_report();
            pthread_atfork(NULL, NULL, after_fork);
            debug("starts as %s", role_names[state.role]);
        }
    }
    return LOAD(state.role) != ROLE_NONE;
}

static __attribute__((constructor)) void start_with_library(void)
{
    initialize_library();
    STORE(is_past_constructors, true);
}

/* Only a thread itself can change its memory policy, so after a late move each does that when it next calls
 * us. */
static void follow_placement(void)
{
    const Placement *placement = LOAD(state.placement);
    if (applied_placement == placement || placement->number == NO_NUMBER)
        return;
    KEEP_ERRNO;
    applied_placement = placement;
    if (has_our_mask())
        apply_placement(placement);
}

void note_openmp_use(void)
{
    if (state.is_plain) { /* Every process is the same there, and has no placement to take. */
        if (!LOAD(state.computes))
            check_host_and_sandbox();
        STORE(state.computes, true);
        return;
    }
    KEEP_ERRNO;
    bool has_moved = false;
    lock_state();
    STORE(state.computes, true);
    if (state.role == ROLE_WRAPPER) {
        STORE(state.role, ROLE_WORKER);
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
    if (!initialize_library())
        return NULL;
    const Runtime *runtime = runtime_at(address);
    if (runtime ? LOAD(runtime->has_started) : !(runtime = add_runtime(address)))
        return NULL;
    note_runtime_start(runtime);
    choose_spin_control(runtime);
    if (LOAD(is_past_constructors)) /* One that the user has preloaded starts in every wrapper. */
        note_openmp_use();
    return runtime;
}

bool pins_threads_of(const Runtime *runtime)
{
    Role role = LOAD(state.role);
    bool may_pin = state.pins_threads && !LOAD(state.is_sandboxed);
    return may_pin && !runtime->binds_itself && role != ROLE_HELPER && role != ROLE_PARENT;
}

static bool is_time_to_ask(void)
{
    static PER_THREAD int64_t next_time_ms;
    int64_t now_ms = read_clock(CLOCK_MONOTONIC_COARSE) / MS;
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
        move_primary_home();
}

static const char *role_of_next_program(StringList environment, bool is_new_process)
{
    Role role = LOAD(state.role);
    bool is_child = is_new_process || getpid() != state.pid || role == ROLE_FORK;
    bool is_in_doubt = state.parentage != NO_PARENT && may_be_parent(getsid(state.pid));
    const char *given_role = value_in(environment, ROLE); /* The shell of system() has changed it. */
    if (state.is_plain && strings_equal(given_role, PLAIN))
        return PLAIN;
    if (role == ROLE_HELPER || strings_equal(given_role, HELPER))
        return HELPER;
    if (state.is_inherited)
        return WORKER;
    bool is_workers_child = is_child && (role == ROLE_FORK || (role == ROLE_WORKER && !is_in_doubt));
    bool has_own_mask = state.keeps_mask && !has_our_mask(); /* as from taskset or numactl */
    if (is_workers_child || has_own_mask)
        return HELPER;
    if (state.parentage == NO_PARENT)
        return WORKER;
    if (state.parentage == UNKNOWN_PARENT || is_in_doubt || strings_equal(given_role, UNDER_UNKNOWN_PARENT))
        return UNDER_UNKNOWN_PARENT;
    bool is_or_leads_to_parent =
        role == ROLE_PARENT ? !is_child : is_before_parent && strings_equal(given_role, PARENT);
    return is_or_leads_to_parent ? PARENT : UNDER_PARENT;
}

/* This may run after vfork. It sets the program's role, or leaves that NULL if the variables are not ours. */
MaskChange prepare_for_exec(NextProgram *next, bool is_new_process)
{
    MaskChange change = {0};
    if (LOAD(state.may_start_sandbox)) { /* The next program inherits the filter, and is better off without us. */
        next->role = is_our_launch(next->environment) ? HELPER : NULL;
        next->is_sandboxed = true;
        if (!LOAD(state.is_sandboxed))
            unpin_for_child();
        return change;
    }
    unpin_for_child();
    if (!is_our_launch(next->environment))
        return change;
    next->role = role_of_next_program(next->environment, is_new_process);
    change.has_left_placement = !strings_equal(next->role, HELPER) && LOAD(state.placement) != &state.launch;
    if (change.has_left_placement)
        apply_placement(&state.launch);
    else if (is_new_process || getpid() != state.pid)
        change.has_moved_to_share = move_to_share();
    return change;
}

void undo_mask_change(MaskChange change)
{
    KEEP_ERRNO;
    if (change.has_left_placement)
        apply_placement(LOAD(state.placement));
    if (change.has_moved_to_share && has_affinity(0, &LOAD(state.placement)->share))
        set_affinity(0, &LOAD(state.placement)->cpus);
    repin_after_child();
}
