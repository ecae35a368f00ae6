/* What this process is, and where it belongs. */
#pragma once
#include "kernel.h"

#include <signal.h>

/* The roles of docs/glossary.md. Only lifecycle.c changes one. */
typedef enum {
    ROLE_NONE, /* There is no launch, so the library does nothing. */
    ROLE_WRAPPER,
    ROLE_WORKER,
    ROLE_FORK, /* of a worker, in whose placement it stays */
    ROLE_HELPER,
    ROLE_PARENT,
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
    bool may_start_sandbox;     /* The same, or a child that shares or has copied its memory is. */

    /* The rest is as the launch gave it. The texts are copies, since a title overwrites the originals. */
    Placement launch;
    bool is_plain;   /* Nobody has spelled out its CPUs, so the mask is the program's. */
    bool earns_pins; /* So is that of each thread, until its team has been busy for a while. */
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
