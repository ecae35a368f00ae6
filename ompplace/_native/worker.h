/* The parts of the worker library. docs/children.md has the rules that they keep. */
#ifndef OMPPLACE_WORKER_H
#define OMPPLACE_WORKER_H

#include "common.h"

/* DECLARE_NEXT(f) lets NEXT(f) give the function of that name in the next library. It is looked up as this
 * library loads, since dlsym waits for any dlopen, or at first use if another constructor gets there first. */
#define NEXT(function)                                                                          \
    ({                                                                                          \
        if (!next_##function)                                                                   \
            next_##function = dlsym(RTLD_NEXT, #function);                                      \
        next_##function;                                                                        \
    })
#define DECLARE_NEXT(function)                                                                  \
    static __typeof__(function) *next_##function;                                               \
    static __attribute__((constructor)) void find_next_##function(void) { (void)NEXT(function); }

typedef char *const *List;

/* kernel.c: masks and locks. */

/* cpu_set_t stops at 1,024 CPUs; a kernel can be built for 8,192. */
typedef struct {
    cpu_set_t part[8192 / CPU_SETSIZE];
} Mask;

long plain_syscall(long number, long a, long b, long c, long d, long e, long f);
Mask mask_of(pid_t thread); /* 0 is the calling thread */
bool set_mask(pid_t thread, const Mask *mask);
Mask only_cpu(int cpu);
int count_cpus(const Mask *mask);
bool has_mask(pid_t thread, const Mask *mask);

int open_locks(void);
bool try_lock(int locks, uint64_t key);
int count_locks(int locks, uint64_t first_key, int keys);
void *hold_locks(int locks); /* closes the descriptor */
void release_locks(void *held);

/* plan.c: what the launch gave this process, read once. */

enum { MOST_GIVEN = 32 };

typedef struct {
    const char *name, *value;
} Variable;

typedef struct {
    bool is_active; /* This process is a worker or a wrapper. Otherwise the library does nothing. */
    bool is_worker;
    bool is_inherited, pins_threads, is_strict, is_unbound, goes_home;
    int threads, first_cpu;
    Mask cpus, start_mask;
    pid_t pid; /* A fork has another. */
    uint64_t key;
    const char *depth, *preloads, *runtime_preloads;
    Variable given[MOST_GIVEN];
    size_t given_count;
} Plan;

extern Plan plan;
extern bool has_started_main;
void read_plan(void);
const char *given_value(const char *name);
bool has_planned_mask(void);
bool has_loaded_openmp_code(void);

/* variables.c: what the next program sees. */

enum { MOST_EDITS = 96 };

typedef struct {
    struct {
        const char *name, *value; /* A value of NULL removes the variable. */
        size_t size;              /* of the name, which need not end in a NUL */
    } list[MOST_EDITS];
    size_t count;
    const char *dropped_preloads; /* These entries go from LD_PRELOAD. */
} Edits;

const char *value_in(List environment, const char *name);
bool is_our_plan(List environment);
bool has_our_places(List environment);
void edit_for_helper(Edits *edits, List environment, List argv);
void edit_for_successor(Edits *edits, List environment);
bool publish_count(int count);
void withdraw_for_kmp_restart(void);
void release_followers(void);

/* programs.c */
bool can_keep_the_rules(const char *path, bool search);

/* runtimes.c: the OpenMP runtimes that have started in this process. */

typedef struct {
    Object object;
    bool is_gnu;
    bool has_our_places; /* It started with them, so its calls to set a mask are ours to grant. */
    bool must_float;
    void *handle;
    Api api;
} Runtime;

Runtime *runtime_at(const void *code);
Runtime *notice_runtime(const void *code);
void note_pool(Runtime *runtime);
void forget_pools(void);
void replace_count(int old_count, int new_count);

/* places.c */
extern pthread_mutex_t places_lock;
extern PER_THREAD bool is_going_home;
bool is_team_mate(void);
bool unpin_for_child(void);
void pin_again(void);
void forget_teams(void);

/* counts.c */
void prepare_share(void);
void finish_share_in_parent(void);
void take_share_in_child(void);

#endif
