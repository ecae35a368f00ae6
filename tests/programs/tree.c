/* tree SCRIPT: grows a tree of threads and processes that use OpenMP. A script is a row of steps:
 *
 *   0 1 2    run a region in the library that TREE_LIBRARY_0, 1 or 2 names, and print its sum
 *   f(...)   fork          t(...)  start a thread    s(...)  posix_spawn      h(...)  start it by a shell
 *   e(...)   exec          i(...)  fork inside a region of library 0; the child starts by exec
 *   g(...)   fork in a signal handler        c(...)  run it in a thread with a cancel pending, and wait
 *   m        take the last CPU as this thread's mask, and a name such as "own 7"
 *   w        wait for the thread or process that was started last
 *   z        print "done", and sleep until stdin closes
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static char *self;
/* A fork must not catch another thread inside the loader or a runtime's start, with or without ompplace. */
static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
static char *inner_script;
static pid_t inner_child;

static void *function(char library, const char *name)
{
    char variable[] = "TREE_LIBRARY_?";
    variable[sizeof variable - 2] = library;
    void *handle = dlopen(getenv(variable), RTLD_NOW);
    if (!handle) {
        fputs(dlerror(), stderr);
        _exit(1);
    }
    return dlsym(handle, name);
}

static void become(char *script)
{
    execv(self, (char *[]){self, script, NULL});
    _exit(1);
}

static void fork_from_a_team_mate(void)
{
    if (!(inner_child = fork()))
        become(inner_script);
}

static void fork_in_handler(int signal)
{
    (void)signal;
    inner_child = fork();
}

static void take_own_mask(void)
{
    cpu_set_t mask;
    int last = CPU_SETSIZE;
    char name[16];
    sched_getaffinity(0, sizeof mask, &mask);
    while (!CPU_ISSET(--last, &mask))
        ;
    CPU_ZERO(&mask);
    CPU_SET(last, &mask);
    sched_setaffinity(0, sizeof mask, &mask);
    snprintf(name, sizeof name, "own %d", last);
    prctl(PR_SET_NAME, name);
}

static void say(const char *format, double value)
{
    char line[64];
    if (write(1, line, snprintf(line, sizeof line, format, value)) < 0)
        _exit(1);
}

/* Copies what is in the brackets at `*step`, and moves past them. */
static char *take_brackets(char **step)
{
    char *first = *step + 1;
    for (int depth = 0; (depth += (**step == '(') - (**step == ')'));)
        ++*step;
    return strndup(first, (*step)++ - first);
}

/* A region is no cancellation point, so the thread gets as far as its sum. */
static void *sum_when_cancelled(void *work)
{
    pthread_cancel(pthread_self());
    double sum = ((double (*)(void))work)();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    say("%.17g\n", sum);
    return NULL;
}

static void *follow(void *script)
{
    pthread_t thread = 0;
    pid_t child = 0;
    for (char *step = script, kind; (kind = *step++);) {
        char *inner = *step == '(' ? take_brackets(&step) : NULL, *line;
        if (kind == 'w') {
            thread ? pthread_join(thread, NULL) : waitpid(child, NULL, 0);
            continue;
        }
        if (kind == 'z') {
            say("done\n", 0);
            return read(0, &kind, 1) ? script : NULL;
        }
        thread = inner ? 0 : thread;
        pthread_mutex_lock(&one_at_a_time);
        if (kind == 'g')
            raise(SIGUSR1);
        if ((kind == 'f' && !(child = fork())) || (kind == 'g' && !(child = inner_child))) {
            pthread_mutex_unlock(&one_at_a_time);
            follow(inner);
            _exit(0);
        } else if (kind == 't') {
            pthread_create(&thread, NULL, follow, inner);
        } else if (kind == 'c') {
            pthread_t cancelled;
            pthread_create(&cancelled, NULL, sum_when_cancelled, function(*inner, "team_sum"));
            pthread_join(cancelled, NULL);
        } else if (kind == 's') {
            posix_spawn(&child, self, NULL, NULL, (char *[]){self, inner, NULL}, environ);
        } else if (kind == 'h' && asprintf(&line, "exec 3<&0; '%s' '%s' <&3 &", self, inner) > 0) {
            child = system(line);
        } else if (kind == 'e') {
            become(inner);
        } else if (kind == 'i') {
            inner_script = inner;
            ((void (*)(void (*)(void)))function('0', "team_call"))(fork_from_a_team_mate);
            child = inner_child;
        } else if (kind == 'm') {
            take_own_mask();
        } else if (kind >= '0' && kind <= '2') {
            say("%.17g\n", ((double (*)(void))function(kind, "team_sum"))());
        }
        pthread_mutex_unlock(&one_at_a_time);
    }
    return NULL;
}

int main(int count, char **words)
{
    self = words[0];
    signal(SIGUSR1, fork_in_handler);
    dlopen("libgcc_s.so.1", RTLD_NOW); /* or a team mate would load it as it exits, perhaps during a fork */
    follow(words[count - 1]);
    _exit(0);
}
