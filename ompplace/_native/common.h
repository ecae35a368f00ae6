/* Shared by the preloaded libraries. They run inside any program, so they need only libc. */
#ifndef OMPPLACE_COMMON_H
#define OMPPLACE_COMMON_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol.h"

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

extern char **environ;

/* cpu_set_t stops at 1,024 CPUs; a kernel can be built for 8,192. */
typedef struct {
    cpu_set_t part[8192 / CPU_SETSIZE];
} Mask;

static inline bool has_value(const char *name, const char *wanted)
{
    const char *value = getenv(name);
    return value && !strcmp(value, wanted);
}

/* Reads the worker's CPUs into `mask`, and returns the lowest, or -1 if there are none. */
static inline int planned_cpus(Mask *mask)
{
    char *text = getenv(CPUS);
    int lowest = -1;
    memset(mask, 0, sizeof *mask);
    while (text && *text >= '0' && *text <= '9') {
        unsigned long cpu = strtoul(text, &text, 10);
        unsigned long last = *text == '-' ? strtoul(text + 1, &text, 10) : cpu;
        if (cpu > last || last >= 8 * sizeof *mask)
            return -1;
        if (lowest < 0)
            lowest = (int)cpu;
        for (; cpu <= last; cpu++)
            CPU_SET_S(cpu, sizeof *mask, mask->part);
        text += *text == ',';
    }
    return lowest;
}

/* Whether the `size` characters at `word` are an item of a list split by colons or spaces. */
static inline bool listed(const char *list, const char *word, size_t size)
{
    while (list && *list) {
        size_t length = strcspn(list, ": ");
        if (length == size && !memcmp(list, word, size))
            return true;
        list += length + (list[length] != 0);
    }
    return false;
}

/* Copies the items of `list` that are not in `unwanted` to `out`, which is at least as long. */
static inline void copy_without(char *out, const char *list, const char *unwanted)
{
    const char *start = out;
    while (*list) {
        size_t length = strcspn(list, ": ");
        if (length && !listed(unwanted, list, length)) {
            if (out != start)
                *out++ = ':';
            out = mempcpy(out, list, length);
        }
        list += length + (list[length] != 0);
    }
    *out = 0;
}

#endif
