/* Keeps glibc from returning the top of its main heap to the kernel while a job frees and needs that memory at each
 * step. It runs in free, for large blocks.
 *
 * glibc shrinks its heap down to the highest block in use (systrim in malloc/malloc.c). So of one freed block we
 * hold on to the first bytes, as a guard block, and the free memory below it stays. mallopt's thresholds would do
 * that too, but for every thread's arena and every fork, for good, and with no bound on the sum.
 *
 * The low-water mark is the lowest point to which the heap has shrunk of late. What the guard block can cost is the
 * way from there up to it, all that has since been freed below the mark, and what glibc leaves above any block. */
#include "heap.h"
#include "locks.h"
#include "report.h"
#include "state.h"

enum {
    /* Freeing a much smaller block would only put it into a cache. With its header, this one shifts no alignment. */
    GUARD_SIZE = 4096 - sizeof(size_t),
    MAX_UNTOUCHED = 8 << 20,
    LARGEST_THRESHOLD = 32 << 20, /* DEFAULT_MMAP_THRESHOLD_MAX */
    /* A job's memory changes, so the mark is found again whenever the heap has shrunk by this much in all. */
    FIRST_ROUND = 128 << 20, LONGEST_ROUND = 1 << 30,
};

Allocator glibc;
char *low_water_mark;
PER_THREAD int64_t freed_by_thread;

static int64_t freed_below_mark, allowance, glibcs_margin = 2 * LARGE_BLOCK;
static int64_t returned, round_size = FIRST_ROUND;
static char *guard_block, *lowest_mark;
static bool has_jobs_lock, is_sparse, is_busy;

void allow_spare_memory(int64_t bytes)
{
    allowance = bytes;
}

/* glibc leaves twice its largest freed mapping at the top of the heap: __libc_free. */
void note_freed_mapping_size(size_t size)
{
    if (size <= LARGEST_THRESHOLD && 2 * (int64_t)size > LOAD(glibcs_margin))
        STORE(glibcs_margin, 2 * (int64_t)size);
}

void sum_heap_use(void)
{
    /* Below zero the program has filled older holes, which are no credit against what it frees later. */
    int64_t sum = __atomic_add_fetch(&freed_below_mark, freed_by_thread, __ATOMIC_RELAXED);
    if (sum < 0)
        __atomic_compare_exchange_n(&freed_below_mark, &sum, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    freed_by_thread = 0;
}

static bool may_put_guard_at(const char *block)
{
    int64_t cost = block - low_water_mark + LOAD(freed_below_mark) + LOAD(glibcs_margin);
    return has_jobs_lock && !is_sparse && low_water_mark && block >= low_water_mark && cost <= LOAD(allowance);
}

static void replace_guard_block(char *new_guard)
{
    char *old_guard = __atomic_exchange_n(&guard_block, new_guard, __ATOMIC_ACQ_REL);
    if (old_guard)
        glibc.free(old_guard);
}

/* The bound is for a whole job, so in a pool only one process keeps memory. Each worker of a plan is a job. */
static bool take_jobs_lock(void)
{
    return allowance && lock_number(hash_string(holder_of(getpgrp()), state.launch.cpu_list));
}

/* A lasting block that is hardly written to would take its full size if it came out of the memory that we keep. */
static bool has_sparse_blocks(const char *end)
{
    if (!lowest_mark || low_water_mark < lowest_mark)
        lowest_mark = low_water_mark;
    size_t size = end - lowest_mark;
    return size > MAX_UNTOUCHED && count_bytes_not_in_state(RESIDENT, lowest_mark, size) > MAX_UNTOUCHED + size / 16;
}

static void note_shrinking(char *before, char *after)
{
    if (!low_water_mark || after < low_water_mark) {
        STORE(low_water_mark, after);
        STORE(freed_below_mark, 0);
    }
    if ((returned += before - after) < round_size)
        return;
    returned = 0;
    round_size *= round_size < LONGEST_ROUND ? 2 : 1;
    has_jobs_lock = has_jobs_lock || take_jobs_lock();
    is_sparse = has_jobs_lock && has_sparse_blocks(after);
    replace_guard_block(NULL);
    STORE(low_water_mark, NULL);
}

void free_in_heap(char *block, size_t size)
{
    KEEP_ERRNO;
    sum_heap_use();
    if (__atomic_exchange_n(&is_busy, true, __ATOMIC_ACQUIRE)) {
        glibc.free(block);
        return;
    }
    char *before = sbrk(0), *last_guard = LOAD(guard_block);
    if (last_guard && !may_put_guard_at(last_guard))
        replace_guard_block(last_guard = NULL);
    if (size >= LARGE_BLOCK && block > last_guard && may_put_guard_at(block)) {
        replace_guard_block(glibc.realloc(block, GUARD_SIZE));
        report_cure(KEPT_MEMORY);
    } else {
        glibc.free(block);
    }
    char *after = sbrk(0);
    if (after < before)
        note_shrinking(before, after);
    STORE(is_busy, false);
}

void release_spare_memory(void)
{
    STORE(allowance, 0);
    replace_guard_block(NULL);
}

/* Its guard block goes at its first large free. */
void forget_spare_memory_in_fork(void)
{
    has_jobs_lock = is_busy = false;
}
