/* Where a program and its runtimes start their threads. */
#pragma once
#include "runtimes.h"

extern const Runtime *runtime_of_tool;       /* libomp's threads can be pinned only through our tool. */
extern PER_THREAD unsigned requested_threads; /* for the last region that this thread opened in libomp */

void note_new_mask_of(pid_t thread); /* that the program is about to set. 0 is the calling thread. */

/* For a copy with stubs. It then starts its threads through us, also behind a tool that wraps pthread_create. */
void intercept_thread_creation(const Runtime *libgomp);
