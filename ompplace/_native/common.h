/* Shared by all files of the preloaded library. It runs inside any program, so it needs only libc.
 * docs/architecture.md says what each hook may do, and which file may use which. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol.h"

#define EXPORT __attribute__((visibility("default")))
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof *(array))

/* For what one thread changes while others read it without the lock. */
#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)

/* Puts errno back as the block ends. */
#define KEEP_ERRNO __attribute__((cleanup(restore_errno))) int kept_errno = errno
static inline void restore_errno(const int *kept)
{
    errno = *kept;
}

typedef char *const *StringList;
typedef void *ThreadBody(void *argument);

static inline bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

static inline bool strings_equal(const char *one, const char *other)
{
    return one && other && !strcmp(one, other);
}

/* Whether the `size` characters at `word` are an item of a list split by colons or spaces. */
static inline bool is_in_list(const char *list, const char *word, size_t size)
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
static inline void copy_list_without(char *out, const char *list, const char *unwanted)
{
    const char *start = out;
    while (*list) {
        size_t length = strcspn(list, ": ");
        if (length && !is_in_list(unwanted, list, length)) {
            if (out != start)
                *out++ = ':';
            out = mempcpy(out, list, length);
        }
        list += length + (list[length] != 0);
    }
    *out = 0;
}

/* A file's name may hold a terminal's control characters. */
static inline void make_printable(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            *text = '?';
}

static inline uint64_t hash_byte(uint64_t sum, unsigned char byte)
{
    return (sum ^ byte) * 0x100000001b3; /* FNV-1a */
}

static inline uint64_t hash_string(uint64_t sum, const char *text)
{
    do
        sum = hash_byte(sum, (unsigned char)*text);
    while (*text++);
    return sum;
}

/* printf is not for signal handlers, and needs kilobytes of stack. */
typedef struct {
    char text[12];
} Decimal;

static inline Decimal to_decimal(unsigned number)
{
    Decimal result = {0};
    int last = 0;
    for (unsigned rest = number; rest >= 10; rest /= 10)
        last++;
    for (; last >= 0; last--, number /= 10)
        result.text[last] = '0' + number % 10;
    return result;
}
