/* The cores that a team may choose from, as the launch lists them. Nothing here touches the system. */
#pragma once
#include "kernel.h"

/* As in "0,8:1,9+2,10:3,11/4,12": a colon ends a core, a plus an L3 group, and a slash a node. */
void read_cores(const char *text);
int count_cores(const Mask *pool);
void add_siblings(Mask *cpus);

typedef enum { ON_ONE_CPU, ON_ONE_CORE, IN_ONE_L3_GROUP, ON_ONE_NODE, ON_ONE_HOST } Closeness;
bool are_close(int one, int other, Closeness closeness);

/* Where a team's threads are. */
typedef struct {
    Mask own;              /* the CPUs that it is using now */
    short cpus[MOST_CPUS]; /* on which each thread has last run, the leader first */
    int count;             /* of those, or 0 if the threads may go to any node */
} Whereabouts;

typedef struct {
    int size;
    const Mask *pool;
    const Mask *unusable; /* One such CPU rules its core out. */
    const Whereabouts *team;
    int leaders_cpu;      /* Its memory is likely there too. */
} Request;

/* One CPU of each core, on the threads' own nodes and as close together as can be.
 * Gives the leader's, or NO_CPU if there are too few. */
int choose_cores(const Request *request, Mask *chosen);
/* For a team with more threads than cores: adds their other CPUs, first on the nodes that have the threads. */
void add_siblings_for(const Request *request, Mask *chosen);
