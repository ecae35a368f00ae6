/* The preload was proved safe for the files in reach at the launch. Any other file is checked here, when it
 * opens its first region, so a library that is loaded and never used stops nothing.
 * No dlsym or dlopen is called, since the constructor that holds their lock may be waiting for this thread. */
#include "guard.h"
#include "state.h"

enum { SPLIT_STATUS = 125, MOST_CHECKED = 2048 };

typedef struct {
    uintptr_t start, end; /* `end` is 0 in a free slot. */
    uint64_t path_hash;
} Checked;

typedef struct {
    const char *missing; /* a symbol that goes to another runtime */
    bool uses_preload;   /* for something that depends on which team is running */
    bool opens_regions;  /* through the regions library, so it can be checked then */
} Calls;

static Checked checked[MOST_CHECKED];
static int slots_used, runtimes_seen = 1, closing;

/* A call that is not bound yet, or is bound to a profiler's wrapper or to ours, ends in the first runtime that
 * has the symbol. */
static bool goes_to_preload(const Object *object, const Reference *reference, const char *version)
{
    const void *target = *reference->slot;
    const Runtime *preload = preloaded_runtime(), *definer = runtime_at(target);
    if (reference->is_own && contains(object, target))
        return false;
    return definer ? definer == preload : defines(&preload->object, reference->name, version);
}

/* Own symbols matter only in code that has a runtime linked into it. */
static Calls calls_of(const Object *object, bool with_own)
{
    Calls calls = {0};
    Reference reference;
    for (References walk = references_of(object, with_own); next_reference(&walk, &reference);) {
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

static __attribute__((noinline)) void stop(const Object *object, const char *missing)
{
    char message[3000];
    snprintf(
        message, sizeof message,
        "ompplace: error: %.1000s was loaded after the launch and needs %.100s, which the preloaded %.1000s "
        "lacks, so it would compute wrong numbers; run it again with --runtime none",
        object->path, missing, preloaded_runtime()->object.path);
    make_printable(message);
    debug("stops the program, since %s needs %s", object->path, missing);
    write_text(STDERR_FILENO, strcat(message, "\n"));
    _exit(SPLIT_STATUS);
}

static int check_listed(struct dl_phdr_info *listing, size_t size, void *unused)
{
    Object object = object_from(listing);
    bool is_library = *object.path && object.dynamic && !is_runtime_name(soname_of(&object));
    Calls calls = is_library ? calls_of(&object, false) : (Calls){0};
    (void)size, (void)unused;
    if (calls.missing && calls.uses_preload && !calls.opens_regions)
        stop(&object, calls.missing);
    return 0;
}

/* For when a further runtime has started: checks the code that opens no region through the regions library. */
void guard_loaded_code(void)
{
    STORE(runtimes_seen, count_runtimes());
    /* A fork may have inherited the lock of the loader's list. */
    if (preloaded_runtime() && getpid() == state.first_pid)
        dl_iterate_phdr(check_listed, NULL);
}

static bool is_checked(uintptr_t code)
{
    for (int index = LOAD(slots_used); index--;)
        if (code < LOAD(checked[index].end) && LOAD(checked[index].start) <= code)
            return true;
    return false;
}

static void note_as_checked(const Object *object)
{
    int index = 0;
    lock_state();
    while (index < slots_used && checked[index].end)
        index++;
    if (index < MOST_CHECKED && !is_checked(object->start)) {
        checked[index].path_hash = hash_of(0, object->path);
        STORE(checked[index].start, object->start);
        STORE(checked[index].end, object->end);
        STORE(slots_used, index < slots_used ? slots_used : index + 1);
    }
    unlock_state();
}

static __attribute__((noinline)) void check_caller(const void *code)
{
    KEEP_ERRNO;
    Object object;
    if (!find_object(code, &object)) /* It was made at run time, and has no symbols. */
        return;
    Calls calls =
        is_runtime_name(soname_of(&object)) ? (Calls){0} : calls_of(&object, !needs_a_runtime(&object));
    if (calls.missing && calls.uses_preload)
        stop(&object, calls.missing);
    note_as_checked(&object);
}

void guard_region(const void *code)
{
    if (!preloaded_runtime())
        return;
    if (LOAD(closing) || !is_checked((uintptr_t)code))
        check_caller(code);
    if (count_runtimes() > LOAD(runtimes_seen))
        guard_loaded_code();
}

/* The next library may get the addresses of a closed one, even before this thread has struck that off. */
int close_guarded(int (*close_library)(void *), void *handle)
{
    if (!preloaded_runtime())
        return close_library(handle);
    __atomic_add_fetch(&closing, 1, __ATOMIC_SEQ_CST);
    int failure = close_library(handle);
    for (int index = LOAD(slots_used); !failure && index--;) {
        Checked *each = &checked[index];
        Object now;
        bool is_there = LOAD(each->end) && find_object((void *)LOAD(each->start), &now)
                        && now.end == LOAD(each->end) && hash_of(0, now.path) == each->path_hash;
        if (!is_there)
            STORE(each->end, 0);
    }
    __atomic_sub_fetch(&closing, 1, __ATOMIC_SEQ_CST);
    return failure;
}
