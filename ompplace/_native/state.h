/* What this process is, and where it belongs. */
#pragma once
#include "kernel.h"

#include <signal.h>

/* What a process is to the launch. Only lifecycle.c changes it. Under plain `run` every process is a worker. */
typedef enum {
    ROLE_NONE,    /* There is no launch, so the library does nothing. */
    ROLE_WRAPPER, /* a shell or the like, on the way to the program that computes */
    ROLE_WORKER,  /* It computes, and its team is pinned. */
    ROLE_FORK,    /* of a worker, in whose placement it stays */
    ROLE_HELPER,  /* a program that a worker has started. It is never pinned. */
    ROLE_PARENT,  /* It starts the workers, as under --children, and is never pinned. */
} Role;

typedef enum { NO_PARENT, KNOWN_PARENT, UNKNOWN_PARENT } Parentage;

typedef struct {
    Mask cpus, share; /* the worker's mask, and that of what it starts */
    Mask team, nodes; /* `team` is empty if nothing is pinned. */
    int number, threads, memory_mode;
    const char *cpu_list;
} Placement;

typedef struct {
    Role role;
    Parentage parentage;
    const Placement *placement; /* `launch`, until a parent or one of its workers gets its own */
    pid_t pid, session;         /* After vfork, `pid` is still the caller's. */
    bool computes;              /* It is Python or has OpenMP code. */
    bool is_sandboxed;          /* since the launch, so it has no watcher and no pins */
    bool may_start_sandbox;     /* This process has begun a sandbox, or its child after vfork has. */

    /* The rest is as the launch gave it. The texts are copies, since setproctitle overwrites the originals. */
    Placement launch;
    bool is_plain;       /* No option or launcher has chosen its CPUs, so the mask is the program's. */
    bool pins_when_busy; /* A team is pinned only while it is busy, and not from its start. */
    bool sets_masks, pins_threads, keeps_mask, is_strict;
    bool is_inherited, goes_home, gives_way, may_take_any_cores, shares_pool;
    uint64_t launch_hash; /* of its record, which tells it from any other */
    const char *library, *preloads, *runtime_preloads, *program, *cores, *debug_file, *report_file;
} State;

extern State state;

bool read_state(void);
void check_host_and_sandbox(void); /* where the loader has just opened files, so that we may too */
bool is_our_launch(StringList environment);
bool has_mask_of_placement(pid_t thread, const Placement *placement);
bool has_our_mask(void);
bool may_pin_thread(pid_t thread); /* The program has changed neither its mask nor its scheduling class. */
void choose_unpinned_mask(void);       /* before the first pin, in a thread that floats */
void unpin_thread(pid_t thread);

void block_signals(sigset_t *before);
void note_signals_blocked(void); /* for good, in the calling thread, which spares the lock two system calls */

/* One lock covers `state` and the teams. It blocks signals, so that no handler can find it held. */
void lock_state(void);
void unlock_state(void);
void reset_lock_in_fork(void);
void assert_locked(void); /* aborts only in a build with OMPPLACE_CHECKED */

bool writes_to_stderr(void);
#define debug(...) (*state.debug_file ? append_to_debug_file(__VA_ARGS__) : (void)0)
void append_to_debug_file(const char *format, ...) __attribute__((format(printf, 1, 2)));
