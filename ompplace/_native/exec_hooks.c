/* Interposes each of libc's ways to start a program, and passes on a copy of the variables that environment.c
 * has edited. The exec functions may run after vfork or on a signal's stack, so what is large goes into a mapping. */
#include "lifecycle.h"
#include "next.h"
#include "executables.h"
#include "variables.h"

#include <spawn.h>
#include <stdarg.h>
#include <sys/mman.h>

DECLARE_NEXT(execve)
DECLARE_NEXT(execvpe)
DECLARE_NEXT(fexecve)
DECLARE_NEXT(posix_spawn)
DECLARE_NEXT(posix_spawnp)
DECLARE_NEXT(system)
DECLARE_NEXT(popen)

typedef struct Workspace {
    size_t size;
    pid_t thread;
    struct Workspace *outer; /* of the call that a signal has interrupted */
    Edits edits;
    char path[PATH_MAX];
    char *environment[];
} Workspace;

/* The child of a vfork leaves its workspace to the thread, which frees it at its next call or its end. */
static PER_THREAD Workspace *innermost;
static pthread_key_t workspace_key;
static bool has_key;

static void free_innermost(void)
{
    Workspace *space = innermost;
    innermost = space->outer;
    munmap(space, space->size);
}

static void free_workspaces(void *unused)
{
    (void)unused;
    while (innermost)
        free_innermost();
}

static __attribute__((constructor)) void make_workspace_key(void)
{
    has_key = !pthread_key_create(&workspace_key, free_workspaces);
}

static Workspace *new_workspace(StringList environment)
{
    size_t size = sizeof(Workspace) + size_when_edited(environment);
    pid_t thread = LOAD(state.is_sandboxed) ? 0 : own_thread_id();
    if (innermost && (innermost->thread != thread || !thread))
        free_innermost();
    Workspace *space = map_memory(size);
    if (!space)
        return NULL;
    space->size = size;
    space->thread = thread;
    space->outer = innermost;
    if (has_key)
        pthread_setspecific(workspace_key, space);
    return innermost = space;
}

enum { IS_SEARCHED = 1, IS_NEW_PROCESS = 2 };

typedef struct {
    MaskChange change;
    Workspace *space; /* NULL if the variables stay as they are */
    StringList environment;
} ExecCall;

static ExecCall begin_exec(const char *path, StringList argv, StringList environment, int flags)
{
    KEEP_ERRNO;
    NextProgram next = {.path = path, .argv = argv, .environment = environment};
    ExecCall call = {.environment = environment};
    if (!initialize_library())
        return call;
    call.change = prepare_for_exec(&next, flags & IS_NEW_PROCESS);
    if (!next.role || !(call.space = new_workspace(environment)))
        return call;
    if (flags & IS_SEARCHED && !next.is_sandboxed)
        next.path = find_on_path(path, value_in(environ, "PATH"), call.space->path);
    choose_edits(&call.space->edits, &next);
    call.environment = apply_edits(environment, &call.space->edits, call.space->environment);
    return call;
}

static int end_exec(const ExecCall *call, int result)
{
    KEEP_ERRNO;
    if (call->space && call->space == innermost)
        free_innermost();
    undo_mask_change(call->change);
    return result;
}

EXPORT int execve(const char *path, StringList argv, StringList environment)
{
    ExecCall call = begin_exec(path, argv, environment, 0);
    return end_exec(&call, NEXT(execve)(path, argv, call.environment));
}

EXPORT int execvpe(const char *name, StringList argv, StringList environment)
{
    ExecCall call = begin_exec(name, argv, environment, IS_SEARCHED);
    return end_exec(&call, NEXT(execvpe)(name, argv, call.environment));
}

EXPORT int fexecve(int file, StringList argv, StringList environment)
{
    char path[32] = "/proc/self/fd/";
    ExecCall call = begin_exec(strcat(path, to_decimal(file).text), argv, environment, 0);
    return end_exec(&call, NEXT(fexecve)(file, argv, call.environment));
}

/* libc's other ways to start a program reach execve inside libc, out of a preload's sight. */
EXPORT int execv(const char *path, StringList argv)
{
    return execve(path, argv, environ);
}

EXPORT int execvp(const char *name, StringList argv)
{
    return execvpe(name, argv, environ);
}

#define EXEC_LIST(function, call, environment)                                                                \
    EXPORT int function(const char *path, const char *first, ...)                                             \
    {                                                                                                         \
        va_list arguments;                                                                                    \
        size_t count = 1;                                                                                     \
        va_start(arguments, first);                                                                           \
        while (va_arg(arguments, char *))                                                                     \
            count++;                                                                                          \
        va_end(arguments);                                                                                    \
        char *argv[count + 1];                                                                                \
        argv[0] = (char *)first;                                                                              \
        va_start(arguments, first);                                                                           \
        for (size_t index = 1; index <= count; index++)                                                       \
            argv[index] = va_arg(arguments, char *);                                                          \
        StringList given = environment;                                                                             \
        va_end(arguments);                                                                                    \
        return call(path, argv, given);                                                                       \
    }
EXEC_LIST(execl, execve, environ)
EXEC_LIST(execlp, execvpe, environ)
EXEC_LIST(execle, execve, va_arg(arguments, StringList))

EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, StringList argv, StringList environment)
{
    ExecCall call = begin_exec(path, argv, environment, IS_NEW_PROCESS);
    return end_exec(&call, NEXT(posix_spawn)(pid, path, actions, attributes, argv, call.environment));
}

EXPORT int posix_spawnp(pid_t *pid, const char *name, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, StringList argv, StringList environment)
{
    ExecCall call = begin_exec(name, argv, environment, IS_NEW_PROCESS | IS_SEARCHED);
    return end_exec(&call, NEXT(posix_spawnp)(pid, name, actions, attributes, argv, call.environment));
}

EXPORT int system(const char *command)
{
    ExecCall call = begin_exec(NULL, NULL, environ, IS_NEW_PROCESS);
    char *line = command && call.space ? prefix_edits_to_command(command, &call.space->edits) : NULL;
    int status;
    pthread_cleanup_push(free, line);
    status = NEXT(system)(line ? line : command);
    pthread_cleanup_pop(true);
    return end_exec(&call, status);
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    ExecCall call = begin_exec(NULL, NULL, environ, IS_NEW_PROCESS);
    char *line = call.space ? prefix_edits_to_command(command, &call.space->edits) : NULL;
    FILE *pipe = NEXT(popen)(line ? line : command, mode);
    free(line);
    end_exec(&call, 0);
    return pipe;
}
