/* Locks that every process of the host sees, whoever its user is. A lock ends at exec or death, no fork
 * inherits it, and closing descriptors does not drop it. */
#pragma once
#include "kernel.h"

typedef struct Lock Lock;

void prepare_locks(void);
/* These give NULL if another process has the lock, or if it would not hold. */
Lock *lock_cpus(const Mask *cpus);
Lock *lock_placement(uint64_t launch, int number);
bool is_placement_locked(uint64_t launch, int number);
void unlock(Lock *lock);
