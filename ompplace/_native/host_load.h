/* What else goes on on this host: other jobs' pins and claims, and which CPUs are busy. */
#pragma once
#include "kernel.h"

void add_pinned_cpus(Mask *cpus);
void add_claimed_cpus(Mask *cpus); /* but for the claims of this process and its ancestors */
int count_running_threads(void);
int last_cpu_of(pid_t thread, bool *is_running); /* of this process, or NO_CPU */

/* For the watcher alone. */
void start_measuring_load(void);
void read_busy_cpus(Mask *busy); /* those that have been since then */
