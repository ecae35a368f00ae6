/* Masks, times, files and memory, straight from the kernel. Nothing here allocates or is a cancellation point. */
#pragma once
#include "common.h"
#include "mask.h"

#include <time.h>

/* Thread 0 is the calling one. */
bool get_affinity(pid_t thread, Mask *mask);
bool set_affinity(pid_t thread, const Mask *mask);
bool has_affinity(pid_t thread, const Mask *mask);
bool has_all_cpus_of(pid_t thread, const Mask *mask);
int count_own_cpus(void);
bool pin_to(pid_t thread, int cpu);
bool is_pinned_to(pid_t thread, int cpu);
void move_threads(const Mask *from, const Mask *to);
void set_memory_policy(int mode, const Mask *nodes);
pid_t own_thread_id(void);
pid_t thread_id_of(pthread_t thread); /* without a system call, so not after vfork. 0 if it has ended. */
bool has_default_scheduler(pid_t thread);
uint64_t number_in_status(const char *label, int base); /* of the calling thread. 0 if it has no such line. */

#define MS INT64_C(1000000) /* Times are in nanoseconds. */
int64_t read_clock(clockid_t clock);

enum { FOR_EVER = -1 };
void futex_wait(int *word, int value, int64_t time); /* It may also return early. */
void futex_wake(int *word);
void cpu_relax(void);

#define STDERR_PATH "/dev/stderr"
int open_file(const char *path, int flags);
ssize_t read_at(int file, void *buffer, size_t size, off_t offset);
void append_to_file(const char *path, const char *text); /* in one write, or not at all */
void close_file(int file);
void *map_memory(size_t size);

/* The bits of Documentation/admin-guide/mm/pagemap.rst. A page that was only read is the shared one of zeros. */
typedef enum { WRITTEN = 56, RESIDENT = 63 } PageState;
size_t count_bytes_not_in_state(PageState page_state, const void *start, size_t size); /* by samples, of 8 MB or more */
