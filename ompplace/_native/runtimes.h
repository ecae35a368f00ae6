/* The OpenMP runtimes that have started in this process, and how each starts afresh in a fork. */
#pragma once
#include "elf_objects.h"

enum { MAX_RUNTIMES = 16 };

/* A libgomp's own functions, and not our stubs. An older copy lacks some. */
typedef struct {
    int (*get_level)(void), (*get_max_threads)(void), (*get_dynamic)(void), (*get_nested)(void);
    int (*get_max_active_levels)(void), (*get_num_threads)(void), (*get_active_level)(void);
    void (*set_num_threads)(int), (*set_dynamic)(int), (*set_nested)(int), (*set_max_active_levels)(int);
    void (*get_schedule)(int *, int *), (*set_schedule)(int, int);
    void (*begin_region)(void (*body)(void *), void *data, unsigned threads), (*end_region)(void);
} LibgompCalls;

typedef struct {
    Object object;
    void *handle;
    int number;
    bool is_gnu;
    LibgompCalls omp;

    /* The rest is known once it has started. */
    bool has_started;
    bool binds_itself;   /* as the program has told it to */
    bool has_our_places; /* from a place list that came with the launch */
    int cpu_count;       /* that a libgomp saw */
} Runtime;

int count_runtimes(void);
const Runtime *runtime_numbered(int number);
const Runtime *runtime_at(const void *address);
bool is_our_preload(const Object *object);
const Runtime *preloaded_runtime(void); /* NULL unless it is ours */
const Runtime *add_runtime(const void *address); /* NULL if the address is in no runtime */
void note_runtime_start(const Runtime *runtime);
void note_cpu_count(const Runtime *libgomp, int count);
bool is_starting_nested_team(const Runtime *runtime); /* whose threads libgomp ends with their region */
int size_of_starting_team(const Runtime *libgomp);
void note_new_thread(const Runtime *runtime);
void restart_runtimes_in_fork(void);
