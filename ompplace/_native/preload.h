/* The libgomp that a manager has preloaded would start before main, and miss all that the program then sets: a
 * stack size, a limit, a mask. So it starts only when the program first loads OpenMP code, or calls it. */
#pragma once
#include "objects.h"

bool put_off_start(const Object *libgomp); /* from its _init. False if it is going to start now. */
/* These do nothing once it has started. */
void start_preload(void);
void start_preload_for_call(void);
