/* The CPUs that this process holds for its pinned team: one for each thread, on cores that no other job has
 * pinned or claimed. A team gets a core for each thread if it fits. The caller has the state's lock. */
#pragma once
#include "cores.h"

typedef struct {
    Mask cpus;
    int count; /* 0 while there are none */
    int home;  /* the one that is left for the primary thread */
} HeldCpus;

extern HeldCpus held;

int count_cpus_for_team(int threads); /* fewer than those, if the placement has no more */
/* Whether a team of this size takes any idle cores, and not those of the plan. */
bool takes_any_cores(int size);
int count_free_cores(void);
bool has_unknown_work(int own_threads); /* on the host, beyond those and other jobs' pinned teams */

bool are_enough_cores_free(int size); /* by the locks alone, which is quicker to ask than where a large team is */
/* `busy` has the CPUs that others were seen to use. */
bool acquire_cpus(int size, int primary_cpu, const TeamLocation *team, const Mask *busy);
bool are_held_cpus_claimed(void);
bool have_held_cpus_unused_siblings(void);
bool are_idle_cores_better(const Mask *busy); /* There is one, and a held CPU has a busy sibling. */
void release_held_cpus(void);
void hold_strict_places(void);
void forget_held_cpus_in_fork(void);
