/* The preloaded library's locks, for _locks.pyx. Elsewhere than on Linux nothing can be locked. */
#ifdef __linux__
#include "_native/kernel.c"
#include "_native/locks.c"
#else
typedef struct Lock Lock;
typedef int Mask;
typedef enum { PINS, CLAIMS, WAITS } Kind;
enum { PID_BITS, TAG_BITS };
#define add_cpus(mask, text) 0
#define prepare_locks(space) ((void)0)
#define can_lock() 0
#define holder_of(pid) 0
#define lock_cpus(kind, holder, cpus) NULL
#define lock_number(number) NULL
#define unlock(lock) ((void)0)
#define list_locks(kind, visit, context) ((void)0)
#endif
