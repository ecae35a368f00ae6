/* Which member of the pinned team has which of the held CPUs, and if it is pinned there. Needs the state's lock. */
#pragma once
#include "members.h"

/* The primary thread of the team for which CPUs are held. One of those is its home, and is assigned to no member. */
const void *pinned_primary(void); /* NULL if there is none. This needs no lock. */
void assign_team_cpus(const void *primary, int primary_cpu); /* once CPUs are held for it */
void unpin_team(void);
void assign_cpu(Member *member);
void unassign_cpu(Member *member);
void pin_member(Member *member); /* if it has a CPU, and is not to be unpinned */
bool has_confined_primary(const Member *member);
bool can_give_way(const Member *member);
void set_pinning(bool pins); /* The members keep their assigned CPUs meanwhile. */
void leave_affinity_to_program(Member *member); /* for good, since the program places it */

/* These take the lock themselves, where they need it. */
void move_primary_home(void);
bool is_own_assigned_cpu(size_t size, const cpu_set_t *cpus);
void unpin_for_child(void); /* What a pinned thread starts must not inherit its one CPU. */
void repin_after_child(void);
void forget_pins_in_fork(void);
