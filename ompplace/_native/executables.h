/* Looks at a program that is about to start. This may run after vfork. */
#pragma once
#include "common.h"

#include <limits.h>

typedef enum {
    LOADS_PRELOADS, /* or it is a script, or cannot be read */
    IS_MISSING,
    IS_STATIC,
    /* With the rest, a preload of ours would cause an error. */
    HAS_OTHER_ARCHITECTURE,
    HAS_OTHER_LIBC,
    NEEDS_SANITIZER_FIRST,
} Linkage;

Linkage linkage_of(const char *path);
/* As execvp would, where `folders` is the value of PATH or NULL. Gives NULL if it is not there. */
const char *find_on_path(const char *name, const char *folders, char path[PATH_MAX]);
bool is_this_program(const char *path);
bool can_be_preloaded(const char *path);
