/* Locks that every process of the host sees, whoever its user is. A lock ends at exec or death, no fork
 * inherits it, and closing descriptors does not drop it. Python takes its claims through the same code. */
#pragma once
#include "kernel.h"

typedef struct Lock Lock;
typedef enum {
    PINS,    /* the cores of a pinned team */
    CLAIMS,  /* the cores of --claim */
    WAITS,   /* the CPUs for which a claim is queued */
    NUMBERS, /* anything else, by a hash of its name */
} LockKind;

/* A claim and a wait for one have a holder: a process's id, and above that a tag. Pins have the holder 0. */
typedef int64_t Holder;
enum { PID_BITS = 22, TAG_BITS = 16 };
Holder holder_of(pid_t pid); /* Its tag stands for the PID namespace. */

/* Tests that run side by side each have a `space` of their own. */
void prepare_locks(int space);
bool can_lock(void);
/* These give NULL if the same is locked already, or if the lock would not hold. */
Lock *lock_cpus(LockKind kind, Holder holder, const Mask *cpus);
Lock *lock_number(uint64_t number);
bool is_number_locked(uint64_t number);
void release_lock(Lock *lock);

typedef void LockVisitor(Holder holder, int first_cpu, int end_cpu, void *context);
void list_locks(LockKind kind, LockVisitor *visit, void *context);
