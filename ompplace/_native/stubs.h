/* Puts a stub of ours in front of each function of each libgomp. A stub passes the call on to its own copy,
 * unless the calling thread's routes send it to another. */
#pragma once
#include "runtimes.h"

enum { MAX_COPIES = 8 }; /* A runtime with a higher number gets no stubs. */

typedef enum {
    IGNORES_TEAM,   /* It gets no stub: a critical section, for one, is its own copy's in any team. */
    FOLLOWS_TEAM,  /* Most do. */
    ASKS_FOR_TEAM, /* The same, and safe before the copy has started. numpy's OpenBLAS asks at each call. */
    PREVENTS_SHARING,   /* It has state of its own in its copy, such as a device or the default allocator. */
    /* The stubs of the rest go to our interceptor. */
    RUNS_REGION,
    BEGINS_REGION, /* and returns inside it, as before GCC 4.9 */
    ENDS_REGION,
    WAITS_FOR_TEAM,
    CHANGES_SETTING,
    CONCERNS_LEVELS, /* the limit on nested teams, which is one for all threads before GCC 11 */
    ENDS_THREADS,
} Purpose;

/* Byte N, XORed with N, is the copy that serves the calls to copy N. So 0 leaves each with its own. */
typedef uint64_t Routes;
Routes route(int from, int to);
extern const Routes no_routes;
void follow_routes(const Routes *routes); /* in the calling thread */
const Routes *followed_routes(void);

/* On x86-64 and aarch64 any function of libgomp can be called with this type. None has more arguments, or takes
 * or gives a float, and surplus ones do no harm. */
#define WORDS(X) X(a), X(b), X(c), X(d), X(e), X(f), X(g), X(h), X(i), X(j), X(k), X(l), X(m)
#define AS_PARAMETER(name) uintptr_t name
#define AS_ARGUMENT(name) name
typedef uintptr_t Function(WORDS(AS_PARAMETER));

/* These run under the loader's lock, or before main. */
bool install_stubs(const Runtime *libgomp, Function *interceptor); /* False if the copy stays as it is. */
bool has_stubs(const Runtime *runtime);
void note_use_of(const char *name, const Runtime *runtime); /* by a library that is bound to that */
bool uses_any(const Runtime *libgomp, Purpose purpose);      /* Its libraries do. */
bool has_functions_used_by(const Runtime *libgomp, const Runtime *other); /* by the other's libraries */
void forbid_pool_sharing(void); /* Some library's calls may not go through the stubs, or cannot be seen. */
bool is_pool_sharing_forbidden(void);

/* Until this, nearly all of the copy's stubs go to the interceptor. */
void enable_direct_stubs(const Runtime *libgomp);

Purpose purpose_of(const char *name);
const Runtime *runtime_of_stub(const void *address); /* NULL if it is no stub */
void *original_behind(const void *address);          /* likewise */

/* For the interceptor, before it makes any other call. */
typedef struct {
    int function, copy; /* after routing */
    Purpose purpose;
} Call;

Call intercepted_call(void);
Function *original_of(int function, int copy);
