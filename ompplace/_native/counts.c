/* Allocators call getenv as they start, so this needs no state but the environment. */
#include "counts.h"
#include "kernel.h"
#include "objects.h"
#include "validity.h"
#include "variables.h"

static int launchs_default(void)
{
    int count = number_in(environ, DEFAULT_THREADS);
    return count > 0 && !is_switched_off() && has_described_limits() ? count : 0;
}

/* A program may narrow its mask below the default, and then the mask says how many again. */
static int default_below_mask(void)
{
    int count = launchs_default();
    return count > 0 && count < count_own_cpus() ? count : 0;
}

int default_count(void)
{
    return value_in(environ, OMP_NUM_THREADS) ? 0 : default_below_mask();
}

/* Without MKL, as on Arm, torch up to 2.13 counts the host's cores: intraop_default_num_threads in
 * ParallelCommon.cpp, and pytorch issue 193859. Under plain `run` it keeps the count that it has alone. */
static bool is_torch_in_a_plan(const void *caller)
{
    int count = number_in(environ, DEFAULT_THREADS);
    return count > 0 && !same(value_in(environ, ROLE), PLAIN)
           && IS_ONE_OF(soname_at(caller), "libc10.so", "libtorch_cpu.so") && count <= count_own_cpus();
}

static bool gets_default(const char *name, const void *caller)
{
    /* GROMACS stops if a count in its variables differs from the one on its command line. */
    if (starts_with(program_invocation_short_name, "gmx"))
        return false;
    return IS_ONE_OF(name, MASK_BLIND_COUNTS) || (IS_ONE_OF(name, DEFAULTED_COUNTS) && default_below_mask())
           || (same(name, OMP_NUM_THREADS) && is_torch_in_a_plan(caller));
}

/* A count that the program sets may equal ours, so its value does not say whose it is. */
static const char *const assignable[] = {OMP_NUM_THREADS, FOLLOWING_COUNTS};
static bool is_assigned[COUNT(assignable)]; /* in this process */

static bool *flag_for(const char *text)
{
    for (size_t index = 0; index < COUNT(assignable); index++)
        if (listed(assignable[index], text, strcspn(text, "=")))
            return &is_assigned[index];
    return NULL;
}

void note_assignment(const char *text)
{
    bool *flag = flag_for(text);
    if (flag)
        STORE(*flag, true);
}

/* MKL, OpenBLAS and BLIS obey the program's OMP_NUM_THREADS only where their own count is unset. A shell may have
 * set both, which cannot be seen from here. The smaller count then holds. */
static bool overrules_program(const char *name)
{
    int programs = is_programs_own(environ, OMP_NUM_THREADS) ? number_in(environ, OMP_NUM_THREADS) : NO_NUMBER;
    if (programs <= 0 || !IS_ONE_OF(name, FOLLOWING_COUNTS) || !is_as_given(environ, name) || LOAD(*flag_for(name)))
        return false;
    return LOAD(*flag_for(OMP_NUM_THREADS)) || programs < number_in(environ, name);
}

const char *count_for_library(const char *name, const char *value, const void *caller)
{
    KEEP_ERRNO;
    if (value)
        return overrules_program(name) ? NULL : value;
    return launchs_default() && gets_default(name, caller) ? value_in(environ, DEFAULT_THREADS) : NULL;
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
