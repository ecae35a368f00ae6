/* How a hook finds the function that it interposes. */
#pragma once
#include "common.h"

/* DECLARE_NEXT(f) lets NEXT(f) give the function of that name in the next library. It is looked up as this
 * library loads, since dlsym waits for any dlopen, or at first use if another constructor gets there first. */
#define NEXT(function) ((__typeof__(function) *)find_once((void **)&next_##function, #function))
#define DECLARE_NEXT(function)                                                                                \
    static __typeof__(function) *next_##function;                                                             \
    static __attribute__((constructor)) void find_next_##function(void) { (void)NEXT(function); }

static inline void *find_next(const char *name)
{
    void *found = dlsym(RTLD_NEXT, name);
#if defined(__GLIBC__) && defined(__x86_64__)
    /* Before glibc 2.36 dlsym gives the version from before 2.15, which runs any file through a shell:
     * glibc bug 14932. */
    if (starts_with(name, "posix_spawn") && found == dlvsym(RTLD_NEXT, name, "GLIBC_2.2.5"))
        return dlvsym(RTLD_NEXT, name, "GLIBC_2.15");
#endif
    if (!found)
        dlerror(); /* The message is not for the program. */
    return found;
}

static inline void *find_once(void **next, const char *name)
{
    if (!LOAD(*next))
        STORE(*next, find_next(name));
    return LOAD(*next);
}
