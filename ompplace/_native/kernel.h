/* Masks, times, files and memory, straight from the kernel. Nothing here allocates or is a cancellation point. */
#pragma once
#include "common.h"

#include <time.h>

enum { NO_CPU = -1, MOST_CPUS = 8192 }; /* what a kernel can be built for; cpu_set_t stops at 1,024 */
typedef struct {
    cpu_set_t part[MOST_CPUS / CPU_SETSIZE];
} Mask;

bool has_cpu(const Mask *mask, int cpu);
void add_cpu(Mask *mask, int cpu);
int count_cpus(const Mask *mask);
bool have_common_cpu(const Mask *one, const Mask *other);
int next_cpu(const Mask *mask, int after);
bool add_cpus(Mask *mask, const char *list); /* False if the list is empty or damaged. */

/* Thread 0 is the calling one. */
bool read_mask(pid_t thread, Mask *mask);
bool set_mask(pid_t thread, const Mask *mask);
bool has_mask(pid_t thread, const Mask *mask);
bool may_use_all(pid_t thread, const Mask *mask);
int count_own_cpus(void);
bool pin_to(pid_t thread, int cpu);
bool is_pinned_to(pid_t thread, int cpu);
void move_threads(const Mask *from, const Mask *to);
void set_memory_policy(int mode, const Mask *nodes);
pid_t this_thread(void);
pid_t id_of(pthread_t thread); /* without a system call, so not after vfork. 0 if it has ended. */
bool has_usual_class(pid_t thread);
uint64_t number_in_status(const char *label, int base); /* of the calling thread. 0 if it has no such line. */

#define MS INT64_C(1000000) /* Times are in nanoseconds. */
int64_t time_on(clockid_t clock);

enum { FOR_EVER = -1 };
void wait_while_equal(int *word, int value, int64_t time); /* It may also return early. */
void wake_waiter(int *word);
void pause_in_spin(void);

#define STDERR_PATH "/dev/stderr"
int open_file(const char *path, int flags);
ssize_t read_at(int file, void *buffer, size_t size, off_t offset);
void append_to_file(const char *path, const char *text); /* in one write, or not at all */
void close_file(int file);
void *map_memory(size_t size);

/* The bits of Documentation/admin-guide/mm/pagemap.rst. A page that was only read is the shared one of zeros. */
typedef enum { WRITTEN = 56, RESIDENT = 63 } PageState;
size_t count_bytes_not(PageState page_state, const void *start, size_t size); /* by samples, of 8 MB or more */
