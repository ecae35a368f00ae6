/* Knows the runtimes in this process, and makes each libgomp forget its threads in a fork.
 *
 * Every runtime asks for the mask as it starts, and is noticed then. So nothing here walks the loader's list,
 * whose lock a fork may inherit.
 */
#include "worker.h"

enum { MOST_RUNTIMES = 16 };

static Runtime runtimes[MOST_RUNTIMES];
static int runtime_count;
/* Where each libgomp keeps this thread's state, once the thread has led a team in it. */
static PER_THREAD void *pool_state[MOST_RUNTIMES];

/* The settings that a thread keeps in that state. An older copy lacks some. */
typedef struct {
    int (*get_dynamic)(void), (*get_nested)(void), (*get_max_active_levels)(void);
    void (*set_dynamic)(int), (*set_nested)(int), (*set_max_active_levels)(int);
    void (*get_schedule)(int *, int *), (*set_schedule)(int, int);
    uintptr_t (*get_default_allocator)(void);
    void (*set_default_allocator)(uintptr_t);
} Settings;
static Settings settings_of[MOST_RUNTIMES];

EXPORT int ompplace_runtimes_started(void)
{
    return runtime_count;
}

Runtime *runtime_at(const void *code)
{
    for (int index = __atomic_load_n(&runtime_count, __ATOMIC_ACQUIRE); index--;)
        if (contains(&runtimes[index].object, code))
            return &runtimes[index];
    return NULL;
}

#define FIND(table, name) (table).name = dlsym(runtime.handle, "omp_" #name)

/* Returns NULL if the code is no runtime's. */
Runtime *notice_runtime(const void *code)
{
    Runtime runtime = {0}, *known = runtime_at(code);
    Settings settings = {0};
    if (known || !find_object(code, &runtime.object) || !is_runtime_name(soname_of(&runtime.object)))
        return known;
    read_plan();
    /* It must stay loaded from here on, since a fork calls it. */
    if (!plan.is_active || !(runtime.handle = dlopen(runtime.object.path, RTLD_LAZY | RTLD_NOLOAD)))
        return NULL;
    if (has_started_main)
        note_openmp_use();
    runtime.is_gnu = starts_with(soname_of(&runtime.object), GNU_STEM);
    /* Left to itself, libomp finds the topology by moving to each CPU, which would look like pinning. */
    runtime.has_our_places = (plan.pins_threads || family.standing != WITHOUT_PARENT) && is_our_plan(environ)
                             && has_our_places(environ)
                             && (runtime.is_gnu || same(getenv(KMP_TOPOLOGY_METHOD), FLAT_TOPOLOGY));
    FIND(runtime.api, get_level), FIND(runtime.api, get_max_threads), FIND(runtime.api, set_num_threads);
    FIND(settings, get_dynamic), FIND(settings, set_dynamic);
    FIND(settings, get_nested), FIND(settings, set_nested);
    FIND(settings, get_max_active_levels), FIND(settings, set_max_active_levels);
    FIND(settings, get_schedule), FIND(settings, set_schedule);
    FIND(settings, get_default_allocator), FIND(settings, set_default_allocator);
    dlerror();
    pthread_mutex_lock(&places_lock);
    if (runtime_count < MOST_RUNTIMES && runtime.api.get_level) {
        settings_of[runtime_count] = settings;
        *(known = &runtimes[runtime_count]) = runtime;
        __atomic_store_n(&runtime_count, runtime_count + 1, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&places_lock);
    return known;
}

/* For when the calling thread starts a team mate. libomp and libiomp5 see to forks by themselves. */
void note_pool(Runtime *runtime)
{
#ifdef __GLIBC__
    extern void *__tls_get_addr(size_t *module_and_offset) __attribute__((weak));
    size_t module_and_offset[2] = {0, 0};
    void **state = &pool_state[runtime - runtimes];
    if (*state || !runtime->is_gnu || !runtime->object.thread_data
        || dlinfo(runtime->handle, RTLD_DI_TLS_MODID, module_and_offset))
        return;
    /* For a copy that came by dlopen, dlinfo knows the address only once it has been asked for this way. */
    if (__tls_get_addr)
        __tls_get_addr(module_and_offset);
    dlinfo(runtime->handle, RTLD_DI_TLS_DATA, state);
#else
    (void)runtime;
#endif
}

/* libgomp's pool hangs off the thread's own data. With that as it was at the start, the thread is new to
 * libgomp, and no layout is assumed. */
static void start_afresh(const Runtime *runtime, const Settings *calls, char *state)
{
    const ElfW(Phdr) *image = runtime->object.thread_data;
    int threads = runtime->api.get_max_threads(), dynamic = calls->get_dynamic(), nested = calls->get_nested();
    int levels = calls->get_max_active_levels(), schedule, chunk;
    uintptr_t allocator = calls->get_default_allocator ? calls->get_default_allocator() : 0;
    calls->get_schedule(&schedule, &chunk);

    memcpy(state, (const void *)(runtime->object.bias + image->p_vaddr), image->p_filesz);
    memset(state + image->p_filesz, 0, image->p_memsz - image->p_filesz);

    runtime->api.set_num_threads(threads);
    calls->set_dynamic(dynamic);
    calls->set_nested(nested); /* From GCC 11 this also sets the levels, so it comes first. */
    calls->set_max_active_levels(levels);
    calls->set_schedule(schedule, chunk);
    if (calls->set_default_allocator)
        calls->set_default_allocator(allocator);
}

/* For a fork. libgomp's next region would wait for the parent's threads for ever, but a thread that is inside
 * a region still needs its state. libomp starts again by itself, without the places. */
void forget_pools(void)
{
    for (int index = 0; index < runtime_count; index++)
        if (!runtimes[index].is_gnu) {
            withdraw_for_kmp_restart();
            runtimes[index].must_float = family.standing == WITHOUT_PARENT;
        } else if (pool_state[index] && runtimes[index].api.get_level() == 0) {
            start_afresh(&runtimes[index], &settings_of[index], pool_state[index]);
            pool_state[index] = NULL;
        }
}

/* In each libgomp where the calling thread still has `old_count`. Any other is the program's own. */
void replace_count(int old_count, int new_count)
{
    for (const Runtime *runtime = runtimes; runtime < runtimes + runtime_count; runtime++)
        if (runtime->is_gnu && runtime->api.get_level() == 0 && runtime->api.get_max_threads() == old_count)
            runtime->api.set_num_threads(new_count);
}
