/* Binds the OpenMP calls of loaded libraries, so that all of a library's go to one runtime, and through our stubs.
 * These run under the loader's lock, or before main. */
#pragma once
#include "elf_objects.h"

bool calls_openmp(const Object *object);
void bind_consumer(const Object *consumer); /* that has just been loaded */
void bind_all_consumers(void);              /* after a copy of libgomp has got its stubs */
/* Where the loader binds a name, unless the library that asks has a scope of its own. NULL if nowhere. */
void *find_global(const char *name, const char *version);
