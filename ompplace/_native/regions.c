/* The regions library: sees each region that opens, and each question about the thread count.
 *
 * It passes them on to the guard and to the worker library, and then to the runtime. It is preloaded just
 * ahead of a runtime, and only then: with several private copies there is no sure way to tell which one a
 * caller's other symbols are bound to.
 */
#include "common.h"

#include <limits.h>

#pragma weak ompplace_before_region
#pragma weak ompplace_before_reading_count
#pragma weak ompplace_before_setting_count

static Api api;

/* At first use, since other libraries' constructors run before ours. */
static bool find_runtime(void)
{
    if (__atomic_load_n(&api.get_level, __ATOMIC_ACQUIRE))
        return true;
    void *get_level = dlsym(RTLD_NEXT, "omp_get_level");
    api.get_max_threads = dlsym(RTLD_NEXT, "omp_get_max_threads");
    api.set_num_threads = dlsym(RTLD_NEXT, "omp_set_num_threads");
    if (!get_level || !api.get_max_threads || !api.set_num_threads)
        return false;
    start_guard(get_level);
    __atomic_store_n(&api.get_level, get_level, __ATOMIC_RELEASE);
    return true;
}

static inline void settle_count(void)
{
    if (ompplace_before_reading_count && find_runtime())
        ompplace_before_reading_count(&api);
}

/* `threads` is the team size asked for, or 0 for the default. */
static inline void enter_region(const void *code, unsigned threads)
{
    if (!find_runtime())
        return;
    guard_caller(code);
    if (ompplace_before_region)
        ompplace_before_region(&api, threads);
}

static void *find_entry(const char *name, void *body)
{
    Dl_info caller, self;
    void *entry = dlsym(RTLD_NEXT, name), *library;
    /* An entry point newer than the preloaded runtime: go where the loader would have gone. */
    if (!entry && dladdr(body, &caller) && (library = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD)))
        entry = dlsym(library, name);
    if (!entry || (dladdr(entry, &caller) && dladdr(&api, &self) && caller.dli_fbase == self.dli_fbase)) {
        fprintf(stderr, "ompplace: no OpenMP runtime in this process has %s\n", name);
        abort();
    }
    return entry;
}

#define UNPACK(...) __VA_ARGS__
#define ENTRY(type, give, name, parameters, arguments)                                         \
    EXPORT type name(void (*body)(void *), void *data, unsigned threads UNPACK parameters)     \
    {                                                                                          \
        static __typeof__(name) *cached;                                                       \
        __typeof__(name) *next = __atomic_load_n(&cached, __ATOMIC_RELAXED);                   \
        if (!next)                                                                             \
            __atomic_store_n(&cached, next = find_entry(#name, body), __ATOMIC_RELAXED);       \
        settle_count();                                                                        \
        enter_region(body, threads);                                                           \
        give next(body, data, threads UNPACK arguments);                                       \
    }
#define REGION(name, parameters, arguments) ENTRY(void, , name, parameters, arguments)
#define CHUNKED_LOOP(name) REGION(name, (, long a, long b, long c, long d, unsigned e), (, a, b, c, d, e))
#define RUNTIME_LOOP(name) REGION(name, (, long a, long b, long c, unsigned d), (, a, b, c, d))
#define OLD_CHUNKED_LOOP(name) REGION(name, (, long a, long b, long c, long d), (, a, b, c, d))

REGION(GOMP_parallel, (, unsigned flags), (, flags))
ENTRY(unsigned, return, GOMP_parallel_reductions, (, unsigned flags), (, flags))
REGION(GOMP_parallel_sections, (, unsigned count, unsigned flags), (, count, flags))
CHUNKED_LOOP(GOMP_parallel_loop_static)
CHUNKED_LOOP(GOMP_parallel_loop_dynamic)
CHUNKED_LOOP(GOMP_parallel_loop_guided)
CHUNKED_LOOP(GOMP_parallel_loop_nonmonotonic_dynamic)
CHUNKED_LOOP(GOMP_parallel_loop_nonmonotonic_guided)
RUNTIME_LOOP(GOMP_parallel_loop_runtime)
RUNTIME_LOOP(GOMP_parallel_loop_nonmonotonic_runtime)
RUNTIME_LOOP(GOMP_parallel_loop_maybe_nonmonotonic_runtime)
/* What GCC emitted before 4.9. */
REGION(GOMP_parallel_start, (), ())
REGION(GOMP_parallel_sections_start, (, unsigned count), (, count))
REGION(GOMP_parallel_loop_runtime_start, (, long a, long b, long c), (, a, b, c))
OLD_CHUNKED_LOOP(GOMP_parallel_loop_static_start)
OLD_CHUNKED_LOOP(GOMP_parallel_loop_dynamic_start)
OLD_CHUNKED_LOOP(GOMP_parallel_loop_guided_start)

/* Team mates call these, so they are looked up ahead: dlsym would wait for a leader that is inside dlopen. */
#define FORWARD(type, give, name, parameters, arguments, notice)                               \
    static type (*next_##name) parameters;                                                     \
    static __attribute__((constructor)) void find_##name(void)                                 \
    {                                                                                          \
        next_##name = dlsym(RTLD_NEXT, #name);                                                 \
        dlerror();                                                                             \
    }                                                                                          \
    EXPORT type name parameters                                                                \
    {                                                                                          \
        if (!next_##name)                                                                      \
            next_##name = find_entry(#name, CALLER);                                           \
        notice;                                                                                \
        give next_##name arguments;                                                            \
    }
#define READ_COUNT(name) FORWARD(int, return, name, (void), (), settle_count())
#define SET_COUNT(name, type)                                                                  \
    FORWARD(void, , name, (type count), (count),                                               \
            if (ompplace_before_setting_count) ompplace_before_setting_count())

READ_COUNT(omp_get_max_threads)
SET_COUNT(omp_set_num_threads, int)
/* Fortran's names. */
READ_COUNT(omp_get_max_threads_)
SET_COUNT(omp_set_num_threads_, const int32_t *)
SET_COUNT(omp_set_num_threads_8_, const int64_t *)

/* libomp and libiomp5 open regions through a variadic call that C cannot forward. They announce each
 * one through the standard tool interface, OMPT, whose few needed types are spelled out here. */
typedef void *(*Lookup)(const char *);
typedef struct {
    int (*initialize)(Lookup, int, void *);
    void (*finalize)(void *);
    uint64_t data;
} Tool;
enum { OMPT_CALLBACK_PARALLEL_BEGIN = 3 };

static void on_parallel_begin(void *task, const void *frame, void *region, unsigned threads, int flags,
                              const void *caller)
{
    (void)task, (void)frame, (void)region, (void)flags;
    enter_region(caller, threads); /* The count stays, since such code reads it out of our sight. */
}

static int start_tool(Lookup lookup, int device, void *data)
{
    int (*set_callback)(int, void *) = lookup("ompt_set_callback");
    (void)device, (void)data;
    return set_callback && set_callback(OMPT_CALLBACK_PARALLEL_BEGIN, on_parallel_begin);
}

static void stop_tool(void *data)
{
    (void)data;
}

EXPORT Tool *ompt_start_tool(unsigned version, const char *runtime)
{
    static Tool tool = {start_tool, stop_tool, 0};
    if (find_runtime())
        guard_loaded_code();
    /* A process has room for one tool, and the user's profiler comes first. */
    Tool *(*next)(unsigned, const char *) = dlsym(RTLD_NEXT, "ompt_start_tool");
    Tool *theirs = next ? next(version, runtime) : NULL;
    return theirs || getenv(OMP_TOOL_LIBRARIES) ? theirs : &tool;
}

/* Someone took the runtime out of LD_PRELOAD. Exported symbols cannot be withdrawn, so start afresh. */
static __attribute__((unused)) void restart_without_this_library(char **argv)
{
    char program[PATH_MAX];
    Dl_info self;
    const char *preload = getenv(LD_PRELOAD);
    ssize_t size = readlink("/proc/self/exe", program, sizeof program - 1);
    if (!preload || size < 0 || !dladdr(&api, &self)
        || !listed(preload, self.dli_fname, strlen(self.dli_fname)))
        return;
    char rest[strlen(preload) + 1];
    copy_without(rest, preload, self.dli_fname);
    program[size] = 0;
    if (!setenv(LD_PRELOAD, rest, 1))
        execv(program, argv);
}

static __attribute__((constructor)) void start(int argc, char **argv)
{
    (void)argc;
    if (!find_runtime()) {
#ifdef __GLIBC__ /* Only glibc gives a constructor the arguments. */
        restart_without_this_library(argv);
#endif
    }
}
