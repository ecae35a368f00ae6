/* The cores that a team may choose from, as the launch lists them. Nothing here touches the system. */
#pragma once
#include "mask.h"

/* As in "0,8:1,9+2,10:3,11/4,12": a colon ends a core, a plus an L3 group, and a slash a node. */
void read_cores(const char *text);
int count_cores(const Mask *allowed);
void add_siblings(Mask *cpus);

typedef enum { SAME_CPU, SAME_CORE, SAME_L3_GROUP, SAME_NODE, SAME_HOST } Distance;
bool are_within(int one, int other, Distance distance);

/* Where a team's threads are. */
typedef struct {
    Mask own;              /* the CPUs that it is using now */
    short cpus[MAX_CPUS]; /* on which each thread has last run, the primary thread first */
    int count;             /* of those, or 0 if the threads may go to any node */
} TeamLocation;

typedef struct {
    int size;
    const Mask *allowed;
    const Mask *unusable; /* One such CPU rules its core out. */
    const TeamLocation *team;
    int primary_cpu;      /* Its memory is likely there too. With NO_CPU, any node is as good. */
} CoreRequest;

/* One CPU of each core, on the threads' own nodes and as close together as can be.
 * Gives the primary thread's, or NO_CPU if there are too few. */
int choose_cores(const CoreRequest *request, Mask *chosen);
/* For a team with more threads than cores: adds their other CPUs, first on the nodes that have the threads. */
void add_siblings_for(const CoreRequest *request, Mask *chosen);
