/* Looks at a program that is about to start. This may run after vfork. */
#pragma once
#include "common.h"

#include <limits.h>

typedef enum {
    LOADS_PRELOADS, /* or it is a script, or cannot be read */
    IS_MISSING,
    IS_STATIC,
    REJECTS_PRELOADS, /* It is for another architecture or C library, or AddressSanitizer would end it. */
} Linkage;

Linkage linkage_of(const char *path);
const char *find_on_path(const char *name, char path[PATH_MAX]); /* NULL if it is not there */
bool is_this_program(const char *path);
bool can_be_preloaded(const char *path);
