/* Keeps the top of glibc's main heap while a job frees it and needs it again. Blocks here are of that heap. */
#pragma once
#include "common.h"

enum { LARGE_BLOCK = 128 << 10 }; /* glibc returns nothing smaller to the kernel. */

/* Its own functions, whatever else has their names. */
typedef struct {
    void *(*malloc)(size_t size);
    void *(*calloc)(size_t count, size_t size);
    void *(*realloc)(void *block, size_t size);
    void *(*aligned_alloc)(size_t alignment, size_t size);
    int (*posix_memalign)(void **block, size_t alignment, size_t size);
    void (*free)(void *block);
} Allocator;
extern Allocator glibc;

extern char *low_water_mark;
extern PER_THREAD int64_t freed_by_thread; /* below the mark, less what it has taken there, and not yet summed */

void sum_heap_use(void);

/* These two run at every malloc and free. */
static inline void note_heap_use(const char *block, size_t size)
{
    if (block < LOAD(low_water_mark) && (freed_by_thread -= (int64_t)size) < -LARGE_BLOCK)
        sum_heap_use();
}

/* True if `free_in_heap` is to free it. */
static inline bool note_heap_release(const char *block, size_t size)
{
    if (block < LOAD(low_water_mark))
        freed_by_thread += (int64_t)size;
    return size >= LARGE_BLOCK || freed_by_thread >= LARGE_BLOCK;
}

void free_in_heap(char *block, size_t size);
void note_freed_mapping_size(size_t size);
void allow_spare_memory(int64_t bytes);
void release_spare_memory(void); /* for good */
void forget_spare_memory_in_fork(void);
