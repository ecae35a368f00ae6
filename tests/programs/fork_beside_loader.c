/* fork_beside_loader FORKS LIBRARY...: forks again and again while a thread loads and unloads the libraries.
 * Each child runs a team and forks once more. Prints how many of them got the right sum. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

double team_sum(void);

static void *load_for_ever(void *paths)
{
    for (;;)
        for (char **path = paths; *path; path++) {
            void *handle = dlopen(*path, RTLD_NOW);
            if (!handle || dlclose(handle))
                exit(1);
        }
}

int main(int count, char **words)
{
    pthread_t loader;
    int right = 0, status;
    double expected = team_sum();
    pthread_create(&loader, NULL, load_for_ever, words + 2);
    for (int left = count > 2 ? atoi(words[1]) : 0; left; left--) {
        if (!fork()) {
            alarm(60);
            double error = team_sum() - expected;
            if (!fork())
                _exit(0);
            wait(NULL);
            _exit(error * error > 1e-20);
        }
        wait(&status);
        right += status == 0;
    }
    printf("%d\n", right);
    fflush(stdout);
    _exit(0);
}
