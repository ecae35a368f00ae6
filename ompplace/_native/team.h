/* Pins one team of this process, if it can have cores to itself. Every other team floats. */
#pragma once
#include "kernel.h"
#include "runtimes.h"

typedef struct Member Member;

/* For the thread that starts a runtime's thread. With a member, it starts `run_member` in place of `body`.
 * `size` is that of the team that it is starting, or 0 if unknown. */
Member *add_member(const Runtime *runtime, bool may_pin, int size, void *(*body)(void *), void *argument);
void *run_member(void *member);
void remove_member(void *member);
void settle_member(const Runtime *runtime); /* once that has met the calling thread */
bool is_own_seat(size_t size, const cpu_set_t *cpus);
bool is_member(void);

void pin_team_if_free(const Runtime *runtime);
bool has_floating_team(void);
void go_home(void);

enum { MOST_TEAM_THREADS = 2 * MOST_CPUS }; /* each member, and a leader for each */
/* A thread keeps its position in the list, and a 0 stands for none. Gives the length, which never shrinks. */
int list_threads_that_can_give_way(pid_t threads[MOST_TEAM_THREADS]);
bool has_team_to_watch(void);
bool has_team_that_spins_regardless(void);
void set_pinning(bool pins); /* The members keep their seats meanwhile. */
void unpin_for_good(void);
void review_places(void);      /* gives up those that a claim has taken, or that the team no longer needs */
void drop_roaming_places(void); /* They were chosen by what was idle then. */
bool pin_team_unless_it_roams(void); /* True if it does, and there may be cores for it. */
bool may_have_busy_siblings(void);   /* which slow a roaming team without making it wait */
void pin_team_beside(const Mask *busy);

/* What a pinned thread starts must not inherit its one CPU. */
void unpin_for_child(void);
void pin_again(void);
void forget_teams_in_fork(void);
