/* Lets a numeric program keep the memory that it needs again at each step. */
#pragma once
#include "elf_objects.h"

void watch_allocations_of(const Object *object); /* for each one that is loaded, before its constructors */
