/* The peers that are C, timed inside C so that they pay nothing for Python. Each gives seconds. */
#include <fcntl.h>
#include <hwloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

double time_hwloc_load(const char *root, int cpus)
{
    hwloc_topology_t topology;
    setenv("HWLOC_FSROOT", root, 1);
    setenv("HWLOC_COMPONENTS", "linux,stop", 1); /* not this host's CPUID */
    double begun = now();
    hwloc_topology_init(&topology);
    hwloc_topology_load(topology);
    double seconds = now() - begun;
    if (hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU) != cpus)
        abort();
    hwloc_topology_destroy(topology);
    return seconds;
}

/* From text to a new set, and on to new text. */
double time_hwloc_bitmap(const char *text, int repeats)
{
    double begun = now();
    for (int count = 0; count < repeats; count++) {
        char *again;
        hwloc_bitmap_t set = hwloc_bitmap_alloc();
        hwloc_bitmap_list_sscanf(set, text);
        hwloc_bitmap_list_asprintf(&again, set);
        if (!count && strcmp(again, text))
            abort();
        free(again);
        hwloc_bitmap_free(set);
    }
    return (now() - begun) / repeats;
}

/* The least that any reader must do: one file a core. */
double time_floor(const char *root, int cores)
{
    char path[4096], content[4096];
    double begun = now();
    for (int cpu = 0; cpu < cores; cpu++) {
        snprintf(path, sizeof path, "%s/sys/devices/system/cpu/cpu%d/topology/core_cpus_list", root, cpu);
        int file = open(path, O_RDONLY);
        if (read(file, content, sizeof content) <= 0)
            abort();
        close(file);
    }
    return now() - begun;
}
