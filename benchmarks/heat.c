/* The native job of the `tuning` suite: heat spreads over a plate, with a new grid for each step. */
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 400, STEPS = 1500 };

int main(void) {
    double *now = calloc(SIDE * SIDE, sizeof *now);
    for (int step = 0; step < STEPS; step++) {
        double *next = calloc(SIDE * SIDE, sizeof *next);
        now[SIDE * SIDE / 2 + SIDE / 2] = 100;
#pragma omp parallel for
        for (int row = 1; row < SIDE - 1; row++)
            for (int at = row * SIDE + 1; at < (row + 1) * SIDE - 1; at++)
                next[at] = 1e-9 + (now[at - 1] + now[at + 1] + now[at - SIDE] + now[at + SIDE]) / 4;
        free(now);
        now = next;
    }
    printf("%g\n", now[SIDE * SIDE / 2 + SIDE / 2 + 1]);
}
