/* Whether each runtime's idle threads spin, and how to stop them. */
#pragma once
#include "runtimes.h"

typedef enum {
    SPIN_UNKNOWN,   /* The runtime has not started. */
    SPIN_MANAGED,   /* We stop it under heavy crowding. */
    SPIN_NONE,      /* Its idle threads sleep, by the user's choice or its own. */
    SPIN_BY_USER,   /* The user has asked for spinning. */
    SPIN_UNMANAGED, /* We have no safe way to stop it, or none yet. */
} SpinControl;

typedef unsigned long long SpinCount;

SpinControl spin_control_of(const Runtime *runtime);
bool sleeps_by_default(const Runtime *libgomp);
SpinCount spin_count_of(const Runtime *libgomp); /* how often its idle threads look for work before they sleep */
void choose_spin_control(const Runtime *runtime); /* as it starts */
/* What to tell a library that finds a variable unset. `caller` is in that library. */
const char *default_for_spin_variable(const char *name, const void *caller);
void find_spin_count(const Runtime *libgomp); /* as its first thread is registered. It ignores libomp. */
void override_blocktime(const Runtime *libomp); /* Our tool will call the next two. */
void update_blocktime(uint64_t *has_lowered); /* at each barrier, with a word that belongs to the task */
void restore_blocktime(const Runtime *libomp);

void allow_spinning(bool is_allowed);
