/* The `ompplace` command on Linux. Python's variables may be meant for the job, and no Python starts under another's
 * PYTHONHOME. So this renames them, and becomes the script that pip has installed beside it, which renames them back.
 *
 * A shell script would drop the variables that a shell cannot name, such as bash's exported functions. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "protocol.h"

static void put_aside(const char *name)
{
    char new_name[64] = JOBS_PREFIX;
    const char *value = getenv(name);
    if (value && !setenv(strcat(new_name, name), value, 1))
        unsetenv(name);
}

int main(int count, char **words)
{
    static const char *const names[] = {JOBS_PYTHON_VARIABLES};
    char path[PATH_MAX + 64] = PYTHON_COMMAND;
    (void)count;
    for (size_t index = 0; index < sizeof names / sizeof *names; index++)
        put_aside(names[index]);
    if (realpath((const char *)getauxval(AT_EXECFN), path)) { /* The command may be a link, as pipx makes. */
        char *name = strrchr(path, '/') + 1;
        strcpy(name, "../pyvenv.cfg");
        if (!access(path, F_OK)) /* Outside a venv, ompplace itself may be found only by that variable. */
            put_aside(PYTHONPATH);
        strcpy(name, PYTHON_COMMAND);
        execv(path, words);
    }
    fprintf(stderr, "ompplace: error: cannot start %s: %s; install ompplace again\n", path, strerror(errno));
    return 2;
}
