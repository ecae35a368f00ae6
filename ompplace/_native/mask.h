/* A set of CPUs, laid out as the kernel's masks are. This is plain C, since Python's planner uses it on any system. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* It must come before any system header. */
#endif
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { NO_CPU = -1, MAX_CPUS = 8192 }; /* what a kernel can be built for; cpu_set_t stops at 1,024 */
enum { WORD_BITS = 8 * sizeof(long), MASK_WORDS = MAX_CPUS / WORD_BITS };

typedef struct {
    unsigned long words[MASK_WORDS];
} Mask;

static inline bool has_cpu(const Mask *mask, int cpu)
{
    return cpu >= 0 && cpu < MAX_CPUS && mask->words[cpu / WORD_BITS] >> cpu % WORD_BITS & 1;
}

static inline void add_cpu(Mask *mask, int cpu)
{
    if (cpu >= 0 && cpu < MAX_CPUS)
        mask->words[cpu / WORD_BITS] |= 1UL << cpu % WORD_BITS;
}

static inline void remove_cpus(Mask *mask, const Mask *unwanted)
{
    for (int word = 0; word < MASK_WORDS; word++)
        mask->words[word] &= ~unwanted->words[word];
}

static inline bool masks_equal(const Mask *one, const Mask *other)
{
    return !memcmp(one, other, sizeof *one);
}

static inline int count_common_cpus(const Mask *one, const Mask *other)
{
    int count = 0;
    for (int word = 0; word < MASK_WORDS; word++)
        for (unsigned long bits = one->words[word] & other->words[word]; bits; bits &= bits - 1)
            count++;
    return count;
}

static inline int count_cpus(const Mask *mask)
{
    return count_common_cpus(mask, mask);
}

/* The first one comes after NO_CPU, and NO_CPU after the last. */
static inline int next_cpu(const Mask *mask, int after)
{
    for (int cpu = after + 1; cpu < MAX_CPUS; cpu++)
        if (has_cpu(mask, cpu))
            return cpu;
    return NO_CPU;
}

/* From a list such as "0-3,8". False if that is empty or damaged. */
static inline bool add_cpus(Mask *mask, const char *list)
{
    bool has_any = false;
    while (list && *list >= '0' && *list <= '9') {
        char *end;
        unsigned long cpu = strtoul(list, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : cpu;
        if (cpu > last || last >= MAX_CPUS)
            return false;
        for (; cpu <= last; cpu++)
            add_cpu(mask, (int)cpu);
        has_any = true;
        list = end + (*end == ',');
    }
    return has_any;
}
