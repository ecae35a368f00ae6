/* Keeps a worker's places, thread counts and preload from its children.
 *
 * The variables stay in the worker, where libraries read them late, and are taken out of the
 * environment that a child is started with. A process is a worker if it is a Python interpreter or has
 * OpenMP code loaded. Any other is a wrapper, and passes everything on.
 *
 * The exec functions may run after vfork, so they use the stack and take no lock.
 */
#include "common.h"

#include <link.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>

enum { MAX_SCOPED = 48 };

static char *scoped[MAX_SCOPED]; /* NAME=value, as this process got them */
static size_t scoped_count;
static char *depth, *our_preloads, *our_runtime;
static bool is_worker, owns_preload;
static pid_t own_pid;
static void (*set_gnu_threads)(int);

typedef char *const *List;
typedef int Spawn(pid_t *, const char *, const posix_spawn_file_actions_t *, const posix_spawnattr_t *,
                  List, List);
static int (*next_execve)(const char *, List, List), (*next_execvpe)(const char *, List, List);
static int (*next_fexecve)(int, List, List), (*next_system)(const char *);
static FILE *(*next_popen)(const char *, const char *);
static Spawn *next_posix_spawn, *next_posix_spawnp;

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

static void find_next(void)
{
    if (next_posix_spawnp)
        return;
    next_execve = dlsym(RTLD_NEXT, "execve");
    next_execvpe = dlsym(RTLD_NEXT, "execvpe");
    next_fexecve = dlsym(RTLD_NEXT, "fexecve");
    next_system = dlsym(RTLD_NEXT, "system");
    next_popen = dlsym(RTLD_NEXT, "popen");
    next_posix_spawn = find_spawn("posix_spawn");
    next_posix_spawnp = find_spawn("posix_spawnp");
}

static const char *value_in(List environment, const char *name)
{
    size_t size = strlen(name);
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, size) && (*environment)[size] == '=')
            return *environment + size + 1;
    return NULL;
}

static bool is_runtime(const char *name)
{
    static const char *const stems[] = {RUNTIME_STEMS};
    for (size_t index = 0; index < COUNT(stems); index++) {
        const char *stem = strstr(name, stems[index]);
        if (stem && strspn(stem + strlen(stems[index]), ".-"))
            return true;
    }
    return false;
}

static int needs_runtime(struct dl_phdr_info *object, size_t size, void *unused)
{
    const ElfW(Dyn) *dynamic = NULL, *entry;
    ElfW(Addr) strings = 0;
    (void)size, (void)unused;
    for (int index = 0; index < object->dlpi_phnum; index++)
        if (object->dlpi_phdr[index].p_type == PT_DYNAMIC)
            dynamic = (const void *)(object->dlpi_addr + object->dlpi_phdr[index].p_vaddr);
    for (entry = dynamic; entry && entry->d_tag; entry++)
        if (entry->d_tag == DT_STRTAB)
            strings = entry->d_un.d_ptr;
    /* glibc relocates this address on most architectures; musl never does. */
    if (strings < object->dlpi_addr)
        strings += object->dlpi_addr;
    for (entry = dynamic; entry && entry->d_tag; entry++)
        if (entry->d_tag == DT_NEEDED && is_runtime((const char *)strings + entry->d_un.d_val))
            return 1;
    return 0;
}

/* Asked again before each start, since R or Julia load their OpenMP code late. Not after vfork. */
static void notice_openmp(void)
{
    if (depth && !is_worker && getpid() == own_pid)
        is_worker = dl_iterate_phdr(needs_runtime, NULL);
}

/* Whether an environment carries this worker's plan. */
static bool is_ours(List environment)
{
    const char *theirs = is_worker ? value_in(environment, DEPTH) : NULL;
    return theirs && !strcmp(theirs, depth);
}

/* A value that the program changed is its own wish for the child. */
static bool is_scoped(const char *entry)
{
    for (size_t index = 0; index < scoped_count; index++)
        if (!strcmp(entry, scoped[index]))
            return true;
    return false;
}

static size_t count_entries(List environment)
{
    size_t count = 0;
    while (environment && environment[count])
        count++;
    return count;
}

static size_t text_room(List environment)
{
    const char *preload = value_in(environment, LD_PRELOAD);
    return (preload ? strlen(preload) : 0) + 16 + MAX_SCOPED * 64;
}

/* Writes what the next program should get into `out`, with any new strings in `text`. */
static List filter(List environment, bool for_child, char **out, char *text)
{
    if (!is_ours(environment))
        return environment;
    /* joblib gives its workers cpus / n_jobs in each count that it finds unset, and repeats the others.
     * This one means nothing on Linux, so ompplace leaves it unset and learns that share from it. */
    const char *share = value_in(environment, ACCELERATE_THREADS);
    const char *preload = value_in(environment, LD_PRELOAD);
    size_t count = 0, rewritten = 0;
    for (List entry = environment; *entry; entry++) {
        size_t name = strcspn(*entry, "=");
        if (owns_preload && *entry + name + 1 == preload) {
            /* A program that takes the worker's place keeps its plan, but not a runtime proved for another. */
            copy_without(stpcpy(text, LD_PRELOAD "="), preload, for_child ? our_preloads : our_runtime);
            if (text[name + 1])
                out[count++] = text;
            text += strlen(text) + 1;
        } else if (for_child && owns_preload && !strcmp(*entry, ROLE "=" WORKER)) {
            out[count++] = ROLE "=" HELPER;
        } else if (!for_child || !is_scoped(*entry)) {
            out[count++] = *entry;
        } else if (share && name > 8 && !strncmp(*entry + name - 8, "_THREADS", 8)
                   && name + strlen(share) < 62 && rewritten++ < MAX_SCOPED) {
            out[count++] = text;
            text = stpcpy(mempcpy(text, *entry, name + 1), share) + 1;
        }
    }
    out[count] = NULL;
    return out;
}

#define FILTER(environment, for_child)                                                          \
    find_next();                                                                                \
    notice_openmp();                                                                            \
    char *entries[is_worker ? count_entries(environment) + 1 : 1];                              \
    char text[is_worker ? text_room(environment) : 1];                                          \
    environment = filter(environment, for_child, entries, text)

EXPORT int execve(const char *path, List argv, List environment)
{
    FILTER(environment, getpid() != own_pid);
    return next_execve(path, argv, environment);
}

EXPORT int execvpe(const char *name, List argv, List environment)
{
    FILTER(environment, getpid() != own_pid);
    return next_execvpe(name, argv, environment);
}

EXPORT int fexecve(int file, List argv, List environment)
{
    FILTER(environment, getpid() != own_pid);
    return next_fexecve(file, argv, environment);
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

#define SPAWN(function)                                                                         \
    EXPORT int function(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions, \
                        const posix_spawnattr_t *attributes, List argv, List environment)       \
    {                                                                                           \
        FILTER(environment, true);                                                              \
        return next_##function(pid, path, actions, attributes, argv, environment);              \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* system and popen take no environment, and swapping `environ` would race with other threads. So the
 * shell is told to drop the variables. Returns a line to free, or NULL to leave the command alone. */
static char *shell_line(const char *command)
{
    List environment = environ;
    char *line = NULL;
    size_t size;
    FILTER(environment, true);
    FILE *out = command && environment != environ ? open_memstream(&line, &size) : NULL;
    if (!out)
        return NULL;
    fputs(owns_preload ? ROLE "=" HELPER "; unset " HOME : "unset " HOME, out);
    for (List entry = environ; *entry; entry++)
        if (is_scoped(*entry))
            fprintf(out, " %.*s", (int)strcspn(*entry, "="), *entry);
    const char *preload = value_in(environment, LD_PRELOAD);
    fputs(preload ? "; " LD_PRELOAD "='" : " " LD_PRELOAD, out);
    for (const char *letter = preload; letter && *letter; letter++)
        *letter == '\'' ? fputs("'\\''", out) : fputc(*letter, out);
    fprintf(out, "%s; %s", preload ? "'" : "", command);
    fclose(out);
    return line;
}

EXPORT int system(const char *command)
{
    char *line = shell_line(command);
    int status = next_system(line ? line : command);
    free(line);
    return status;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    char *line = shell_line(command);
    FILE *pipe = next_popen(line ? line : command, mode);
    free(line);
    return pipe;
}

/* A forked child that never execs shares the loaded libgomp and its places. A team of one keeps it off
 * them. Runtimes that start later read the environment, which is edited in place, without libc's lock. */
static void after_fork_in_child(void)
{
    if (!owns_preload || !is_ours(environ))
        return;
    char **kept = environ;
    for (char **entry = environ; *entry; entry++)
        if (!is_scoped(*entry))
            *kept++ = strcmp(*entry, ROLE "=" WORKER) ? *entry : ROLE "=" HELPER;
    *kept = NULL;
    if (set_gnu_threads)
        set_gnu_threads(1);
}

static char *copy_of(const char *name)
{
    const char *value = getenv(name);
    return strdup(value ? value : "");
}

static __attribute__((constructor)) void start(void)
{
    const char *names = getenv(SCOPED);
    find_next();
    if (!names || !(depth = copy_of(DEPTH)))
        return;
    for (List entry = environ; *entry && scoped_count < MAX_SCOPED; entry++)
        if (listed(names, *entry, strcspn(*entry, "=")) && (scoped[scoped_count] = strdup(*entry)))
            scoped_count++;
    our_preloads = copy_of(PRELOAD);
    our_runtime = copy_of(RUNTIME);
    /* Env files from 3046706 do not state INHERIT, but list the preload as the worker's alone without it. */
    owns_preload = getenv(INHERIT) ? has_value(INHERIT, OFF) : listed(names, PRELOAD, strlen(PRELOAD));
    if (getenv(OMP_PLACES) && !dlsym(RTLD_DEFAULT, "__kmpc_fork_call"))
        set_gnu_threads = dlsym(RTLD_DEFAULT, "omp_set_num_threads");
    own_pid = getpid();
    is_worker = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    dlerror();
    notice_openmp();
    pthread_atfork(notice_openmp, NULL, after_fork_in_child);
}
