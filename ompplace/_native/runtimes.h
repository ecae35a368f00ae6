/* The OpenMP runtimes that have started in this process, and how each starts afresh in a fork. */
#pragma once
#include "objects.h"

enum { MOST_RUNTIMES = 16 };

typedef struct {
    Object object;
    void *handle;
    int number;
    bool is_gnu;
    bool binds_itself;   /* as the program has told it to */
    bool has_our_places; /* from a place list that came with the launch */
} Runtime;

int count_runtimes(void);
const Runtime *runtime_at(const void *address);
const Runtime *preloaded_runtime(void); /* NULL unless it is ours, and has started */
const Runtime *add_runtime(const void *address); /* NULL if the address is in no runtime */
bool is_starting_nested_team(const Runtime *runtime); /* whose threads libgomp ends with their region */
int size_of_starting_team(const Runtime *libgomp);
int count_of_thread(const Runtime *libgomp);
void set_count_of_thread(const Runtime *libgomp, int count);
void note_new_thread(const Runtime *runtime);
void restart_runtimes_in_fork(void);
