/* Allocators call getenv as they start, so this needs no state but the environment. */
#include "counts.h"
#include "kernel.h"
#include "variables.h"

/* A program may narrow its mask below the default, and then the mask says how many again. */
static int default_below_mask(void)
{
    int count = number_in(environ, DEFAULT_THREADS);
    return count > 0 && count < count_own_cpus() ? count : 0;
}

int default_count(void)
{
    return value_in(environ, OMP_NUM_THREADS) ? 0 : default_below_mask();
}

static bool gets_default(const char *name)
{
    /* GROMACS stops if a count in its variables differs from the one on its command line. */
    if (starts_with(program_invocation_short_name, "gmx"))
        return false;
    return IS_ONE_OF(name, MASK_BLIND_COUNTS) || (IS_ONE_OF(name, DEFAULTED_COUNTS) && default_below_mask());
}

/* MKL, OpenBLAS and BLIS obey the program's OMP_NUM_THREADS only where their own count is unset. */
static bool overrules_program(const char *name)
{
    int programs = is_programs_own(environ, OMP_NUM_THREADS) ? number_in(environ, OMP_NUM_THREADS) : NO_NUMBER;
    return programs > 0 && IS_ONE_OF(name, FOLLOWING_COUNTS) && is_as_given(environ, name);
}

const char *count_for_library(const char *name, const char *value)
{
    KEEP_ERRNO;
    if (value)
        return overrules_program(name) ? NULL : value;
    return gets_default(name) ? value_in(environ, DEFAULT_THREADS) : NULL;
}

/* A parent has the count of its smallest worker, and a worker that is a new program gets its own. A count that
 * differs from the launch's has come from the user's ceiling. */
void replace_given_counts(int count)
{
    int former = number_in(environ, THREADS);
    if (former == count || !is_as_given(environ, OMP_NUM_THREADS))
        return;
    Decimal new_value = decimal(count);
    char *rest = lasting_copy(value_in(environ, GIVEN));
    char *given = lasting_memory(strlen(rest) + COUNT(((const char *[]){COUNT_VARIABLES})) * sizeof new_value);
    for (char *end = given; given && rest;) {
        char *value = strsep(&rest, GIVEN_SEPARATOR), *name = strsep(&value, "=");
        if (!value)
            continue;
        if (IS_ONE_OF(name, COUNT_VARIABLES) && atoi(value) == former && is_as_given(environ, name))
            set_own_variable(name, value = new_value.text);
        end = stpcpy(stpcpy(stpcpy(stpcpy(end, name), "="), value), rest ? GIVEN_SEPARATOR : "");
    }
    set_own_variable(GIVEN, given);
    set_own_variable(THREADS, new_value.text);
}
