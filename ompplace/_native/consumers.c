/* Binds all the OpenMP calls of a library, a consumer, to one runtime and to our stubs. It runs as the library or a
 * libgomp is loaded.
 *
 * The loader binds each name by itself, to the first global runtime that has it: _dl_lookup_symbol_x in glibc's
 * dl-lookup.c. If that is too old for a library, or of another kind, the rest of the library's calls go to its own
 * runtime, and it computes wrong numbers with no error. Such a library is bound to its own runtime, whole. */
#include "consumers.h"
#include "protection.h"
#include "report.h"
#include "state.h"
#include "stubs.h"

/* One reference of a library to an OpenMP function. */
typedef struct {
    Reference reference;
    const char *version;
    bool is_bound; /* Otherwise the loader will bind it at the first call. */
    void *target;  /* NULL if it is neither bound nor global */
} Use;

/* For each runtime: all the libraries that name it are bound to it. They may call into each other's regions. */
static bool keeps_its_libraries[MAX_RUNTIMES];

static bool is_openmp(const char *name)
{
    return starts_with(name, "GOMP_") || starts_with(name, "omp_") || starts_with(name, "__kmpc_")
           || starts_with(name, "GOACC_") || starts_with(name, "acc_");
}

static bool needs_its_team(const char *name)
{
    return purpose_of(name) != IGNORES_TEAM || starts_with(name, "__kmpc_");
}

static bool has_runtime_inside(const Object *object)
{
    return find_symbol(object, "omp_get_level", NULL) && !needed_runtime(object);
}

bool calls_openmp(const Object *object)
{
    return !is_runtime_name(soname_of(object)) && (imports_any(object, is_openmp) || has_runtime_inside(object));
}

/* False for any other code, such as a profiler's wrapper. */
static bool find_runtime(const void *function, Object *object)
{
    const Runtime *known = runtime_of_stub(function) ? runtime_of_stub(function) : runtime_at(function);
    if (known)
        *object = known->object;
    return known || (function && find_object(function, object) && is_runtime_name(soname_of(object)));
}

/* With the program's handle, and not RTLD_DEFAULT, which would keep the library that is found loaded for ever:
 * DL_LOOKUP_ADD_DEPENDENCY in glibc's dl-sym.c. */
void *find_global(const char *name, const char *version)
{
    void *program = dlopen(NULL, RTLD_LAZY), *found = dlsym(program, name);
#ifdef __GLIBC__
    /* Unlike dlvsym, the loader takes a profiler's definition, which has no version: check_match in dl-lookup.c. */
    if (version && find_runtime(found, &(Object){0}))
        found = dlvsym(program, name, version);
#endif
    (void)version;
    dlclose(program);
    dlerror();
    return found;
}

/* A program's table may hash the imports whose address it takes, and they then lie among its own symbols. */
static References uses_of(const Object *consumer)
{
    return references_of(consumer, !*consumer->path || has_runtime_inside(consumer));
}

static bool next_use(const Object *consumer, References *walk, Use *use)
{
    Reference *reference = &use->reference;
    while (next_reference(walk, reference)) {
        if (!is_openmp(reference->name) || !is_in_data(consumer, reference->slot))
            continue;
        use->version = runtime_version(consumer, reference);
        use->target = LOAD(*reference->slot);
        /* Until then, a slot leads back into its own file. */
        use->is_bound = !object_contains(consumer, use->target)
                        || (reference->is_own && use->target == find_symbol(consumer, reference->name, NULL));
        if (!use->is_bound)
            use->target = find_global(reference->name, use->version);
        return true;
    }
    return false;
}

#define EACH_USE(use, consumer)                                                                               \
    Use use;                                                                                                  \
    for (References walk = uses_of(consumer); next_use(consumer, &walk, &use);)

static bool leads_into(const Use *use, const Object *object)
{
    const Runtime *stubs_runtime = runtime_of_stub(use->target);
    return stubs_runtime ? stubs_runtime->object.start == object->start : object_contains(object, use->target);
}

static void *definition_in(const Object *runtime, const Use *use)
{
    return find_symbol(runtime, use->reference.name, use->version);
}

static const Runtime *named_runtime(const Object *consumer)
{
    const char *name = needed_runtime(consumer);
    for (int number = 0; name && number < count_runtimes(); number++)
        if (strings_equal(name, soname_of(&runtime_numbered(number)->object)))
            return runtime_numbered(number);
    return NULL;
}

/* MKL names no runtime, and conda's libomp goes by libgomp's name. Their calls show which they were built for. */
static bool find_own_runtime(const Object *consumer, Object *own)
{
    const Runtime *named = named_runtime(consumer);
    if (named || has_runtime_inside(consumer)) {
        *own = named ? named->object : *consumer;
        return true;
    }
    EACH_USE(use, consumer) {
        if (find_runtime(use.target, own) && !starts_with(soname_of(own), GNU_STEM))
            return true;
    }
    return false;
}

static bool find_other_runtime(const Object *consumer, const Object *own, Object *other)
{
    EACH_USE(use, consumer) {
        bool counts = needs_its_team(use.reference.name) && definition_in(own, &use);
        if (counts && !leads_into(&use, own) && find_runtime(use.target, other))
            return true;
    }
    return false;
}

static bool is_split(const Object *consumer, const Object *own)
{
    Object other;
    if (!find_other_runtime(consumer, own, &other))
        return false;
    EACH_USE(use, consumer) {
        bool goes_to_own = use.target ? leads_into(&use, own) : !use.is_bound && !definition_in(&other, &use);
        if (goes_to_own && needs_its_team(use.reference.name) && definition_in(own, &use))
            return true;
    }
    return false;
}

/* A wrapper passes calls on to the first global runtime, so the library's other calls must go there too. */
static bool is_wrapped(const Object *consumer, const Object *own)
{
    Object runtime;
    EACH_USE(use, consumer) {
        if (use.target && definition_in(own, &use) && !find_runtime(use.target, &runtime))
            return true;
    }
    return false;
}

static bool has_call_bound_to(const Object *consumer, const Object *own)
{
    EACH_USE(use, consumer) {
        if (use.is_bound && leads_into(&use, own))
            return true;
    }
    return false;
}

/* Our preload would take this copy's libraries, and give them all one count. It runs their regions instead. */
static bool borrows_preloads_pool(const Runtime *libgomp)
{
    const Runtime *preload = preloaded_runtime();
    return preload && has_stubs(preload) && has_stubs(libgomp) && libgomp != preload;
}

typedef enum {
    AS_THEY_ARE,    /* but through our stubs */
    REST_TO_OWN,    /* Calls that are not bound yet follow the others, before a global runtime can take them. */
    ALL_TO_OWN,
} Binding;

static Binding choose_binding(const Object *consumer, Object *own)
{
    if (!find_own_runtime(consumer, own))
        return AS_THEY_ARE;
    const Runtime *named = named_runtime(consumer);
    if (is_split(consumer, own)) {
        debug("the calls of %s would split between two runtimes, so all go to %s", consumer->path, own->path);
        report_cure(JOINED_CALLS);
        if (named)
            keeps_its_libraries[named->number] = true;
        return ALL_TO_OWN;
    }
    bool is_kept = named && (keeps_its_libraries[named->number] || borrows_preloads_pool(named));
    if (is_kept && !is_wrapped(consumer, own))
        return ALL_TO_OWN;
    return has_call_bound_to(consumer, own) ? REST_TO_OWN : AS_THEY_ARE;
}

/* NULL if the slot is to stay. */
static void *new_target(const Use *use, Binding binding, const Object *own)
{
    const Runtime *runtime = use->is_bound ? runtime_at(use->target) : NULL;
    bool is_unclaimed = !use->is_bound && !use->target;
    if ((binding == ALL_TO_OWN || (binding == REST_TO_OWN && is_unclaimed)) && definition_in(own, use))
        return definition_in(own, use);
    /* A slot in the data may be a variable, which the program has since pointed at another function. */
    void *stub = runtime ? definition_in(&runtime->object, use) : NULL;
    return original_behind(stub) == use->target ? stub : NULL;
}

static void bind_calls(const Object *consumer)
{
    Object own;
    Pages pages = {0};
    bool is_writable = false;
    Binding binding = choose_binding(consumer, &own);
    EACH_USE(use, consumer) {
        void *target = new_target(&use, binding, &own), *last_target = target ? target : use.target;
        const Runtime *runtime = last_target ? runtime_of_stub(last_target) : NULL;
        if (runtime || (runtime = named_runtime(consumer))) /* It may be lazy, or behind a wrapper. */
            note_use_of(use.reference.name, runtime);
        if (!target || target == *use.reference.slot)
            continue;
        if (!is_writable && !(is_writable = make_relro_writable(consumer, &pages))) {
            debug("may not rebind the calls of %s, so the copies of libgomp keep apart", consumer->path);
            forbid_pool_sharing();
            return;
        }
        STORE(*use.reference.slot, target);
    }
    restore_protection(&pages);
}

/* The list is in the order of loading, where a library comes before those that were loaded for its sake:
 * _dl_add_to_namespace_list in dl-object.c. */
static void bind_consumers_after(const Object *last)
{
#ifdef __GLIBC__
    bool is_past = !last;
    for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next) {
        Object object = {.bias = map->l_addr, .dynamic = map->l_ld};
        if (is_past && calls_openmp(&object) && find_object(map->l_ld, &object))
            bind_calls(&object);
        is_past = is_past || map->l_ld == last->dynamic;
    }
#endif
    (void)last;
}

void bind_all_consumers(void)
{
    bind_consumers_after(NULL);
}

void bind_consumer(const Object *consumer)
{
    const Runtime *named = named_runtime(consumer);
    bool was_kept = named && keeps_its_libraries[named->number];
    bind_calls(consumer);
    if (named && !was_kept && keeps_its_libraries[named->number])
        bind_consumers_after(consumer);
}
