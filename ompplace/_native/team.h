/* Decides which team of this process is pinned, and when. Every other team floats. */
#pragma once
#include "members.h"

/* For the thread that starts a runtime's thread. With a member, it starts `run_member` in place of `body`.
 * `size` is that of the team that it is starting, or 0 if unknown. */
Member *add_member(const Runtime *runtime, bool may_pin, int size, ThreadBody *body, void *argument);
void *run_member(void *member);
void remove_member(void *member);
void identify_member(const Runtime *runtime); /* once that has met the calling thread */
bool is_member(void);
bool has_started_a_team(void); /* the calling thread */

void pin_team_if_free(const Runtime *runtime);
bool has_floating_team(void);
void leave_thread_to_program(pid_t thread); /* The program is about to set its mask. */
void unpin_for_good(void);
void forget_teams_in_fork(void);

/* The rest is for the watcher. */
typedef struct {
    pid_t thread; /* 0 for none */
    bool can_give_way;
} WatchedThread;

enum { MAX_TEAM_THREADS = 2 * MAX_CPUS }; /* each member at an even position, and after it its primary thread */
/* Registers any new members. A thread keeps its position in the list. Gives the length, which never shrinks. */
int list_team_threads(WatchedThread threads[MAX_TEAM_THREADS]);
void note_busy_thread(int position, pid_t thread);
bool has_team_to_watch(void);
bool has_unmanaged_spinning(void);
void review_held_cpus(void); /* gives up those that are claimed or no longer needed, and takes more if need be */
void unpin_earned_team(void);
void unpin_team_on_any_cores(void); /* Its cores were chosen by what was idle then. */
bool pin_team_or_ask_for_load(void); /* True if it needs idle cores, so the load must be measured. */
bool may_have_busy_siblings(void);   /* which slow a small team without making it wait */
void pin_team_avoiding(const Mask *busy);
