/* How long the teams' threads wait for CPUs, by the kernel's own figures. For the watcher alone. */
#pragma once
#include "kernel.h"

/* A thread's waiting grows both, and the passing of time wears them down: `heavy` much faster than `light`. */
typedef struct {
    int64_t light, heavy;
} Backlog;

bool open_delays(void); /* False if the kernel gives no such figures. */
void restart_delays(Backlog backlog);
Backlog read_delays(void); /* the worst of each kind */
