/* The threads that each libgomp has started for the calling thread, their primary thread. */
#pragma once
#include "stubs.h"

typedef struct PoolThread PoolThread;

/* For a libgomp that starts a thread. Unless a parked one takes the work, it starts `run_pool_thread`. */
bool unpark_thread(const Runtime *libgomp, pthread_t *thread, const pthread_attr_t *attributes, ThreadBody *body,
                void *argument);
PoolThread *add_pool_thread(const Runtime *libgomp, ThreadBody *body, void *argument); /* NULL without memory */
void *run_pool_thread(void *pool_thread);
void end_pool_thread(void *pool_thread); /* also if it could not be started */
int detach_pool_thread(pthread_t thread); /* in place of libgomp's pthread_detach */
bool is_pool_thread(void);

/* A thread that starts past us follows no routes. A profiler may point that slot at itself at any time. */
void note_slot_for_threads(const Runtime *libgomp, void **slot);
bool reports_its_threads(const Runtime *libgomp);

/* Before each outermost region. Gives the routes that all the threads below this one follow. */
const Routes *set_teams_routes(Routes routes);
void prepare_pool(const Runtime *libgomp, unsigned threads, bool is_lent);

void release_pool(const Runtime *libgomp);
void forget_pools_in_fork(void);
