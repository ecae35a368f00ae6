/* Pins one team of this process, if no other process has pinned its CPUs. Every other team floats. */
#pragma once
#include "runtimes.h"

typedef struct Member Member;

/* For the thread that starts a runtime's thread. With a member, it starts `run_member` in place of `body`. */
Member *add_member(const Runtime *runtime, void *(*body)(void *), void *argument);
void *run_member(void *member);
void remove_member(void *member);
void settle_member(const Runtime *runtime); /* once that has met the calling thread */
bool is_on_own_seat(void);
bool is_member(void);

void pin_team_if_free(const Runtime *runtime);
bool has_floating_team(void);
void go_home(void);

/* What a pinned thread starts must not inherit its one CPU. The first says whether to call the second. */
bool unpin_for_child(void);
void pin_again(void);
void forget_teams_in_fork(void);
