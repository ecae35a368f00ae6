/* How long the teams' threads wait for CPUs, by the kernel's own figures. For the watcher alone. */
#pragma once
#include "kernel.h"

bool open_delays(void); /* False if the kernel gives no such figures. */
void restart_delays(void);
/* The worst backlog: a thread's waiting grows its own, and the passing of time wears that down. */
int64_t read_delays(void);
