/* The cores that a team may choose from, as the launch lists them. Nothing here touches the system. */
#pragma once
#include "kernel.h"

/* As in "0,8:1,9+2,10:3,11/4,12": a colon ends a core, a plus an L3 group, and a slash a node. */
void read_cores(const char *text);
int count_cores(const Mask *pool);
void add_siblings(Mask *cpus);

typedef struct {
    int size;
    const Mask *pool;
    const Mask *unusable; /* One such CPU rules its core out. */
    const Mask *own;      /* where the team's threads are now */
    int leaders_cpu;      /* Its memory is likely there too. */
} Request;

/* One CPU of each core, as close together as can be. Gives the leader's, or NO_CPU if there are too few. */
int choose_cores(const Request *request, Mask *chosen);
