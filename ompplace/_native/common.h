/* Shared by the two preloaded libraries. They run inside any program, so they need only libc. */
#ifndef OMPPLACE_COMMON_H
#define OMPPLACE_COMMON_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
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
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CALLER __builtin_return_address(0)

extern char **environ;

/* The calls of one runtime that both libraries need. */
typedef struct {
    int (*get_level)(void);
    int (*get_max_threads)(void);
    void (*set_num_threads)(int);
} Api;

/* How the regions library tells the worker library what the program asks of the preloaded runtime. */
EXPORT void ompplace_before_region(const Api *api, unsigned threads);
EXPORT void ompplace_before_reading_count(const Api *api);
EXPORT void ompplace_before_setting_count(void);
EXPORT int ompplace_runtimes_started(void);

static inline bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

static inline bool same(const char *one, const char *other)
{
    return one && other && !strcmp(one, other);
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

/* objects.c: loaded programs and libraries, read from memory. */
typedef struct {
    const char *path;
    uintptr_t bias, start, end;
    const ElfW(Dyn) *dynamic;
    const ElfW(Phdr) *thread_data;
} Object;

/* A symbol that an object looks up. `slot` holds the result, once the loader has bound it. */
typedef struct {
    const char *name;
    size_t index;
    bool is_own, is_weak;
    void *const *slot;
} Reference;

/* Where a walk through an object's references has got to. */
typedef struct {
    const char *next, *end, *later, *later_end; /* The relocations are in two tables. */
    size_t step, symbols_wanted;
    uintptr_t bias;
    const ElfW(Sym) *symbols;
    const char *strings;
} References;

Object object_from(const struct dl_phdr_info *listing);
bool find_object(const void *address, Object *object);
const char *soname_of(const Object *object);
bool needs_a_runtime(const Object *object);
bool is_runtime_name(const char *name);
/* A large library's own symbols take tens of milliseconds to read, so they can be left out. */
References references_of(const Object *object, bool with_own);
bool next_reference(References *walk, Reference *reference);
/* The version that a reference asks of a runtime, or NULL. */
const char *runtime_version(const Object *object, const Reference *reference);

static inline bool contains(const Object *object, const void *address)
{
    return object->start <= (uintptr_t)address && (uintptr_t)address < object->end;
}

/* guard.c: stops a program whose calls our preload would split. */
void start_guard(const void *inside_runtime);
void guard_caller(const void *code);
void guard_loaded_code(void);

#endif
