/* The `ompplace` command on Linux. PYTHONHOME may be meant for the job, and no other Python can start under it. So
 * this renames that variable, and becomes the script that pip has installed beside it, which renames it back.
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

int main(int count, char **words)
{
    char script[PATH_MAX + sizeof PYTHON_COMMAND] = PYTHON_COMMAND;
    const char *home = getenv(PYTHONHOME);
    (void)count;
    if (home && !setenv(JOBS_PYTHONHOME, home, 1))
        unsetenv(PYTHONHOME);
    if (realpath((const char *)getauxval(AT_EXECFN), script)) { /* The command may be a link, as pipx makes. */
        strcpy(strrchr(script, '/') + 1, PYTHON_COMMAND);
        execv(script, words);
    }
    fprintf(stderr, "ompplace: error: cannot start %s: %s; install ompplace again\n", script, strerror(errno));
    return 2;
}
