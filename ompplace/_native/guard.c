/* Stops a program before it computes with its OpenMP calls split between our preload and another runtime.
 *
 * The preload was proved safe for the files in reach at the launch. Any other file is checked here, when it
 * opens its first region, so a library that is loaded and never used stops nothing.
 */
#include "common.h"

#pragma weak ompplace_runtimes_started

enum { SPLIT_STATUS = 125, MOST_CHECKED = 2048 };

static Object runtime, this_library;
static bool is_on;
static pid_t first_pid;
static Object checked[MOST_CHECKED];
static const Object *last_seen = checked;
static int checked_count, runtimes_seen;

typedef struct {
    const char *missing;  /* a symbol that goes to another runtime */
    bool uses_preload;    /* for something that depends on which team is running */
    bool opens_regions;   /* through this library, so it can be checked then */
} Calls;

void start_guard(const void *inside_runtime)
{
    first_pid = getpid();
    is_on = find_object(inside_runtime, &runtime) && find_object(&is_on, &this_library)
            && listed(getenv(PRELOAD), runtime.path, strlen(runtime.path));
}

static bool goes_to_preload(const Object *object, const Reference *reference, const char *version)
{
    const void *target = *reference->slot;
    bool is_unbound = contains(object, target) && !reference->is_own;
    if (is_unbound || contains(&this_library, target)) {
#ifdef __GLIBC__
        target = version ? dlvsym(RTLD_NEXT, reference->name, version) : dlsym(RTLD_NEXT, reference->name);
#else
        (void)version;
        target = dlsym(RTLD_NEXT, reference->name);
#endif
        dlerror();
    }
    return contains(&runtime, target);
}

/* Own symbols matter only in code that has a runtime linked into it. */
static Calls calls_of(const Object *object, bool with_own)
{
    References walk = references_of(object, with_own);
    Calls calls = {0};
    Reference reference;
    while (next_reference(&walk, &reference)) {
        const char *name = reference.name;
        bool is_compilers = starts_with(name, "GOMP_") || starts_with(name, "__kmpc_");
        bool is_stateless = starts_with(name, "omp_get_wt") || starts_with(name, "omp_get_num_procs");
        if (!is_compilers && (is_stateless || !starts_with(name, "omp_")))
            continue;
        const char *version = runtime_version(object, &reference);
        calls.opens_regions |= starts_with(name, "GOMP_parallel");
        if (goes_to_preload(object, &reference, version))
            calls.uses_preload = true;
        else if ((is_compilers || version) && !reference.is_weak) /* A program may have an omp_ of its own. */
            calls.missing = name;
    }
    return calls;
}

static void stop_if_split(const Object *object, const Calls *calls)
{
    char message[3000];
    if (!calls->missing || !calls->uses_preload)
        return;
    int size = snprintf(message, sizeof message,
                        "ompplace: error: %.1000s was loaded after the launch and needs %.100s, which the "
                        "preloaded %.1000s lacks, so it would compute wrong numbers; run it again with "
                        "--runtime none\n",
                        object->path, calls->missing, runtime.path);
    for (int at = 0; at < size - 1; at++)
        message[at] = (unsigned char)message[at] < ' ' || message[at] == 0x7f ? '?' : message[at];
    while (write(STDERR_FILENO, message, size) < 0 && errno == EINTR)
        ;
    _exit(SPLIT_STATUS);
}

typedef struct {
    Object objects[MOST_CHECKED];
    size_t count;
} Loaded;

static int note_object(struct dl_phdr_info *listing, size_t size, void *data)
{
    Loaded *loaded = data;
    (void)size;
    loaded->objects[loaded->count++] = object_from(listing);
    return loaded->count == MOST_CHECKED;
}

/* For when a second runtime has started: checks the code that opens no region through this library. */
void guard_loaded_code(void)
{
    /* A fork may have inherited the lock of the loader's list. And dlsym must not be called under it. */
    Loaded *loaded = is_on && getpid() == first_pid ? calloc(1, sizeof *loaded) : NULL;
    if (!loaded)
        return;
    dl_iterate_phdr(note_object, loaded);
    for (Object *object = loaded->objects; object < loaded->objects + loaded->count; object++) {
        /* The handle keeps another thread from unloading it meanwhile. */
        void *handle = *object->path ? dlopen(object->path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!handle)
            continue;
        Calls calls = is_runtime_name(soname_of(object)) ? (Calls){0} : calls_of(object, false);
        if (!calls.opens_regions)
            stop_if_split(object, &calls);
        dlclose(handle);
    }
    dlerror();
    free(loaded);
}

static __attribute__((noinline)) void check_new_caller(const void *code)
{
    for (const Object *known = checked; known < checked + checked_count; known++)
        if (contains(known, code)) {
            last_seen = known;
            return;
        }
    int saved = errno;
    Object object = {.start = (uintptr_t)code, .end = (uintptr_t)code + 1}; /* as for code made at run time */
    if (find_object(code, &object) && !is_runtime_name(soname_of(&object))) {
        Calls calls = calls_of(&object, !needs_a_runtime(&object));
        stop_if_split(&object, &calls);
    }
    int at = checked_count;
    if (at < MOST_CHECKED && __sync_bool_compare_and_swap(&checked_count, at, at + 1)) {
        checked[at].start = object.start;
        __atomic_store_n(&checked[at].end, object.end, __ATOMIC_RELEASE);
    }
    errno = saved;
}

void guard_caller(const void *code)
{
    if (!is_on)
        return;
    if (!contains(last_seen, code))
        check_new_caller(code);
    int started = ompplace_runtimes_started ? ompplace_runtimes_started() : 0;
    if (started > 1 && started != runtimes_seen) {
        runtimes_seen = started;
        guard_loaded_code();
    }
}
