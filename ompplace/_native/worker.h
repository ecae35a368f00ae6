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

#define MILLISECOND 1000000LL
#define OWN_PROGRAM "/proc/self/exe"

enum { NO_CPU = -1, NO_PLACEMENT = -1 };

/* Each lock is at `plan.key` plus an offset. The offsets from a process id times 65,536 are that process's. */
enum { PLACEMENT_KEYS = -0x20000, REQUEST_KEYS = -0x8000, TURN_KEY = -1 };

/* kernel.c: masks, threads and locks. */

enum { MOST_CPUS = 8192 }; /* what a kernel can be built for; cpu_set_t stops at 1,024 */
typedef struct {
    cpu_set_t part[MOST_CPUS / CPU_SETSIZE];
} Mask;

long plain_syscall(long number, long a, long b, long c, long d, long e, long f);
Mask mask_of(pid_t thread); /* 0 is the calling thread */
bool set_mask(pid_t thread, const Mask *mask);
Mask only_cpu(int cpu);
int count_cpus(const Mask *mask);
bool has_mask(pid_t thread, const Mask *mask);
int parse_cpus(const char *text, Mask *mask); /* Returns the lowest, or NO_CPU if it is empty or damaged. */
void set_memory_policy(int mode, const Mask *nodes);

int64_t now(void);
void nap(void);
size_t read_file(const char *path, char *text, size_t room);
pid_t this_thread(void);
bool is_thread_of(pid_t process, pid_t thread);
char process_state(pid_t process, pid_t thread);
bool is_awake(pid_t process, pid_t thread);
void move_threads(pid_t process, const Mask *from, const Mask *to);
void use_private_descriptors(void);

int open_locks(void);
bool try_lock(int locks, uint64_t key);
bool share_lock(int locks, uint64_t key);
bool is_any_locked(int locks, uint64_t first_key, int keys);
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
    int threads, launch_threads, first_cpu; /* The launch gives every worker of a parent the smallest count. */
    Mask cpus, start_mask;
    pid_t pid; /* A fork has another. */
    uint64_t key, places_key;
    const char *depth, *launch_count, *preloads, *runtime_preloads;
    Variable given[MOST_GIVEN];
    size_t given_count;
} Plan;

extern Plan plan;
extern bool has_started_main;
void read_plan(void);
char *copy_of(const char *name, const char *fallback);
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
bool has_own_binding(List environment);
bool has_our_places(List environment);
void edit_for_helper(Edits *edits, List environment, List argv);
void edit_for_successor(Edits *edits, List environment, const char *path, bool is_child);
void set_own_variable(const char *name, const char *value, size_t size);
bool publish_all_counts(int count);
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
void unseat_mates(void);
void seat_mates(void);

/* counts.c */
void prepare_share(void);
void finish_share_in_parent(void);
void take_share_in_child(void);
void start_with_count(int count);
void fork_with_count(int count);

/* family.c: this process's part under --children. */

typedef enum {
    WITHOUT_PARENT, /* The launch was not under --children. */
    AS_WRAPPER,
    AS_PARENT,
    AS_SERVICE, /* It takes no placement, and its forks do. */
    AS_WORKER,  /* It has a placement, or looks for one. */
    AS_FORK,    /* It stays where it was born. */
} Standing;

typedef struct {
    Standing standing;
    pid_t pid; /* This process, also in a fork. After vfork it is the caller's. */
    int placements, number, last_number, rank;
    bool has_reserved;
    Mask pool, reserved;
    const char *program, *pool_text;
} Family;

extern Family family;
void start_family(void);
void note_openmp_use(void);
bool starts_workers(void);
void note_company(int locks);
bool is_daemon(void);
void become_parent(void);
void before_any_child(void);
bool is_next_under_parent(bool is_child);
void prepare_placement(void);
void finish_placement_in_parent(void);
void take_placement_in_child(void);

/* placements.c */
bool read_placements(char *table);
int threads_of(int number);
int count_held(int locks);
bool lock_placement(int locks, int number);
int lock_any_placement(int locks, int threads);
void start_in(int number, int locks);
void change_to(int number, int locks);
void forget_lock(void);
void publish_placement(void);
void follow_memory_policy(void);
void enter_pool(void);
void leave_pool(const Mask *former);

/* watcher.c */
void start_watcher(void);
void stop_watcher(void);
void forget_watcher(void);
void note_children_starting(int change);

/* python.c */
bool is_python(void);
void find_python(void);
bool tell_python(void);
void tell_python_when_ready(void);
bool is_python_behind(void);
bool python_warns_of_threads(void);

#endif
