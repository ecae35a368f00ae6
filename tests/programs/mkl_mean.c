/* The mean of a square of ones times itself, which is its side. */
#include <stdlib.h>

enum { ROW_MAJOR = 101, AS_IT_IS = 111 };
void cblas_dgemm(int order, int turn_a, int turn_b, int rows, int columns, int depth, double alpha, double *a,
                 int a_step, double *b, int b_step, double beta, double *c, int c_step);

int mean(int side)
{
    size_t cells = (size_t)side * side;
    double *a = calloc(2 * cells, sizeof *a), *c = a + cells, total = 0;
    for (size_t cell = 0; cell < cells; cell++)
        a[cell] = 1;
    cblas_dgemm(ROW_MAJOR, AS_IT_IS, AS_IT_IS, side, side, side, 1, a, side, a, side, 1, c, side);
    for (size_t cell = 0; cell < cells; cell++)
        total += c[cell];
    free(a);
    return (int)(total / cells);
}
