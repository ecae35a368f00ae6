/* The regions library: tells the worker library of each region that opens, and passes it on to the runtime.
 * It also tells it when the program changes what a runtime takes its count from.
 *
 * It is preloaded just ahead of a runtime, and only then: with several private copies there is no sure way to
 * tell which one a caller's other symbols are bound to.
 */
#include "next.h"

#include <limits.h>
#include <sys/syscall.h>

#pragma weak ompplace_enter_region
#pragma weak ompplace_follow_count
#pragma weak ompplace_reconsider_count

/* For an entry point that is newer than the preloaded runtime: goes where the loader would have gone. */
static void *find_entry(const char *name, const void *code)
{
    Dl_info caller, self;
    void *entry = dlsym(RTLD_NEXT, name), *library;
    if (!entry && dladdr(code, &caller) && (library = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD)))
        entry = dlsym(library, name);
    bool is_ours = dladdr(entry, &caller) && dladdr(find_entry, &self) && caller.dli_fbase == self.dli_fbase;
    if (!entry || is_ours) {
        fprintf(stderr, "ompplace: no OpenMP runtime in this process has %s\n", name);
        abort();
    }
    return entry;
}

#define UNPACK(...) __VA_ARGS__
#define FORWARD(type, give, name, parameters, arguments, code, notice)                         \
    EXPORT type name parameters;                                                               \
    DECLARE_NEXT(name)                                                                         \
    EXPORT type name parameters                                                                \
    {                                                                                          \
        if (!LOAD(next_##name))                                                                \
            STORE(next_##name, find_entry(#name, code));                                       \
        if (ompplace_enter_region)                                                             \
            notice;                                                                            \
        give LOAD(next_##name) arguments;                                                      \
    }
#define ENTRY(type, give, name, parameters, arguments)                                         \
    FORWARD(type, give, name, (void (*body)(void *), void *data, unsigned threads UNPACK parameters), \
            (body, data, threads UNPACK arguments), body, ompplace_enter_region(body, threads))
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

#define USE_COUNT(type, give, name, parameters, arguments)                                     \
    FORWARD(type, give, name, parameters, arguments, __builtin_return_address(0), ompplace_follow_count())

USE_COUNT(int, return, omp_get_max_threads, (void), ())
USE_COUNT(void, , omp_set_num_threads, (int count), (count))
/* Fortran's names. */
USE_COUNT(int, return, omp_get_max_threads_, (void), ())
USE_COUNT(void, , omp_set_num_threads_, (const int32_t *count), (count))
USE_COUNT(void, , omp_set_num_threads_8_, (const int64_t *count), (count))

DECLARE_NEXT(putenv)
DECLARE_NEXT(setenv)
DECLARE_NEXT(unsetenv)
DECLARE_NEXT(sched_setaffinity)

/* A name, or a whole entry. */
static bool is_read_at_start(const char *variable)
{
    return variable
           && (starts_with(variable, OMP_NUM_THREADS) || starts_with(variable, OMP_WAIT_POLICY)
               || starts_with(variable, GOMP_SPINCOUNT));
}

static int after_change(int failure, bool decides_count)
{
    if (!failure && decides_count && ompplace_reconsider_count)
        ompplace_reconsider_count();
    return failure;
}

EXPORT int setenv(const char *name, const char *value, int overwrites)
{
    return after_change(NEXT(setenv)(name, value, overwrites), is_read_at_start(name));
}

EXPORT int putenv(char *entry)
{
    return after_change(NEXT(putenv)(entry), is_read_at_start(entry));
}

EXPORT int unsetenv(const char *name)
{
    return after_change(NEXT(unsetenv)(name), is_read_at_start(name));
}

EXPORT int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cpus)
{
    bool is_main_thread = syscall(SYS_gettid) == getpid() && (!thread || thread == getpid());
    return after_change(NEXT(sched_setaffinity)(thread, size, cpus), is_main_thread);
}

/* Someone took the runtime out of LD_PRELOAD. Exported symbols cannot be withdrawn, so start afresh. */
static __attribute__((unused)) void restart_without_this_library(char **argv)
{
    char program[PATH_MAX];
    Dl_info self;
    const char *preload = getenv(LD_PRELOAD);
    ssize_t size = readlink("/proc/self/exe", program, sizeof program - 1);
    if (!preload || size < 0 || !dladdr(find_entry, &self)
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
    if (!dlsym(RTLD_NEXT, "omp_get_level")) {
#ifdef __GLIBC__ /* Only glibc gives a constructor the arguments. */
        restart_without_this_library(argv);
#endif
    }
}
