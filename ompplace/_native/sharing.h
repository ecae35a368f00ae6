/* Lets the copies of libgomp in a process share one pool of threads. */
#pragma once
#include "kernel.h"
#include "stubs.h"

void note_settings(const Runtime *libgomp, const Mask *cpus); /* as it starts, with the CPUs that it sees */
void note_changed_setting(void);
void update_pool_sharing(void); /* after a copy has started or a library has been loaded, under the loader's lock */

/* Gives the copy that is to run a region which was opened in this one. */
const Runtime *begin_region(const Runtime *libgomp, unsigned threads, int function);
void end_region(void);
/* A pool's threads end when the last of its users asks for that. Until then this gives NULL. */
const Runtime *runtime_to_pause(const Runtime *libgomp, int function);
