/* Starts a preloaded libgomp only when the program first needs it. */
#pragma once
#include "elf_objects.h"

bool defer_constructors(const Object *libgomp); /* from its _init. False if it is going to start now. */
/* These do nothing once it has started. */
void start_deferred_libgomp(void);
void start_deferred_libgomp_for_call(void);
