/* Interposes getenv, setenv, putenv and prctl. Through the first we give defaults that do not show in the
 * environment, and through the next two we see which counts the program sets. prctl tells us that a sandbox begins,
 * in which we must make no system call of our own. Any thread may call these, even before main. */
#include "counts.h"
#include "next.h"
#include "spinning.h"
#include "state.h"
#include "team.h"
#include "variables.h"
#include "watcher.h"

#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

DECLARE_NEXT(getenv)
DECLARE_NEXT(setenv)
DECLARE_NEXT(putenv)
DECLARE_NEXT(prctl)

EXPORT char *getenv(const char *name)
{
    /* dlsym may allocate, and the caller may be the allocator. */
    const char *value = next_getenv ? next_getenv(name) : value_in(environ, name);
    if (strstr(name, "_THREADS"))
        return (char *)count_for_library(name, value, __builtin_return_address(0));
    return (char *)(value ? value : default_for_spin_variable(name, __builtin_return_address(0)));
}

EXPORT int setenv(const char *name, const char *value, int overwrites)
{
    int result = NEXT(setenv)(name, value, overwrites);
    if (!result && overwrites)
        note_assignment(name);
    return result;
}

EXPORT int putenv(char *entry)
{
    note_assignment(entry);
    return NEXT(putenv)(entry);
}

/* A program gives up new privileges before it installs a seccomp filter, and that may kill for any call which
 * the program itself never makes. Afterwards it would be too late even to ask. */
EXPORT int prctl(int option, ...)
{
    unsigned long words[4];
    va_list rest;
    va_start(rest, option);
    for (size_t index = 0; index < ARRAY_SIZE(words); index++)
        words[index] = va_arg(rest, unsigned long);
    va_end(rest);
    bool begins_sandbox = option == PR_SET_NO_NEW_PRIVS || option == PR_SET_SECCOMP;
    if (begins_sandbox)
        STORE(state.may_start_sandbox, true);
    if (begins_sandbox && !LOAD(state.is_sandboxed) && getpid() == state.pid) {
        KEEP_ERRNO;
        STORE(state.is_sandboxed, true);
        start_or_stop_watcher();
        unpin_for_good();
    }
    /* dlsym may allocate, and the caller may be the allocator. */
    return next_prctl ? next_prctl(option, words[0], words[1], words[2], words[3])
                      : (int)syscall(SYS_prctl, option, words[0], words[1], words[2], words[3]);
}

/* AddressSanitizer refuses to start behind any preload, lest that replace malloc. This one does not. */
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
