/* The preloaded library's locks and its look at executables, for _locks.pyx and _linux.pyx. Python thus agrees with
 * the library on both. Elsewhere than on Linux nothing can be locked or preloaded. */
#ifdef __linux__
#include "_native/kernel.c"
#include "_native/locks.c"
#include "_native/executables.c"
#else
#include "_native/mask.h"
typedef struct Lock Lock;
typedef enum { PINS, CLAIMS, WAITS } LockKind;
enum { PID_BITS, TAG_BITS };
enum { IS_STATIC = 1, HAS_OTHER_ARCHITECTURE, HAS_OTHER_LIBC };
#define prepare_locks(space) ((void)0)
#define can_lock() 0
#define holder_of(pid) 0
#define lock_cpus(kind, holder, cpus) NULL
#define lock_number(number) NULL
#define release_lock(lock) ((void)0)
#define list_locks(kind, visit, context) ((void)0)
#define linkage_of(path) 0
#define find_on_path(name, folders, path) NULL
#endif
