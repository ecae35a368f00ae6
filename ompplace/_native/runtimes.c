/* Keeps the table of the OpenMP runtimes in this process, to which each is added as it starts. In the child of a
 * fork it gives each libgomp an empty thread pool, since that would otherwise wait for ever for the parent's
 * threads. Nothing here walks the loader's list, whose lock a fork may inherit held. */
#include "runtimes.h"
#include "counts.h"
#include "report.h"
#include "state.h"
#include "variables.h"

enum { MAX_CANDIDATES = 64 }; /* Most are tags of the dynamic section, of which there are some 30. */

/* What it takes to restart one copy of libgomp. */
typedef struct {
    size_t thread_data_id;
    unsigned long threads_started;
    int candidate_count;
    struct {
        unsigned long *word, at_fork;
    } candidates[MAX_CANDIDATES];
} Libgomp;

static Runtime runtimes[MAX_RUNTIMES];
static Libgomp copies[MAX_RUNTIMES];
static int runtime_count;
static const Runtime *preload;
/* Where each libgomp keeps this thread's data, once the thread has led a team in it. */
static PER_THREAD char *thread_data[MAX_RUNTIMES];
static PER_THREAD bool has_new_pool; /* in a fork */

int count_runtimes(void)
{
    return LOAD(runtime_count);
}

const Runtime *runtime_numbered(int number)
{
    return &runtimes[number];
}

const Runtime *runtime_at(const void *address)
{
    for (int index = count_runtimes(); index--;)
        if (object_contains(&runtimes[index].object, address))
            return &runtimes[index];
    return NULL;
}

bool is_our_preload(const Object *object)
{
    return is_in_list(state.runtime_preloads, object->path, strlen(object->path));
}

const Runtime *preloaded_runtime(void)
{
    return LOAD(preload);
}

bool is_starting_nested_team(const Runtime *runtime)
{
    return runtime->omp.get_level && runtime->omp.get_level() > 1;
}

/* The primary thread has joined its new team before it starts the members: gomp_team_start in team.c. */
int size_of_starting_team(const Runtime *libgomp)
{
    return libgomp->omp.get_num_threads ? libgomp->omp.get_num_threads() : 0;
}

#define FIND(name) (calls.name = find_symbol(libgomp, "omp_" #name, NULL))

static LibgompCalls find_calls(const Object *libgomp)
{
    LibgompCalls calls;
    FIND(get_level), FIND(get_active_level), FIND(get_num_threads);
    FIND(get_max_threads), FIND(set_num_threads);
    FIND(get_dynamic), FIND(set_dynamic);
    FIND(get_nested), FIND(set_nested);
    FIND(get_max_active_levels), FIND(set_max_active_levels);
    FIND(get_schedule), FIND(set_schedule);
    calls.begin_region = find_symbol(libgomp, "GOMP_parallel_start", NULL);
    calls.end_region = find_symbol(libgomp, "GOMP_parallel_end", NULL);
    return calls;
}

const Runtime *add_runtime(const void *address)
{
    Runtime runtime = {0}, *added = NULL;
    Libgomp copy = {0};
    if (!is_runtime_name(soname_at(address)) || !find_object(address, &runtime.object))
        return NULL;
    /* It must stay loaded from here on, since a fork calls it, and it may run another copy's regions. */
    if (!(runtime.handle = dlopen(runtime.object.path, RTLD_LAZY | RTLD_NOLOAD)))
        return NULL;
    if ((runtime.is_gnu = starts_with(soname_of(&runtime.object), GNU_STEM))) {
        runtime.omp = find_calls(&runtime.object);
#ifdef __GLIBC__
        dlinfo(runtime.handle, RTLD_DI_TLS_MODID, &copy.thread_data_id);
#endif
    }
    lock_state();
    if ((runtime.number = runtime_count) < MAX_RUNTIMES) {
        copies[runtime.number] = copy;
        *(added = &runtimes[runtime.number]) = runtime;
        STORE(runtime_count, runtime.number + 1);
        report_runtime(runtime.object.path);
        if (is_our_preload(&runtime.object))
            STORE(preload, added);
    }
    unlock_state();
    return added;
}

/* A runtime reads the environment as it starts (initialize_env in libgomp's env.c), so at that moment we may too. */
void note_runtime_start(const Runtime *started)
{
    Runtime *runtime = &runtimes[started->number];
    runtime->binds_itself =
        state.is_strict || has_own_places(environ) || is_set_by_program(environ, OMP_PROC_BIND);
    runtime->has_our_places =
        !runtime->binds_itself && is_our_launch(environ) && is_set_by_launch(environ, OMP_PLACES);
    runtime->binds_itself |= !runtime->has_our_places && value_in(environ, OMP_PLACES);
    STORE(runtime->has_started, true);
    debug("%s starts%s", runtime->object.path, runtime->binds_itself ? ", and binds its threads itself" : "");
    if (default_count()) {
        debug("it gets a default count of %d", default_count());
        report_cure(GAVE_DEFAULT_COUNT);
    }
}

void note_cpu_count(const Runtime *libgomp, int count)
{
    runtimes[libgomp->number].cpu_count = count;
}

/* libgomp counts its threads in a private variable, and hardly spins once they outnumber the CPUs: do_spin in
 * config/linux/wait.h. In a fork that count still has the parent's. So the fork notes each variable that could
 * be it. */
static void find_counter_candidates(const Runtime *runtime, Libgomp *copy)
{
    uintptr_t start = runtime->object.data_start;
    unsigned long *word = (void *)(start + -start % sizeof *word);
    copy->candidate_count = 0;
    for (; (uintptr_t)(word + 1) <= runtime->object.data_end && copy->candidate_count < MAX_CANDIDATES; word++)
        if (*word > 1 && *word <= 1 + copy->threads_started) {
            copy->candidates[copy->candidate_count].word = word;
            copy->candidates[copy->candidate_count++].at_fork = *word;
        }
}

/* libgomp raises that count, gomp_managed_threads, just before it starts a team's threads: gomp_team_start in
 * team.c. If just one candidate has grown, that is it. */
static void discount_parents_threads(Libgomp *copy)
{
    int grown = 0, last = 0;
    for (int index = 0; index < copy->candidate_count; index++)
        if (LOAD(*copy->candidates[index].word) > copy->candidates[index].at_fork)
            grown++, last = index;
    if (grown == 1)
        __atomic_fetch_sub(copy->candidates[last].word, copy->candidates[last].at_fork - 1, __ATOMIC_RELAXED);
    debug("libgomp %s the parent's threads", grown == 1 ? "no longer counts" : "still counts");
    STORE(copy->candidate_count, 0);
}

static char *own_thread_data(const Runtime *libgomp)
{
    char *data = NULL;
#ifdef __GLIBC__
    extern void *__tls_get_addr(size_t *module_and_offset) __attribute__((weak));
    if (__tls_get_addr)
        data = __tls_get_addr((size_t[]){copies[libgomp->number].thread_data_id, 0});
#if !defined(__x86_64__) && !defined(__aarch64__)
    /* Some ABIs add TLS_DTV_OFFSET to that address. dlinfo does not, but it clears the message of dlerror. */
    dlinfo(libgomp->handle, RTLD_DI_TLS_DATA, &data);
#endif
#endif
    (void)libgomp;
    return data;
}

/* For the thread that starts it. */
void note_new_thread(const Runtime *runtime)
{
    Libgomp *copy = &copies[runtime->number];
    if (!copy->thread_data_id || !runtime->omp.get_schedule)
        return;
    if (has_new_pool)
        report_cure(RESTARTED_FORK);
    if (!thread_data[runtime->number])
        thread_data[runtime->number] = own_thread_data(runtime);
    __atomic_add_fetch(&copy->threads_started, 1, __ATOMIC_RELAXED);
    if (!LOAD(copy->candidate_count))
        return;
    lock_state();
    if (copy->candidate_count)
        discount_parents_threads(copy);
    unlock_state();
}

/* Under a place list, libgomp pins a thread that is new to it: gomp_init_affinity in gomp_team_start. */
static __attribute__((noinline)) void run_empty_region(const LibgompCalls *omp)
{
    Mask before;
    get_affinity(0, &before);
    omp->begin_region(NULL, NULL, 1);
    omp->end_region();
    if (!has_affinity(0, &before))
        set_affinity(0, &before);
}

/* libgomp's pool hangs off the thread's own data, beside its task, its settings and any loop that it is in. Those
 * must all stay. So a blank copy of that data runs a region of one thread, which leaves an empty pool behind:
 * gomp_get_thread_pool in config/posix/pool.h, or gomp_team_start before GCC 6. Only the words which that has
 * changed are taken over, so no layout is assumed. libgomp then starts threads when the fork first needs a team. */
static void replace_pool(const Runtime *libgomp, char *data)
{
    const ElfW(Phdr) *image = libgomp->object.tls_segment;
    size_t size = image->p_memsz;
    /* It is kept, since the old pool is never freed, and a leak checker must still find a pointer to that. */
    char *old = allocate_permanent(2 * size), *blank = old + size;
    if (!old)
        return;
    memcpy(old, data, size);
    memcpy(blank, (const void *)(libgomp->object.bias + image->p_vaddr), image->p_filesz);
    memcpy(data, blank, size);
    run_empty_region(&libgomp->omp);
    for (size_t at = 0; at < size; at += sizeof(void *)) {
        size_t width = size - at < sizeof(void *) ? size - at : sizeof(void *);
        if (!memcmp(data + at, blank + at, width))
            memcpy(data + at, old + at, width);
    }
    has_new_pool = true;
    debug("%s has an empty pool", libgomp->object.path);
}

/* libomp starts again by itself. In LLVM 14 a place list then crashes it. We know of no upstream report. */
static void remove_places_for_libomp(void)
{
    static const char *const names[] = {BINDING_VARIABLES};
    for (size_t index = 0; index < ARRAY_SIZE(names); index++)
        if (is_set_by_launch(environ, names[index]))
            set_variable(names[index], NULL);
}

/* libgomp's next region would wait for the parent's threads for ever. A team that is at work cannot be mended.
 * This is GCC bug 58378, and holds up to GCC 16. */
void restart_runtimes_in_fork(void)
{
    for (int index = 0; index < runtime_count; index++) {
        Libgomp *copy = &copies[index];
        if (!runtimes[index].is_gnu)
            remove_places_for_libomp();
        if (!copy->threads_started || runtimes[index].omp.get_active_level() > 0)
            continue;
        find_counter_candidates(&runtimes[index], copy);
        if (thread_data[index])
            replace_pool(&runtimes[index], thread_data[index]);
        thread_data[index] = NULL;
    }
}
