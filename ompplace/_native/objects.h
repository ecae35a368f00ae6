/* Loaded programs and libraries, read from memory. */
#pragma once
#include "common.h"

#include <link.h>

typedef struct {
    const char *path;
    uintptr_t bias, start, end;
    uintptr_t data_start, data_end; /* the variables that have an initial value */
    uintptr_t variables_end;        /* of those that follow, and start as zero */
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
bool is_runtime_name(const char *name);
bool needs_a_runtime(const Object *object);
bool has_loaded_openmp_code(bool is_fork);
/* A large library's own symbols take tens of milliseconds to read, so they can be left out. */
References references_of(const Object *object, bool with_own);
bool next_reference(References *walk, Reference *reference);
/* The version that a reference asks of a runtime, or NULL. */
const char *runtime_version(const Object *object, const Reference *reference);
/* As dlvsym would say, but without waiting for the loader. A version of NULL stands for any. */
bool defines(const Object *object, const char *name, const char *version);

static inline bool contains(const Object *object, const void *address)
{
    return object->start <= (uintptr_t)address && (uintptr_t)address < object->end;
}
