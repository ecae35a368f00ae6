/* Makes parts of a loaded file writable for a moment, so that its tables can be edited. */
#pragma once
#include "objects.h"

typedef struct {
    uintptr_t start;
    size_t size; /* 0 if they were writable already */
    int protection;
} Pages;

/* These give false if the system refuses, and have then changed nothing. */
bool unprotect(const Object *object, const void *address, size_t size, Pages *pages);
bool unprotect_slots(const Object *object, Pages *pages);
void protect_again(const Pages *pages);

bool is_in_data(const Object *object, const void *address); /* and so writable after `unprotect_slots` */
