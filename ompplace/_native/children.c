/* Stands in for each of libc's ways to start a program, and edits the variables that the program gets.
 *
 * The variables stay in the worker itself, where libraries read them late. The exec functions may run after
 * vfork, so they call no malloc and take no lock.
 */
#include "worker.h"

#include <spawn.h>
#include <stdarg.h>
#include <sys/mman.h>

typedef int Spawn(pid_t *, const char *, const posix_spawn_file_actions_t *, const posix_spawnattr_t *,
                  List, List);
static int (*next_execve)(const char *, List, List), (*next_execvpe)(const char *, List, List);
static int (*next_fexecve)(int, List, List), (*next_system)(const char *);
static FILE *(*next_popen)(const char *, const char *);
static Spawn *next_posix_spawn, *next_posix_spawnp;

/* An edited environment can be larger than a thread's stack. A mapping that is made after vfork stays in the
 * parent, so each thread keeps one and uses it again. Its first word is its size. */
static PER_THREAD size_t *scratch;
static pthread_key_t scratch_key;

static void free_scratch(void *unused)
{
    (void)unused;
    if (scratch)
        munmap(scratch, *scratch);
    scratch = NULL;
}

static void *scratch_space(size_t size)
{
    size += sizeof *scratch;
    if (!scratch || *scratch < size) {
        size_t *larger = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (larger == MAP_FAILED)
            return NULL;
        free_scratch(NULL);
        *(scratch = larger) = 2 * size;
        pthread_setspecific(scratch_key, scratch);
    }
    return scratch + 1;
}

static Spawn *find_spawn(const char *name)
{
#ifdef __GLIBC__
    /* Before glibc 2.36 dlsym gives the version from before 2.15, which runs any file through a shell. */
    Spawn *current = dlsym(RTLD_NEXT, name), *old = dlvsym(RTLD_NEXT, name, "GLIBC_2.2.5");
    return current == old ? dlvsym(RTLD_NEXT, name, "GLIBC_2.15") : current;
#else
    return dlsym(RTLD_NEXT, name);
#endif
}

/* Ahead of need, since dlsym takes a lock. */
static __attribute__((constructor)) void find_next(void)
{
    if (next_posix_spawnp)
        return;
    read_plan();
    pthread_key_create(&scratch_key, free_scratch);
    next_execve = dlsym(RTLD_NEXT, "execve");
    next_execvpe = dlsym(RTLD_NEXT, "execvpe");
    next_fexecve = dlsym(RTLD_NEXT, "fexecve");
    next_system = dlsym(RTLD_NEXT, "system");
    next_popen = dlsym(RTLD_NEXT, "popen");
    next_posix_spawn = find_spawn("posix_spawn");
    next_posix_spawnp = find_spawn("posix_spawnp");
}

typedef struct {
    const char *path; /* NULL if it is not known */
    bool is_searched, is_child;
    List argv;
    bool has_planned_mask;
} Program;

static bool is_for_helper(Program program)
{
    /* After taskset or numactl the places no longer fit. Under strict places the runtime narrows the mask. */
    bool has_own_mask = !plan.is_strict && !plan.is_unbound && !program.has_planned_mask;
    return !plan.is_inherited && (has_own_mask || (plan.is_worker && program.is_child && !starts_workers()));
}

/* Returns whether anything changes. */
static bool choose_edits(Edits *edits, List environment, Program program)
{
    edits->count = 0;
    edits->dropped_preloads = NULL;
    if (!is_our_plan(environment))
        return false;
    if (is_for_helper(program) || !can_keep_the_rules(program.path, program.is_searched))
        edit_for_helper(edits, environment, program.argv);
    else if (!plan.is_inherited)
        edit_for_successor(edits, environment, program.path, program.is_child);
    return edits->count || edits->dropped_preloads;
}

static bool is_edited(const Edits *edits, const char *entry)
{
    for (size_t index = 0; index < edits->count; index++)
        if (!strncmp(entry, edits->list[index].name, edits->list[index].size)
            && entry[edits->list[index].size] == '=')
            return true;
    return edits->dropped_preloads && starts_with(entry, LD_PRELOAD "=");
}

/* The result lasts until this thread's next call. */
static List environment_for(List environment, Program program)
{
    Edits edits;
    if (!choose_edits(&edits, environment, program))
        return environment;
    const char *preloads = edits.dropped_preloads ? value_in(environment, LD_PRELOAD) : NULL;
    size_t slots = edits.count + 1, letters = preloads ? sizeof LD_PRELOAD + strlen(preloads) + 1 : 0;
    for (List entry = environment; *entry; entry++)
        slots++;
    for (size_t index = 0; index < edits.count; index++)
        letters += edits.list[index].value ? edits.list[index].size + strlen(edits.list[index].value) + 2 : 0;
    char **result = scratch_space(slots * sizeof *result + letters), **out = result;
    if (!result)
        return environment;
    char *text = (char *)(result + slots);
    for (List entry = environment; *entry; entry++)
        if (!is_edited(&edits, *entry))
            *out++ = *entry;
    for (size_t index = 0; index < edits.count; index++)
        if (edits.list[index].value) {
            *out++ = text;
            text = stpcpy(mempcpy(text, edits.list[index].name, edits.list[index].size), "=");
            text = stpcpy(text, edits.list[index].value) + 1;
        }
    if (preloads) {
        copy_without(stpcpy(text, LD_PRELOAD "="), preloads, edits.dropped_preloads);
        if (text[sizeof LD_PRELOAD])
            *out++ = text;
    }
    *out = NULL;
    return result;
}

/* What `before_start` has changed in the calling thread. */
typedef struct {
    bool was_pinned, is_in_pool;
    Mask mask;
} Detour;

/* A program must not inherit a team mate's one CPU, nor a parent's reserved cores. */
static void before_start(Detour *detour, Program *program, List environment)
{
    find_next();
    if (program->is_child)
        before_any_child();
    note_children_starting(1);
    detour->was_pinned = unpin_for_child();
    program->has_planned_mask = plan.is_active && has_planned_mask();
    detour->is_in_pool = family.standing != WITHOUT_PARENT && is_our_plan(environment) && !is_for_helper(*program);
    if (detour->is_in_pool) {
        detour->mask = mask_of(0);
        enter_pool();
    }
}

static void after_start(const Detour *detour)
{
    int saved = errno;
    if (detour->is_in_pool)
        leave_pool(&detour->mask);
    if (detour->was_pinned)
        pin_again();
    note_children_starting(-1);
    errno = saved;
}

#define START(environment, call)                                                                \
    ({                                                                                          \
        Detour detour;                                                                          \
        before_start(&detour, &program, environment);                                           \
        __typeof__(call) outcome = call;                                                        \
        after_start(&detour);                                                                   \
        outcome;                                                                                \
    })

/* Under --children a parent's fork is a process in its own right, so its exec replaces it. */
static bool is_a_child(void)
{
    find_next();
    pid_t process = getpid();
    return process != plan.pid && (process != family.pid || family.standing == AS_FORK);
}

#define EXEC(function, target, path, is_searched)                                               \
    Program program = {path, is_searched, is_a_child(), argv, false};                           \
    return START(environment, next_##function(target, argv, environment_for(environment, program)))

EXPORT int execve(const char *path, List argv, List environment)
{
    EXEC(execve, path, path, false);
}

EXPORT int execvpe(const char *name, List argv, List environment)
{
    EXEC(execvpe, name, name, true);
}

EXPORT int fexecve(int file, List argv, List environment)
{
    EXEC(fexecve, file, NULL, false);
}

/* libc's other ways to start a program reach execve inside libc, out of a preload's sight. */
EXPORT int execv(const char *path, List argv)
{
    return execve(path, argv, environ);
}

EXPORT int execvp(const char *name, List argv)
{
    return execvpe(name, argv, environ);
}

#define EXEC_LIST(function, call, environment)                                                  \
    EXPORT int function(const char *path, const char *first, ...)                               \
    {                                                                                           \
        va_list arguments;                                                                      \
        size_t count = 1;                                                                       \
        va_start(arguments, first);                                                             \
        while (va_arg(arguments, char *))                                                       \
            count++;                                                                            \
        va_end(arguments);                                                                      \
        char *argv[count + 1];                                                                  \
        argv[0] = (char *)first;                                                                \
        va_start(arguments, first);                                                             \
        for (size_t index = 1; index <= count; index++)                                         \
            argv[index] = va_arg(arguments, char *);                                            \
        List given = environment;                                                               \
        va_end(arguments);                                                                      \
        return call(path, argv, given);                                                         \
    }
EXEC_LIST(execl, execve, environ)
EXEC_LIST(execlp, execvpe, environ)
EXEC_LIST(execle, execve, va_arg(arguments, List))

#define SPAWN(function, is_searched)                                                            \
    EXPORT int function(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions, \
                        const posix_spawnattr_t *attributes, List argv, List environment)       \
    {                                                                                           \
        Program program = {path, is_searched, true, argv, false};                               \
        return START(environment, next_##function(pid, path, actions, attributes, argv,         \
                                                  environment_for(environment, program)));      \
    }
SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)

static void write_assignment(FILE *out, const char *name, size_t size, const char *value)
{
    /* A name comes from the environment, and one that the shell cannot hold must not be taken for code. */
    if (!size || strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") < size)
        return;
    fprintf(out, value ? "export %.*s='" : "unset %.*s", (int)size, name);
    for (const char *letter = value; letter && *letter; letter++)
        *letter == '\'' ? fputs("'\\''", out) : fputc(*letter, out);
    fputs(value ? "'; " : "; ", out);
}

/* system and popen take no environment, and swapping `environ` would race with other threads. So the
 * shell is told to make the edits. Returns a line to free, or NULL to leave the command alone. */
static char *shell_line(const char *command, Program program)
{
    Edits edits;
    char *line = NULL;
    size_t size;
    bool is_needed = command && choose_edits(&edits, environ, program);
    FILE *out = is_needed ? open_memstream(&line, &size) : NULL;
    if (!out)
        return NULL;
    for (size_t index = 0; index < edits.count; index++)
        write_assignment(out, edits.list[index].name, edits.list[index].size, edits.list[index].value);
    const char *preloads = edits.dropped_preloads ? value_in(environ, LD_PRELOAD) : NULL;
    char *kept = preloads ? scratch_space(strlen(preloads) + 1) : NULL;
    if (kept) {
        copy_without(kept, preloads, edits.dropped_preloads);
        write_assignment(out, LD_PRELOAD, strlen(LD_PRELOAD), *kept ? kept : NULL);
    }
    fputs(command, out);
    fclose(out);
    return line;
}

EXPORT int system(const char *command)
{
    char *line = NULL;
    Program program = {.is_child = true};
    int status = START(environ, next_system((line = shell_line(command, program)) ? line : command));
    free(line);
    return status;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    char *line = NULL;
    Program program = {.is_child = true};
    FILE *pipe = START(environ, next_popen((line = shell_line(command, program)) ? line : command, mode));
    free(line);
    return pipe;
}
