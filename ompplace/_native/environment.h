/* Works out the variables of the next program. No count is taken away, and nothing that the program has set.
 * This may run after vfork, so it allocates nothing and takes no lock. */
#pragma once
#include "common.h"

enum { MAX_EDITS = 64 };

typedef struct {
    struct {
        const char *name, *value; /* A value of NULL removes the variable. */
    } list[MAX_EDITS];
    size_t count;
    const char *dropped_preloads, *kept_preload; /* entries of LD_PRELOAD */
    Decimal number;
} Edits;

typedef struct {
    const char *path; /* NULL if it is not known */
    StringList argv, environment;
    const char *role;
    bool is_sandboxed; /* Any system call may be fatal, so nothing is looked at. */
} NextProgram;

void choose_edits(Edits *edits, const NextProgram *next);
size_t size_when_edited(StringList environment);
StringList apply_edits(StringList environment, const Edits *edits, void *space);
char *prefix_edits_to_command(const char *command, const Edits *edits); /* a line to free, or NULL */
