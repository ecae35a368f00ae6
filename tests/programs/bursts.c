/* Wants a quarter of one CPU, in short bursts. */
#include <time.h>
#include <unistd.h>

enum { WORK_US = 2000, PAUSE_US = 6000 };

int main(void)
{
    if (write(1, "ready\n", 6) < 0)
        return 1;
    do {
        for (clock_t end = clock() + WORK_US; clock() < end;)
            continue;
    } while (!usleep(PAUSE_US));
    return 1;
}
