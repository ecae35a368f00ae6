/* A program that is linked to two libraries of turns.c. Says whether their teams have the same threads. */
#include <dlfcn.h>
#include <stdio.h>

static int second_thread(const char *path)
{
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    ((void (*)(int))dlsym(library, "set_count"))(2);
    int (*region)(void) = dlsym(library, "runtime") ? dlsym(library, "runtime") : dlsym(library, "dynamic");
    return region() == 2 ? ((int *)dlsym(library, "thread_ids"))[1] : 0;
}

int main(int argc, char **argv)
{
    int first = second_thread(argv[1]), second = second_thread(argv[argc - 1]);
    puts(!first || !second ? "wrong" : first == second ? "shared" : "apart");
}
