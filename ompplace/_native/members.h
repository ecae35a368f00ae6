/* The threads that the runtimes have started. A member is such a thread, and its leader is the one that started it.
 * A member comes and goes without a lock or a system call, until it is enrolled. Only then can it be pinned. */
#pragma once
#include "kernel.h"
#include "runtimes.h"

typedef enum { FREE_SLOT, STARTING, RUNNING, ENROLLED } Standing;

typedef struct {
    const Runtime *runtime;
    ThreadBody *body;
    void *argument;
    const void *leader; /* NULL once that has ended. libomp then lends the thread to the next leader. */
    pid_t leaders_thread;
    pid_t thread; /* 0 until it has settled */
    bool may_pin, is_nested, has_member_for_leader;

    /* These are for enrolled members, under the state's lock. */
    int seat, last_cpu;
    bool is_pinned, is_starting_child, is_programs;
    int64_t busy_time; /* when the watcher last saw it at work, or 0 */
} Member;

extern Member members[MOST_CPUS];
extern PER_THREAD Member *own_record;
const void *this_leader(void); /* stands for the calling thread */

Member *new_member(Member description); /* NULL if the table is full */
int count_slots(void);                  /* that have ever been used */
bool has_living_members(void);

bool is_enrolled(const Member *member);
void note_as_running(Member *member);
bool enrol(Member *member, Standing from); /* False if it has another standing. */
bool leave_unless_enrolled(Member *member);
void leave(Member *member); /* an enrolled one */
void forget_members_in_fork(void);

#define EACH_MEMBER(member)                                                                                   \
    for (Member *member = members, *end = members + count_slots(); member < end; member++)                    \
        if (is_enrolled(member))
