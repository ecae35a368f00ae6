/* Stops a program before it computes with its OpenMP calls split between our preload and another runtime. */
#pragma once
#include "runtimes.h"

void guard_region(const void *code);
void guard_loaded_code(void);
int close_guarded(int (*close_library)(void *), void *handle);
