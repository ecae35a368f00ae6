/* Under --children: the table of placements, and how a process takes one. A lock holds it, so any death frees
 * it. */
#pragma once
#include "state.h"

bool read_placements(void);
void read_rank(void);
bool has_rank(void);
bool take_placement(void); /* False if none is free. Needs the lock. */
void take_parents_placement(void);
bool has_parent_ended(void);
void forget_placement_in_fork(void);

void apply_placement(const Placement *placement); /* for the calling thread */
void publish_placement(void);           /* before main, or in a fresh fork */
