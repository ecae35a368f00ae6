/* Works out the variables of a program that this process is about to start. A helper must not inherit the worker's
 * places or its preloaded runtime, and a program that cannot load this library must not find it in LD_PRELOAD. This
 * runs in the hooks for exec, and edits only a copy. */
#include "environment.h"
#include "executables.h"
#include "python.h"
#include "state.h"
#include "variables.h"

static void add_edit(Edits *edits, StringList environment, const char *name, const char *value)
{
    const char *present = value_in(environment, name);
    if (edits->count < MAX_EDITS && (present || value) && !strings_equal(present, value)) {
        edits->list[edits->count].name = name;
        edits->list[edits->count++].value = value;
    }
}

static void restore_users_value(Edits *edits, StringList environment, const char *name)
{
    if (is_set_by_launch(environment, name))
        add_edit(edits, environment, name, users_value(environment, name));
}

static void edit_for_helper(Edits *edits, StringList environment)
{
    static const char *const settings[] = {WORKERS_SETTINGS}, *const bindings[] = {BINDING_VARIABLES};
    for (size_t index = 0; index < ARRAY_SIZE(settings); index++)
        if (!is_set_by_program(environment, settings[index]))
            add_edit(edits, environment, settings[index], users_value(environment, settings[index]));
    /* Under the user's own places, every helper that loads a libgomp would run on the first of them. */
    for (size_t index = 0; index < ARRAY_SIZE(bindings); index++)
        if (is_set_by_launch(environment, bindings[index]))
            add_edit(edits, environment, bindings[index], NULL);
    edits->dropped_preloads = state.preloads;
}

/* The next program finds a placement for itself. */
static void edit_for_pool(Edits *edits, StringList environment)
{
    int number = LOAD(state.placement)->number;
    add_edit(edits, environment, CPUS, state.launch.cpu_list);
    add_edit(edits, environment, CHILD, NULL);
    if (number != NO_NUMBER && getpid() != state.pid) {
        edits->number = to_decimal(number);
        add_edit(edits, environment, STARTERS_CHILD, edits->number.text);
    }
}

/* For what a wrapper or a parent starts, or a worker replaces itself with. */
static void edit_for_next_worker(Edits *edits, const NextProgram *next)
{
    StringList environment = next->environment;
    if (state.parentage != NO_PARENT)
        edit_for_pool(edits, environment);
    if (has_own_places(environment)) {
        if (!is_set_by_program(environment, OMP_PLACES))
            restore_users_value(edits, environment, OMP_PROC_BIND);
        restore_users_value(edits, environment, OMP_PLACES);
        restore_users_value(edits, environment, KMP_AFFINITY);
    }
    /* The runtime was proved safe for one program. */
    if (LOAD(state.computes) && !strings_equal(next->path, state.program)) {
        restore_users_value(edits, environment, MKL_THREADING_LAYER);
        edits->dropped_preloads = state.runtime_preloads;
    }
}

/* joblib 1.6 divides the CPUs among its workers, but only in the counts that it finds unset: _prepare_worker_env
 * in _parallel_backends.py. So ours hide its figure, except in Accelerate's variable, which we leave unset on Linux. */
static void divide_for_joblib(Edits *edits, StringList environment)
{
    static const char *const names[] = {COUNT_VARIABLES};
    int figure = number_in(environment, ACCELERATE_THREADS);
    edits->number = to_decimal(figure);
    for (size_t index = 0; figure > 0 && index < ARRAY_SIZE(names); index++)
        if (is_set_by_launch(environment, names[index]) && figure < number_in(environment, names[index]))
            add_edit(edits, environment, names[index], edits->number.text);
}

void choose_edits(Edits *edits, const NextProgram *next)
{
    StringList environment = next->environment;
    bool is_helper = strings_equal(next->role, HELPER);
    bool is_started_by_job = is_helper || (state.is_plain && LOAD(state.computes));
    Linkage linkage = next->is_sandboxed ? LOADS_PRELOADS : linkage_of(next->path);
    /* A static wrapper passes the library on. What the job starts may be a container's runtime, which cannot. */
    bool takes_preload = linkage == IS_STATIC ? !is_started_by_job : linkage == LOADS_PRELOADS || linkage == IS_MISSING;
    bool keeps_library = !next->is_sandboxed && takes_preload && can_be_preloaded(state.library);
    is_helper |= !keeps_library;
    add_edit(edits, environment, ROLE, is_helper ? HELPER : next->role);
    if (is_helper && !strings_equal(value_in(environment, ROLE), HELPER))
        edit_for_helper(edits, environment);
    else if (!is_helper && !state.is_inherited)
        edit_for_next_worker(edits, next);
    if (keeps_library)
        edits->kept_preload = state.library;
    else
        edits->dropped_preloads = state.preloads;
    if ((is_helper || state.is_plain) && is_joblibs_worker(next->argv))
        divide_for_joblib(edits, environment);
    if (linkage != IS_MISSING) /* Python tries each folder of PATH. */
        debug("starts %s as %s%s", next->path ? next->path : "a program", is_helper ? HELPER : next->role,
              keeps_library ? "" : ", without this library");
}

/* Writes LD_PRELOAD's new value, which is no longer than the old one. */
static char *write_preloads(char *out, const char *preloads, const Edits *edits)
{
    char unwanted[strlen(edits->dropped_preloads) + 1];
    copy_list_without(unwanted, edits->dropped_preloads, edits->kept_preload);
    copy_list_without(out, preloads, unwanted);
    return *out ? out : NULL;
}

static bool is_edited(const Edits *edits, const char *entry)
{
    size_t size = strcspn(entry, "=");
    for (size_t index = 0; index < edits->count; index++)
        if (!strncmp(entry, edits->list[index].name, size) && !edits->list[index].name[size])
            return true;
    return edits->dropped_preloads && starts_with(entry, LD_PRELOAD "=");
}

/* A new value is short, or stands in the environment or in the launch's list of CPUs. */
size_t size_when_edited(StringList environment)
{
    enum { LONGEST_SHORT_ENTRY = 64 };
    size_t size = (MAX_EDITS + 2) * (sizeof(char *) + LONGEST_SHORT_ENTRY) + strlen(state.launch.cpu_list);
    for (; *environment; environment++)
        size += sizeof(char *) + strlen(*environment);
    return size;
}

StringList apply_edits(StringList environment, const Edits *edits, void *space)
{
    const char *preloads = edits->dropped_preloads ? value_in(environment, LD_PRELOAD) : NULL;
    char **out = space;
    for (StringList entry = environment; *entry; entry++)
        if (!is_edited(edits, *entry))
            *out++ = *entry;
    char *text = (char *)(out + edits->count + 2);
    for (size_t index = 0; index < edits->count; index++)
        if (edits->list[index].value) {
            *out++ = text;
            text = stpcpy(stpcpy(stpcpy(text, edits->list[index].name), "="), edits->list[index].value) + 1;
        }
    if (preloads && write_preloads(stpcpy(text, LD_PRELOAD "="), preloads, edits))
        *out++ = text;
    *out = NULL;
    return space;
}

static void write_assignment(FILE *out, const char *name, const char *value)
{
    fprintf(out, value ? "export %s='" : "unset %s", name);
    for (const char *letter = value; letter && *letter; letter++)
        *letter == '\'' ? fputs("'\\''", out) : fputc(*letter, out);
    fputs(value ? "'; " : "; ", out);
}

/* system and popen take no environment, and swapping `environ` would race with other threads. */
char *prefix_edits_to_command(const char *command, const Edits *edits)
{
    enum { LONGEST_ARGUMENT = 32 * 4096 }; /* MAX_ARG_STRLEN in the kernel's binfmts.h, with the smallest pages */
    const char *preloads = edits->dropped_preloads ? value_in(environ, LD_PRELOAD) : NULL;
    char *line = NULL;
    size_t size;
    FILE *out = edits->count || preloads ? open_memstream(&line, &size) : NULL;
    if (!out)
        return NULL;
    for (size_t index = 0; index < edits->count; index++)
        write_assignment(out, edits->list[index].name, edits->list[index].value);
    char *kept = preloads ? strdup(preloads) : NULL;
    if (kept)
        write_assignment(out, LD_PRELOAD, write_preloads(kept, preloads, edits));
    /* The shell's own loader would complain of a library that can no longer be read. setenv replaces the one
     * pointer under libc's lock, so no other thread is disturbed. */
    if (kept && !edits->kept_preload)
        setenv(LD_PRELOAD, kept, true);
    free(kept);
    fputs(command, out);
    fclose(out);
    if (size < LONGEST_ARGUMENT)
        return line;
    free(line); /* The command is better off unedited than not run. */
    return NULL;
}
