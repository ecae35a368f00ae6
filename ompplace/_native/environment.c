#include "environment.h"
#include "programs.h"
#include "python.h"
#include "state.h"
#include "variables.h"

static void edit(Edits *edits, List environment, const char *name, const char *value)
{
    const char *present = value_in(environment, name);
    if (edits->count < MOST_EDITS && (present || value) && !same(present, value)) {
        edits->list[edits->count].name = name;
        edits->list[edits->count++].value = value;
    }
}

static void take_back(Edits *edits, List environment, const char *name)
{
    if (is_as_given(environment, name))
        edit(edits, environment, name, users_value(environment, name));
}

static void edit_for_helper(Edits *edits, List environment)
{
    static const char *const settings[] = {WORKERS_SETTINGS}, *const internals[] = {WORKER_ONLY_VARIABLES};
    static const char *const bindings[] = {BINDING_VARIABLES};
    for (size_t index = 0; index < COUNT(settings); index++)
        if (!is_programs_own(environment, settings[index]))
            edit(edits, environment, settings[index], users_value(environment, settings[index]));
    /* Under the user's own places, every helper that loads a libgomp would run on the first of them. */
    for (size_t index = 0; index < COUNT(bindings); index++)
        if (is_as_given(environment, bindings[index]))
            edit(edits, environment, bindings[index], NULL);
    for (size_t index = 0; index < COUNT(internals); index++)
        edit(edits, environment, internals[index], NULL);
    edits->dropped_preloads = state.preloads;
}

/* The next program finds a placement for itself. */
static void edit_for_pool(Edits *edits, List environment)
{
    int number = LOAD(state.placement)->number;
    edit(edits, environment, CPUS, state.launch.cpu_list);
    edit(edits, environment, CHILD, NULL);
    if (number != NO_NUMBER && getpid() != state.pid) {
        edits->number = decimal(number);
        edit(edits, environment, STARTERS_CHILD, edits->number.text);
    }
}

/* For what a wrapper or a parent starts, or a worker replaces itself with. */
static void edit_for_successor(Edits *edits, const Successor *next)
{
    List environment = next->environment;
    if (state.parentage != NO_PARENT)
        edit_for_pool(edits, environment);
    if (has_own_places(environment)) {
        if (!is_programs_own(environment, OMP_PLACES))
            take_back(edits, environment, OMP_PROC_BIND);
        take_back(edits, environment, OMP_PLACES);
        take_back(edits, environment, KMP_AFFINITY);
    }
    /* The runtime was proved safe for one program. */
    if (LOAD(state.computes) && !same(next->path, state.program)) {
        take_back(edits, environment, MKL_THREADING_LAYER);
        edits->dropped_preloads = state.runtime_preloads;
    }
}

/* joblib divides the CPUs among its workers, but only in the counts that it finds unset. So ours hide its
 * figure, except in Accelerate's variable, which ompplace leaves unset on Linux. */
static void divide_for_joblib(Edits *edits, List environment)
{
    static const char *const names[] = {COUNT_VARIABLES};
    int figure = number_in(environment, ACCELERATE_THREADS);
    edits->number = decimal(figure);
    for (size_t index = 0; figure > 0 && index < COUNT(names); index++)
        if (is_as_given(environment, names[index]) && figure < number_in(environment, names[index]))
            edit(edits, environment, names[index], edits->number.text);
}

void choose_edits(Edits *edits, const Successor *next)
{
    List environment = next->environment;
    bool is_helper = same(next->role, HELPER);
    bool is_started_by_job = is_helper || (state.is_plain && LOAD(state.computes));
    Linkage linkage = next->is_sandboxed ? REJECTS_PRELOADS : linkage_of(next->path);
    /* A static wrapper passes the library on. What the job starts may be a container's runtime, which cannot. */
    bool keeps_library = linkage != REJECTS_PRELOADS && !(linkage == IS_STATIC && is_started_by_job)
                         && can_be_preloaded(state.library);
    is_helper |= !keeps_library;
    edit(edits, environment, ROLE, is_helper ? HELPER : next->role);
    if (is_helper && !same(value_in(environment, ROLE), HELPER))
        edit_for_helper(edits, environment);
    else if (!is_helper && !state.is_inherited)
        edit_for_successor(edits, next);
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
    copy_without(unwanted, edits->dropped_preloads, edits->kept_preload);
    copy_without(out, preloads, unwanted);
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
size_t size_when_edited(List environment)
{
    enum { LONGEST_SHORT_ENTRY = 64 };
    size_t size = (MOST_EDITS + 2) * (sizeof(char *) + LONGEST_SHORT_ENTRY) + strlen(state.launch.cpu_list);
    for (; *environment; environment++)
        size += sizeof(char *) + strlen(*environment);
    return size;
}

List edited(List environment, const Edits *edits, void *space)
{
    const char *preloads = edits->dropped_preloads ? value_in(environment, LD_PRELOAD) : NULL;
    char **out = space;
    for (List entry = environment; *entry; entry++)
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
char *edited_by_shell(const char *command, const Edits *edits)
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
