/* The CPUs that this process holds for its pinned team: one for each thread, on cores that no other job has
 * pinned or claimed. A team gets a core for each thread if it fits. The caller has the state's lock. */
#pragma once
#include "cores.h"

typedef struct {
    Mask cpus;
    int count; /* 0 while there are none */
    int home;  /* the leader's */
} Places;

extern Places places;

int places_for(int threads); /* fewer than those, if the placement has no more */
/* Whether a team of this size takes any idle cores, and not those of the plan. */
bool roams(int size);
int count_free_cores(void);
bool has_unknown_work(int own_threads); /* on the host, beyond those and other jobs' pinned teams */

bool may_find_places(int size); /* by the locks alone, which is quicker to ask than where a large team is */
/* `busy` has the CPUs that others were seen to use. */
bool take_places(int size, int leaders_cpu, const Whereabouts *team, const Mask *busy);
bool are_places_claimed(void);
bool have_places_free_siblings(void);
bool are_idle_cores_better(const Mask *busy); /* There is one, and a place has a busy sibling. */
void drop_places(void);
void hold_strict_places(void);
void forget_places_in_fork(void);
