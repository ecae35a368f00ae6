/* Which member of the pinned team has which of its places, and whether it is on it. Needs the state's lock. */
#pragma once
#include "members.h"

/* The leader for whose team the process has places is the owner. One of them is its home, and nobody's seat. */
const void *owner_of_places(void); /* NULL if there is none. This needs no lock. */
void seat_team(const void *leader, int leaders_cpu); /* once the process has taken places for it */
void give_up_places(void);
void give_seat(Member *member);
void take_seat_away(Member *member);
void pin(Member *member); /* if it has a seat, and is not to float */
bool has_moved_leader(const Member *member);
bool can_give_way(const Member *member);
void set_pinning(bool pins); /* The members keep their seats meanwhile. */
void leave_alone(Member *member); /* for good, since the program places it */

/* These take the lock themselves, where they need it. */
void go_home(void);
bool is_own_seat(size_t size, const cpu_set_t *cpus);
void unpin_for_child(void); /* What a pinned thread starts must not inherit its one CPU. */
void pin_again(void);
void forget_seats_in_fork(void);
