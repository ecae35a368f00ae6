/* Makes parts of a loaded file writable for a moment, so that its tables can be edited. */
#pragma once
#include "elf_objects.h"

typedef struct {
    uintptr_t start;
    size_t size; /* 0 if they were writable already */
    int protection;
} Pages;

/* These give false if the system refuses, and have then changed nothing. */
bool make_writable(const Object *object, const void *address, size_t size, Pages *pages);
bool make_relro_writable(const Object *object, Pages *pages);
void restore_protection(const Pages *pages);

bool is_in_data(const Object *object, const void *address); /* and so writable after `make_relro_writable` */
