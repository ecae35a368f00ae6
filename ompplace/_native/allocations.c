/* glibc returns large freed blocks to the kernel, so a job that makes the same temporaries at each step faults them
 * in at each step. Once a process has loaded OpenMP or BLAS code, its calls of malloc and free pass through here on
 * their way to glibc, and heap.c and huge_pages.c end those faults. Every block is still glibc's own, so a library
 * that we miss may free it. In any other process nothing is redirected. */
#include "allocations.h"
#include "consumers.h"
#include "heap.h"
#include "huge_pages.h"
#include "next.h"
#include "protection.h"
#include "runtimes.h"
#include "state.h"
#include "activation.h"
#include "variables.h"

#ifdef __GLIBC__
#include <gnu/libc-version.h>
#include <malloc.h>

DECLARE_NEXT(mallopt)

static bool has_own_settings, is_redirecting, is_past_libraries;

/* The word before a block has its size and these flags: struct malloc_chunk in malloc/malloc.c, glibc 2.3 on. */
enum { IS_MAPPED = 2, IS_IN_THREADS_ARENA = 4, FLAGS = 7 };

static size_t header_of(const void *block)
{
    return ((const size_t *)block)[-1];
}

static bool is_active(void)
{
    return !LOAD(has_own_settings) && !LOAD(state.is_sandboxed);
}

static inline void *note_allocation(void *block)
{
    size_t header = block ? header_of(block) : IS_IN_THREADS_ARENA;
    if (!(header & (IS_MAPPED | IS_IN_THREADS_ARENA)))
        note_heap_use(block, header & ~FLAGS);
    else if (header & IS_MAPPED && is_active())
        note_new_mapping(block, header & ~FLAGS);
    return block;
}

static void *watched_malloc(size_t size)
{
    return note_allocation(glibc.malloc(size));
}

static void *watched_calloc(size_t count, size_t size)
{
    return note_allocation(glibc.calloc(count, size));
}

static void *watched_aligned_alloc(size_t alignment, size_t size)
{
    return note_allocation(glibc.aligned_alloc(alignment, size));
}

static int watched_posix_memalign(void **block, size_t alignment, size_t size)
{
    int error = glibc.posix_memalign(block, alignment, size);
    if (!error)
        note_allocation(*block);
    return error;
}

static void *watched_realloc(void *block, size_t size)
{
    if (block && !(header_of(block) & (IS_MAPPED | IS_IN_THREADS_ARENA)))
        note_heap_release(block, header_of(block) & ~FLAGS);
    void *result = glibc.realloc(block, size);
    return result && header_of(result) & IS_MAPPED ? result : note_allocation(result);
}

static void watched_free(void *block)
{
    size_t header = block ? header_of(block) : IS_IN_THREADS_ARENA, size = header & ~FLAGS;
    if (header & IS_MAPPED && is_active()) {
        note_freed_mapping_size(size);
        note_end_of_mapping(block, size);
    } else if (!(header & (IS_MAPPED | IS_IN_THREADS_ARENA)) && note_heap_release(block, size) && is_active()) {
        free_in_heap(block, size);
        return;
    }
    glibc.free(block);
}

#define REDIRECTION(function) {#function, (void **)&glibc.function, watched_##function}
static const struct {
    const char *name;
    void **original, *replacement;
} redirections[] = {
    REDIRECTION(malloc),        REDIRECTION(calloc),         REDIRECTION(realloc),
    REDIRECTION(aligned_alloc), REDIRECTION(posix_memalign), REDIRECTION(free),
};

/* Only a call that reaches glibc, so another allocator or a profiler is left alone. A call that is not bound yet
 * goes to the global function only in what the program `started_with`, since dlopen has RTLD_DEEPBIND. */
static void *replacement_for(const Object *object, const Reference *reference, bool started_with)
{
    void *target = *reference->slot;
    bool is_unbound = started_with && !reference->is_own && object_contains(object, target);
    for (size_t index = 0; index < ARRAY_SIZE(redirections); index++) {
        void *original = *redirections[index].original;
        bool is_candidate = (target == original || is_unbound)
                            && strings_equal(reference->name, redirections[index].name);
        if (is_candidate && (!is_unbound || find_global(reference->name, NULL) == original))
            return redirections[index].replacement;
    }
    return NULL;
}

static void redirect_calls(const Object *object, bool started_with)
{
    Pages pages = {0};
    Reference reference;
    bool is_writable = false;
    if (object->path == state.library || object_contains(object, glibc.malloc))
        return;
    for (References walk = references_of(object, !*object->path); next_reference(&walk, &reference);) {
        void *replacement = replacement_for(object, &reference, started_with);
        if (!replacement || !is_in_data(object, reference.slot))
            continue;
        if (!is_writable && !(is_writable = make_relro_writable(object, &pages)))
            return;
        *reference.slot = replacement;
    }
    restore_protection(&pages);
}

static bool has_settings_in_variables(void)
{
    static const char *const tunable_names[] = {MALLOC_TUNABLES};
    const char *tunables = value_in(environ, GLIBC_TUNABLES);
    for (size_t index = 0; tunables && index < ARRAY_SIZE(tunable_names); index++)
        if (strstr(tunables, tunable_names[index]))
            return true;
    for (StringList entry = environ; entry && *entry; entry++)
        if (starts_with(*entry, MALLOC_PREFIX))
            return true;
    return false;
}

/* A program that is not position-independent stands in for a function whose address it takes, without defining it. */
static bool has_other_allocator(const Object *libc)
{
    Object owner;
    return !find_object(find_global("malloc", NULL), &owner)
           || (owner.start != libc->start && find_symbol(&owner, "malloc", NULL));
}

/* valgrind takes over glibc's functions where they stand, and its blocks have no header. */
static bool has_glibcs_blocks(const Object *libc)
{
    enum { SIZE = 2001, ROUNDED = 2008 }; /* too large for the caches, so it leaves the heap as it was */
    size_t (*usable_size)(void *) = find_symbol(libc, "malloc_usable_size", NULL);
    void *block = glibc.malloc(SIZE);
    bool result = block && usable_size(block) == ROUNDED;
    glibc.free(block);
    return result;
}

static bool start_redirecting(bool is_before_main)
{
    Object object;
    int megabytes = number_in(launch_fields(), SPARE_MEMORY_FIELD);
    if (megabytes == NO_NUMBER || !is_active() || has_settings_in_variables()
        || !find_object(gnu_get_libc_version(), &object) || has_other_allocator(&object))
        return false;
    for (size_t index = 0; index < ARRAY_SIZE(redirections); index++)
        if (!(*redirections[index].original = find_symbol(&object, redirections[index].name, NULL)))
            return false;
    if (!has_glibcs_blocks(&object))
        return false;
    megabytes = has_described_limits() ? megabytes : 0;
    allow_spare_memory((int64_t)megabytes << 20);
    debug("does numeric work, and may keep %d MB that it has freed", megabytes);
    for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next)
        if (map->l_ld && find_object(map->l_ld, &object))
            redirect_calls(&object, is_before_main || !*object.path);
    return true;
}

/* A preload is the last library to start, and then comes the program. */
static __attribute__((constructor)) void note_end_of_libraries(void)
{
    is_past_libraries = true;
}

static bool is_matrix_product(const char *name)
{
    return strstr(name, "dgemm");
}

void watch_allocations_of(const Object *object)
{
    static bool has_decided;
    if (is_redirecting && is_active()) {
        redirect_calls(object, false);
    } else if (!has_decided && (count_runtimes() || needed_runtime(object) || imports_any(object, is_matrix_product))) {
        has_decided = true;
        is_redirecting = start_redirecting(!is_past_libraries || !*object->path);
    }
}

EXPORT int mallopt(int parameter, int value)
{
    STORE(has_own_settings, true);
    release_spare_memory();
    return NEXT(mallopt)(parameter, value);
}
#else
void watch_allocations_of(const Object *object)
{
    (void)object;
}
#endif
