/* Asks for transparent huge pages for very large temporaries. It runs in malloc and free, for blocks that glibc maps
 * one by one.
 *
 * glibc maps a block above 32 MB afresh each time, and keeping it would cost too much memory. With huge pages it
 * takes a 512th of the faults and no more memory, but only if the job writes to all of it. So a size gets them after
 * a run of its blocks has been seen full, and no more blocks get them at once than were in use then.
 * A buffer of the same size may be meant to stay sparse. It is told from the temporaries by how deep the stack is as
 * it is allocated, which differs between two ways through a library.
 *
 * A virtual machine may return its idle huge pages to its host (mm/page_reporting.c), and after a pause they cost
 * twice as much as small ones. So a job gets them only while its runs between pauses are long enough to pay. */
#include "huge_pages.h"
#include "kernel.h"
#include "report.h"

#include <sys/mman.h>

enum {
    SMALLEST_SIZE = 32 << 20,
    LONG_RUN = 8, /* blocks */
    PAUSE_MS = 1000,
};

typedef struct {
    size_t megabytes;
    int in_use, most_in_use; /* The second is counted only as a full block is freed. */
    int run, last_run;       /* of full blocks, since `most_in_use` last grew */
    int64_t last_use;
    bool is_sparse;
    const void *full_callers[32]; /* where the stack stood for blocks that were later full */
    unsigned caller_count;
} Size;

typedef struct {
    const void *block, *caller;
} LiveBlock;

static Size sizes[64];
static LiveBlock live_blocks[256];
static unsigned next_entry;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Size *entry_for(size_t size)
{
    for (Size *entry = sizes; entry < sizes + ARRAY_SIZE(sizes); entry++)
        if (entry->megabytes == size >> 20)
            return entry;
    Size *oldest = &sizes[next_entry++ % ARRAY_SIZE(sizes)];
    *oldest = (Size){.megabytes = size >> 20};
    return oldest;
}

/* With NULL, a free slot. If there is none, the last one is used again. */
static LiveBlock *slot_of(const void *block)
{
    LiveBlock *slot = live_blocks;
    while (slot->block != block && slot < live_blocks + ARRAY_SIZE(live_blocks) - 1)
        slot++;
    return slot;
}

static bool has_filled_blocks(const Size *entry, const void *caller)
{
    for (size_t index = 0; index < ARRAY_SIZE(entry->full_callers); index++)
        if (entry->full_callers[index] == caller)
            return true;
    return false;
}

void note_new_mapping(void *block, size_t size)
{
    if (size < SMALLEST_SIZE)
        return;
    KEEP_ERRNO;
    pthread_mutex_lock(&lock);
    Size *entry = entry_for(size);
    if (read_clock(CLOCK_MONOTONIC_COARSE) - entry->last_use > PAUSE_MS * MS && entry->run) {
        entry->last_run = entry->run;
        entry->run = 0;
    }
    bool pays = entry->run >= LONG_RUN || entry->last_run >= LONG_RUN;
    const void *caller = __builtin_frame_address(0);
    bool is_safe = ++entry->in_use <= entry->most_in_use && !entry->is_sparse && has_filled_blocks(entry, caller);
    *slot_of(slot_of(block)->block == block ? block : NULL) = (LiveBlock){block, caller};
    pthread_mutex_unlock(&lock);
    /* All of the mapping, or realloc could not move it. The header's first word says how far back that starts. */
    size_t *header = (size_t *)block - 2;
    if (pays && is_safe && !madvise((char *)header - header[0], header[0] + size, MADV_HUGEPAGE))
        report_cure(GAVE_HUGE_PAGES);
}

void note_end_of_mapping(void *block, size_t size)
{
    if (size < SMALLEST_SIZE)
        return;
    KEEP_ERRNO;
    /* The first and the last pages of any block are small ones, so those go on telling. */
    bool was_full = !count_bytes_not_in_state(WRITTEN, block, size);
    pthread_mutex_lock(&lock);
    Size *entry = entry_for(size);
    LiveBlock *slot = slot_of(block);
    if (slot->block == block) {
        if (was_full && !has_filled_blocks(entry, slot->caller))
            entry->full_callers[entry->caller_count++ % ARRAY_SIZE(entry->full_callers)] = slot->caller;
        slot->block = NULL;
    }
    entry->is_sparse |= !was_full;
    entry->last_use = read_clock(CLOCK_MONOTONIC_COARSE);
    entry->run += entry->run < LONG_RUN;
    if (entry->in_use > entry->most_in_use) {
        entry->most_in_use = entry->in_use;
        entry->run = 1;
        entry->last_run = 0;
    }
    entry->in_use -= entry->in_use > 0;
    pthread_mutex_unlock(&lock);
}

void forget_sizes_in_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (next_entry)
        memset(sizes, 0, sizeof sizes);
}
