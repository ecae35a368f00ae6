/* glibc shrinks its heap down to the highest block in use (systrim in malloc/malloc.c). So of one freed block we
 * hold on to the first bytes, as a stopper, and the free memory below it stays. mallopt's thresholds would do that
 * too, but for every thread's arena and every fork, for good, and with no bound on the sum.
 *
 * The floor is the lowest point to which the heap has shrunk of late. What the stopper can cost is the way from
 * there up to it, all that has since been freed below the floor, and what glibc leaves above any block. */
#include "heap.h"
#include "locks.h"
#include "report.h"
#include "state.h"

enum {
    /* Freeing a much smaller block would only put it into a cache. With its header, this one shifts no alignment. */
    STOPPER_SIZE = 4096 - sizeof(size_t),
    MOST_UNTOUCHED = 8 << 20,
    LARGEST_THRESHOLD = 32 << 20, /* DEFAULT_MMAP_THRESHOLD_MAX */
    /* A job's memory changes, so the floor is found again whenever the heap has shrunk by this much in all. */
    FIRST_ROUND = 128 << 20, LONGEST_ROUND = 1 << 30,
};

Allocator glibc;
char *heap_floor;
PER_THREAD int64_t freed_by_thread;

static int64_t freed_below_floor, allowance, glibcs_margin = 2 * LARGE_BLOCK;
static int64_t returned, round_size = FIRST_ROUND;
static char *stopper, *lowest_floor;
static bool has_turn, is_sparse, is_busy;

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
    int64_t sum = __atomic_add_fetch(&freed_below_floor, freed_by_thread, __ATOMIC_RELAXED);
    if (sum < 0)
        __atomic_compare_exchange_n(&freed_below_floor, &sum, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    freed_by_thread = 0;
}

static bool may_stop_at(const char *block)
{
    int64_t cost = block - heap_floor + LOAD(freed_below_floor) + LOAD(glibcs_margin);
    return has_turn && !is_sparse && heap_floor && block >= heap_floor && cost <= LOAD(allowance);
}

static void replace_stopper(char *new_stopper)
{
    char *old_stopper = __atomic_exchange_n(&stopper, new_stopper, __ATOMIC_ACQ_REL);
    if (old_stopper)
        glibc.free(old_stopper);
}

/* The bound is for a whole job, so in a pool only one process keeps memory. Each worker of a plan is a job. */
static bool take_turn(void)
{
    return allowance && lock_number(hash_of(holder_of(getpgrp()), state.launch.cpu_list));
}

/* A lasting block that is hardly written to would take its full size if it came out of the memory that we keep. */
static bool has_sparse_blocks(const char *end)
{
    if (!lowest_floor || heap_floor < lowest_floor)
        lowest_floor = heap_floor;
    size_t size = end - lowest_floor;
    return size > MOST_UNTOUCHED && count_bytes_not(RESIDENT, lowest_floor, size) > MOST_UNTOUCHED + size / 16;
}

static void note_shrinking(char *before, char *after)
{
    if (!heap_floor || after < heap_floor) {
        STORE(heap_floor, after);
        STORE(freed_below_floor, 0);
    }
    if ((returned += before - after) < round_size)
        return;
    returned = 0;
    round_size *= round_size < LONGEST_ROUND ? 2 : 1;
    has_turn = has_turn || take_turn();
    is_sparse = has_turn && has_sparse_blocks(after);
    replace_stopper(NULL);
    STORE(heap_floor, NULL);
}

void free_in_heap(char *block, size_t size)
{
    KEEP_ERRNO;
    sum_heap_use();
    if (__atomic_exchange_n(&is_busy, true, __ATOMIC_ACQUIRE)) {
        glibc.free(block);
        return;
    }
    char *before = sbrk(0), *last_stopper = LOAD(stopper);
    if (last_stopper && !may_stop_at(last_stopper))
        replace_stopper(last_stopper = NULL);
    if (size >= LARGE_BLOCK && block > last_stopper && may_stop_at(block)) {
        replace_stopper(glibc.realloc(block, STOPPER_SIZE));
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
    replace_stopper(NULL);
}

/* Its stopper goes at its first large free. */
void forget_spare_memory_in_fork(void)
{
    has_turn = is_busy = false;
}
