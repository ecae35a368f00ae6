/* Gives the launch's thread count to a library that finds no count in its variable, as under a CPU quota. It runs
 * inside getenv, so the count never shows in the environment, where Dask, Ray and torchrun would take it for the
 * user's choice. Allocators call getenv as they start, so this needs no state but the variables. */
#include "counts.h"
#include "kernel.h"
#include "elf_objects.h"
#include "activation.h"
#include "variables.h"

static int default_of_launch(void)
{
    int count = number_in(launch_fields(), DEFAULT_THREADS_FIELD);
    return count > 0 && !is_switched_off() && has_described_limits() ? count : 0;
}

/* A program may narrow its mask below the default, and then the mask says how many again. */
static bool is_below_mask(int count)
{
    return count > 0 && count < count_own_cpus();
}

int default_count(void)
{
    int count = default_of_launch();
    return !value_in(environ, OMP_NUM_THREADS) && is_below_mask(count) ? count : 0;
}

/* Without MKL, as on Arm, torch up to 2.13 counts the host's cores: intraop_default_num_threads in
 * ParallelCommon.cpp, and pytorch issue 193859. Under plain `run` it keeps the count that it has alone. */
static bool is_torch_in_a_plan(const void *caller)
{
    return !strings_equal(value_in(environ, ROLE), PLAIN)
           && IS_ONE_OF(soname_at(caller), "libc10.so", "libtorch_cpu.so");
}

static bool gets_default(const char *name, const void *caller)
{
    int count = default_of_launch();
    /* GROMACS stops if a count in its variables differs from the one on its command line. */
    if (!count || starts_with(program_invocation_short_name, "gmx"))
        return false;
    return IS_ONE_OF(name, MASK_BLIND_COUNTS) || (IS_ONE_OF(name, DEFAULTED_COUNTS) && is_below_mask(count))
           || (strings_equal(name, OMP_NUM_THREADS) && is_torch_in_a_plan(caller) && count <= count_own_cpus());
}

/* A count that the program sets may equal ours, so its value does not say whose it is. */
static const char *const assignable[] = {OMP_NUM_THREADS, FOLLOWING_COUNTS};
static bool is_assigned[ARRAY_SIZE(assignable)]; /* in this process */

static bool *flag_for(const char *text)
{
    for (size_t index = 0; index < ARRAY_SIZE(assignable); index++)
        if (is_in_list(assignable[index], text, strcspn(text, "=")))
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
    int programs = is_set_by_program(environ, OMP_NUM_THREADS) ? number_in(environ, OMP_NUM_THREADS) : NO_NUMBER;
    if (programs <= 0 || !IS_ONE_OF(name, FOLLOWING_COUNTS) || !is_set_by_launch(environ, name)
        || LOAD(*flag_for(name)))
        return false;
    return LOAD(*flag_for(OMP_NUM_THREADS)) || programs < number_in(environ, name);
}

const char *count_for_library(const char *name, const char *value, const void *caller)
{
    KEEP_ERRNO;
    if (value)
        return overrules_program(name) ? NULL : value;
    return gets_default(name, caller) ? value_in(launch_fields(), DEFAULT_THREADS_FIELD) : NULL;
}

/* A parent has the count of its smallest worker, and a worker that is a new program gets its own. A count below
 * the parent's has come from the user's ceiling. */
void replace_given_counts(int count)
{
    int parents = number_in(launch_fields(), THREADS_FIELD);
    if (number_in(environ, OMP_NUM_THREADS) == count || !is_set_by_launch(environ, OMP_NUM_THREADS))
        return;
    Decimal new_value = to_decimal(count);
    char *rest = copy_permanent(value_in(environ, GIVEN));
    char *given = allocate_permanent(strlen(rest) + ARRAY_SIZE(((const char *[]){COUNT_VARIABLES})) * sizeof new_value);
    for (char *end = given; given && rest;) {
        char *value = strsep(&rest, GIVEN_SEPARATOR), *name = strsep(&value, "=");
        if (!value)
            continue;
        if (IS_ONE_OF(name, COUNT_VARIABLES) && atoi(value) >= parents && is_set_by_launch(environ, name))
            set_variable(name, value = new_value.text);
        end = stpcpy(stpcpy(stpcpy(stpcpy(end, name), "="), value), rest ? GIVEN_SEPARATOR : "");
    }
    set_variable(GIVEN, given);
}
