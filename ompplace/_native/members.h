/* The threads that the runtimes have started. A member is such a thread. Its primary thread, as OpenMP calls it,
 * is the one that started it, and opens the team's regions. Only a registered member can be pinned. */
#pragma once
#include "kernel.h"
#include "runtimes.h"

typedef enum { FREE_SLOT, STARTING, RUNNING, REGISTERED } MemberStatus;

typedef struct {
    const Runtime *runtime;
    ThreadBody *body;
    void *argument;
    const void *primary; /* NULL once that has ended. libomp then lends the thread to the next primary thread. */
    pid_t primary_thread_id;
    pid_t thread; /* 0 until it runs */
    bool may_pin, is_nested, is_started_by_member;

    /* These are for registered members, under the state's lock. */
    int assigned_cpu, last_cpu;
    bool is_pinned, is_starting_child, is_placed_by_program;
    int64_t busy_time; /* when the watcher last saw it at work, or 0 */
} Member;

extern Member members[MAX_CPUS];
extern PER_THREAD Member *own_record;
const void *own_primary_token(void); /* stands for the calling thread */

Member *new_member(Member description); /* NULL if the table is full */
int count_slots(void);                  /* that have ever been used */
bool has_living_members(void);

bool is_registered(const Member *member);
void note_as_running(Member *member);
bool register_member(Member *member, MemberStatus from); /* False if it has another status. */
bool free_unless_registered(Member *member);
void free_member(Member *member); /* a registered one */
void forget_members_in_fork(void);

#define EACH_MEMBER(member)                                                                                   \
    for (Member *member = members, *end = members + count_slots(); member < end; member++)                    \
        if (is_registered(member))
