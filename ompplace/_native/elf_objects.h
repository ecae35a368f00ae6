/* Loaded programs and libraries, read from memory. */
#pragma once
#include "common.h"

#include <link.h>

typedef struct {
    const char *path;
    uintptr_t bias, start, end;
    uintptr_t data_start, data_end; /* the variables that have an initial value */
    uintptr_t bss_end;        /* of those that follow, and start as zero */
    const ElfW(Dyn) *dynamic;
    const ElfW(Phdr) *segments, *tls_segment;
    int segment_count;
} Object;

/* A symbol that an object looks up. `slot` is its entry in the GOT, which holds the result once the loader has
 * bound it. */
typedef struct {
    const char *name;
    size_t index;
    bool is_own;
    void **slot;
} Reference;

/* Where a walk through an object's references has got to. */
typedef struct {
    const char *next, *end, *later, *later_end; /* The relocations are in two tables. */
    size_t step, symbols_wanted;
    uintptr_t bias;
    const ElfW(Sym) *symbols;
    const char *strings;
} References;

/* A symbol that an object defines. */
typedef struct {
    const char *name;
    ElfW(Sym) *entry;
    bool is_default; /* of the versions of its name */
} Definition;

bool find_object(const void *address, Object *object);
const char *soname_of(const Object *object);
const char *soname_at(const void *address); /* Unlike find_object, it leaves the message of dlerror alone. */
bool is_runtime_name(const char *name);
const char *needed_runtime(const Object *object); /* its name, or NULL */
bool has_loaded_openmp_code(void);
ElfW(Dyn) *dynamic_entry(const Object *object, long tag); /* NULL if there is none */

/* A large library's own symbols take tens of milliseconds to read, so they can be left out. */
References references_of(const Object *object, bool with_own);
bool next_reference(References *walk, Reference *reference);
bool imports_any(const Object *object, bool (*is_wanted)(const char *name));
/* The version that a reference asks of a runtime, or NULL. */
const char *runtime_version(const Object *object, const Reference *reference);

size_t count_symbols(const Object *object);
Definition symbol_at(const Object *object, size_t index);
/* As dlvsym would say, but without waiting for the loader. A version of NULL stands for the default one. */
void *find_symbol(const Object *object, const char *name, const char *version);
const ElfW(Sym) *find_symbol_entry(const Object *object, const char *name, const char *version);

static inline bool object_contains(const Object *object, const void *address)
{
    return object->start <= (uintptr_t)address && (uintptr_t)address < object->end;
}
