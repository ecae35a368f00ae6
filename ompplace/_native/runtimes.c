/* Nothing here walks the loader's list, whose lock a fork may inherit. */
#include "runtimes.h"
#include "counts.h"
#include "state.h"
#include "variables.h"

enum { MOST_SUSPECTS = 64 }; /* Most are tags of the dynamic section, of which there are some 30. */

/* What it takes to restart one copy of libgomp. An older copy lacks some of the calls. */
typedef struct {
    int (*get_level)(void), (*get_max_threads)(void), (*get_dynamic)(void), (*get_nested)(void);
    int (*get_max_active_levels)(void), (*get_num_threads)(void);
    void (*set_num_threads)(int), (*set_dynamic)(int), (*set_nested)(int), (*set_max_active_levels)(int);
    void (*get_schedule)(int *, int *), (*set_schedule)(int, int);
    uintptr_t (*get_default_allocator)(void);
    void (*set_default_allocator)(uintptr_t);
    size_t thread_data_id;

    unsigned long threads_started;
    int suspect_count;
    struct {
        unsigned long *word, at_fork;
    } suspects[MOST_SUSPECTS];
} Libgomp;

static Runtime runtimes[MOST_RUNTIMES];
static Libgomp copies[MOST_RUNTIMES];
static int runtime_count;
static const Runtime *preload;
/* Where each libgomp keeps this thread's data, once the thread has led a team in it. */
static PER_THREAD char *thread_data[MOST_RUNTIMES];

int count_runtimes(void)
{
    return LOAD(runtime_count);
}

const Runtime *runtime_at(const void *address)
{
    for (int index = count_runtimes(); index--;)
        if (contains(&runtimes[index].object, address))
            return &runtimes[index];
    return NULL;
}

const Runtime *preloaded_runtime(void)
{
    return LOAD(preload);
}

bool is_starting_nested_team(const Runtime *runtime)
{
    return runtime->is_gnu && copies[runtime->number].get_level && copies[runtime->number].get_level() > 1;
}

/* The leader has joined its new team before it starts the members. */
int size_of_starting_team(const Runtime *libgomp)
{
    return copies[libgomp->number].get_num_threads ? copies[libgomp->number].get_num_threads() : 0;
}

int count_of_thread(const Runtime *libgomp)
{
    return copies[libgomp->number].get_max_threads();
}

void set_count_of_thread(const Runtime *libgomp, int count)
{
    copies[libgomp->number].set_num_threads(count);
}

#define FIND(name) (copy.name = dlsym(handle, "omp_" #name))

static Libgomp find_calls(void *handle)
{
    Libgomp copy = {0};
    FIND(get_level), FIND(get_num_threads);
    FIND(get_max_threads), FIND(set_num_threads);
    FIND(get_dynamic), FIND(set_dynamic);
    FIND(get_nested), FIND(set_nested);
    FIND(get_max_active_levels), FIND(set_max_active_levels);
    FIND(get_schedule), FIND(set_schedule);
    FIND(get_default_allocator), FIND(set_default_allocator);
#ifdef __GLIBC__
    dlinfo(handle, RTLD_DI_TLS_MODID, &copy.thread_data_id);
#endif
    dlerror();
    return copy;
}

/* A runtime reads the environment as it starts, so at that moment we may too. */
const Runtime *add_runtime(const void *address)
{
    Runtime runtime = {0}, *added = NULL;
    if (!find_object(address, &runtime.object) || !is_runtime_name(soname_of(&runtime.object)))
        return NULL;
    /* It must stay loaded from here on, since a fork calls it. */
    if (!(runtime.handle = dlopen(runtime.object.path, RTLD_LAZY | RTLD_NOLOAD)))
        return NULL;
    runtime.is_gnu = starts_with(soname_of(&runtime.object), GNU_STEM);
    runtime.binds_itself =
        state.is_strict || has_own_places(environ) || is_programs_own(environ, OMP_PROC_BIND);
    runtime.has_our_places =
        !runtime.binds_itself && is_our_launch(environ) && is_as_given(environ, OMP_PLACES);
    runtime.binds_itself |= !runtime.has_our_places && value_in(environ, OMP_PLACES);
    Libgomp copy = runtime.is_gnu ? find_calls(runtime.handle) : (Libgomp){0};
    lock_state();
    if ((runtime.number = runtime_count) < MOST_RUNTIMES) {
        copies[runtime.number] = copy;
        *(added = &runtimes[runtime.number]) = runtime;
        STORE(runtime_count, runtime.number + 1);
        if (listed(state.runtime_preloads, runtime.object.path, strlen(runtime.object.path)))
            STORE(preload, added);
    }
    unlock_state();
    debug("%s starts%s", runtime.object.path, runtime.binds_itself ? ", and binds its threads itself" : "");
    if (default_count())
        debug("it gets a default count of %d", default_count());
    return added;
}

/* libgomp counts its threads in a private variable, and hardly spins once they outnumber the CPUs. In a fork
 * that count still has the parent's. So the fork notes each variable that could be it. */
static void note_suspects(const Runtime *runtime, Libgomp *copy)
{
    uintptr_t start = runtime->object.data_start;
    unsigned long *word = (void *)(start + -start % sizeof *word);
    copy->suspect_count = 0;
    for (; (uintptr_t)(word + 1) <= runtime->object.data_end && copy->suspect_count < MOST_SUSPECTS; word++)
        if (*word > 1 && *word <= 1 + copy->threads_started) {
            copy->suspects[copy->suspect_count].word = word;
            copy->suspects[copy->suspect_count++].at_fork = *word;
        }
}

/* libgomp raises its count just before it starts a team. If just one suspect has grown, that is it. */
static void discount_parents_threads(Libgomp *copy)
{
    int grown = 0, last = 0;
    for (int index = 0; index < copy->suspect_count; index++)
        if (LOAD(*copy->suspects[index].word) > copy->suspects[index].at_fork)
            grown++, last = index;
    if (grown == 1)
        __atomic_fetch_sub(copy->suspects[last].word, copy->suspects[last].at_fork - 1, __ATOMIC_RELAXED);
    debug("libgomp %s the parent's threads", grown == 1 ? "no longer counts" : "still counts");
    copy->suspect_count = 0;
}

/* For the thread that starts it. */
void note_new_thread(const Runtime *runtime)
{
    Libgomp *copy = &copies[runtime->number];
    if (!copy->thread_data_id || !copy->get_schedule)
        return;
#ifdef __GLIBC__
    /* For a copy that came by dlopen, dlinfo knows the address only once it has been asked for this way. */
    extern void *__tls_get_addr(size_t *module_and_offset) __attribute__((weak));
    if (!thread_data[runtime->number]) {
        if (__tls_get_addr)
            __tls_get_addr((size_t[]){copy->thread_data_id, 0});
        dlinfo(runtime->handle, RTLD_DI_TLS_DATA, &thread_data[runtime->number]);
    }
#endif
    lock_state();
    copy->threads_started++;
    if (copy->suspect_count)
        discount_parents_threads(copy);
    unlock_state();
}

/* libgomp's pool hangs off the thread's own data. With that as it was at the start, the thread is new to
 * libgomp, and no layout is assumed. */
static void forget_pool(const Runtime *runtime, const Libgomp *copy, char *data)
{
    const ElfW(Phdr) *image = runtime->object.thread_data;
    int threads = copy->get_max_threads(), dynamic = copy->get_dynamic(), nested = copy->get_nested();
    int levels = copy->get_max_active_levels(), schedule, chunk;
    uintptr_t allocator = copy->get_default_allocator ? copy->get_default_allocator() : 0;
    copy->get_schedule(&schedule, &chunk);

    /* The old pool is never freed, and a leak checker must still find a pointer to it. */
    void *old_data = lasting_memory(image->p_memsz);
    if (old_data)
        memcpy(old_data, data, image->p_memsz);
    memcpy(data, (const void *)(runtime->object.bias + image->p_vaddr), image->p_filesz);
    memset(data + image->p_filesz, 0, image->p_memsz - image->p_filesz);

    copy->set_num_threads(threads);
    copy->set_dynamic(dynamic);
    copy->set_nested(nested); /* From GCC 11 this also sets the levels, so it comes first. */
    copy->set_max_active_levels(levels);
    copy->set_schedule(schedule, chunk);
    if (copy->set_default_allocator)
        copy->set_default_allocator(allocator);
    debug("%s starts afresh, with a count of %d", runtime->object.path, threads);
}

/* libomp starts again by itself. In LLVM 14 a place list then crashes it, and KMP_INIT_AT_FORK makes it
 * register its handlers twice, so that the next fork hangs. */
static void withdraw_from_libomp(void)
{
    static const char *const names[] = {KMP_INIT_AT_FORK, BINDING_VARIABLES};
    for (size_t index = 0; index < COUNT(names); index++)
        if (is_as_given(environ, names[index]))
            set_own_variable(names[index], NULL);
}

/* libgomp's next region would wait for the parent's threads for ever. A thread that is inside a region still
 * needs its data. */
void restart_runtimes_in_fork(void)
{
    for (int index = 0; index < runtime_count; index++) {
        Libgomp *copy = &copies[index];
        if (!runtimes[index].is_gnu)
            withdraw_from_libomp();
        if (!copy->threads_started || copy->get_level() > 0)
            continue;
        note_suspects(&runtimes[index], copy);
        if (thread_data[index])
            forget_pool(&runtimes[index], copy, thread_data[index]);
        thread_data[index] = NULL;
    }
}
