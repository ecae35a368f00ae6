/* Stops and restarts the spinning of each runtime's idle threads, which wastes a CPU that other threads are waiting
 * for. The watcher asks for that while a team is heavily crowded. A wait policy that the user has set is left
 * alone.
 *
 * libgomp reads a private word at each wait, gomp_spin_count_var in config/linux/wait.h (GCC 4.4 to 16), and has no
 * call to change it. libomp and libiomp5 have kmp_set_blocktime, but it acts only on the calling thread. */
#include "spinning.h"
#include "report.h"
#include "state.h"
#include "activation.h"
#include "variables.h"

#include <strings.h>
#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>
#endif

enum {
    SHORT_SPIN_COUNT = 1000, /* Tens of microseconds, which keep no thread from a CPU for long. */
    USUAL_BLOCKTIME_MS = 200,
};

typedef struct {
    SpinControl kind;
    bool sleeps_at_once;
    SpinCount known_count; /* 0 unless libgomp is sure to hold it, and has not been searched for it */
    SpinCount *word;
} Control;

static Control controls[MAX_RUNTIMES];

static int (*get_blocktime)(void), (*is_in_parallel)(void);
static void (*set_blocktime)(int);
static int usual_blocktime;

static bool is_spinning_allowed = true;

static SpinCount usual_spin_count(void)
{
    return atoi(USUAL_SPIN_COUNT);
}

SpinControl spin_control_of(const Runtime *runtime)
{
    return LOAD(controls[runtime->number].kind);
}

static bool has_hybrid_cpu(void)
{
#if defined(__x86_64__) || defined(__i386__)
    enum { FEATURE_LEAF = 7, HYBRID_BIT = 1 << 15 };
    unsigned unused, features = 0;
    __get_cpuid_count(FEATURE_LEAF, 0, &unused, &unused, &unused, &features);
    return features & HYBRID_BIT;
#else
    return false;
#endif
}

/* Our preload may stand in for an older copy of the same name, and so spins as those do. */
bool sleeps_by_default(const Runtime *libgomp)
{
    bool knows_hybrids = find_symbol(&libgomp->object, HYBRID_AWARE_VERSION, NULL);
    return knows_hybrids && libgomp != preloaded_runtime() && has_hybrid_cpu();
}

/* The runtimes refuse an empty value, and use their default. */
static const char *nonempty_variable(const char *name)
{
    const char *value = value_in(environ, name);
    return value && *value ? value : NULL;
}

/* `limit` is the runtime's own variable for how long to spin, which comes before any policy. */
static SpinControl users_spin_control(const char *limit, unsigned long longest_short_spin, const char *own_policy)
{
    if (limit) {
        char *unit;
        unsigned long number = strtoul(limit, &unit, 10);
        bool is_scaled = unit == limit || (number && strpbrk(unit, "kKmMgGtT")); /* as "infinite" or "2k" */
        return number <= longest_short_spin && !is_scaled ? SPIN_NONE : SPIN_BY_USER;
    }
    const char *policy = nonempty_variable(OMP_WAIT_POLICY);
    if (!policy)
        policy = nonempty_variable(OMP_WAIT_POLICY "_ALL");
    if ((policy && strcasestr(policy, "passive")) || (own_policy && strcasestr(own_policy, "throughput")))
        return SPIN_NONE;
    return policy || own_policy ? SPIN_BY_USER : SPIN_UNMANAGED;
}

static SpinControl spin_control_at_start(const Runtime *runtime)
{
    if (!runtime->is_gnu) {
        const char *blocktime = is_set_by_program(environ, KMP_BLOCKTIME) ? nonempty_variable(KMP_BLOCKTIME) : NULL;
        return users_spin_control(blocktime, 0, nonempty_variable(KMP_LIBRARY));
    }
    SpinControl kind = users_spin_control(nonempty_variable(GOMP_SPINCOUNT), SHORT_SPIN_COUNT, NULL);
    return kind == SPIN_UNMANAGED && sleeps_by_default(runtime) ? SPIN_NONE : kind;
}

void choose_spin_control(const Runtime *runtime)
{
    SpinControl kind = spin_control_at_start(runtime);
    Control *control = &controls[runtime->number];
    STORE(control->kind, state.gives_way ? kind : SPIN_BY_USER);
    control->sleeps_at_once = kind == SPIN_NONE;
}

SpinCount spin_count_of(const Runtime *libgomp)
{
    const Control *control = &controls[libgomp->number];
    if (LOAD(control->kind) == SPIN_MANAGED)
        return LOAD(*control->word);
    return control->sleeps_at_once ? 0 : usual_spin_count();
}

const char *default_for_spin_variable(const char *name, const void *caller)
{
    if (strings_equal(name, OPENBLAS_THREAD_TIMEOUT)) {
        if (!IS_ONE_OF(value_in(environ, SPIN), SPIN_AUTO, SPIN_NEVER) || is_switched_off())
            return NULL;
        report_cure(SHORTENED_BLAS_SPIN);
        return OPENBLAS_SHORT_TIMEOUT;
    }
    const Runtime *runtime = strings_equal(name, GOMP_SPINCOUNT) ? runtime_at(caller) : NULL;
    /* Since GCC 4.6 it would choose this count by itself. Unless we give it, we cannot be sure of that. */
    if (!runtime || !runtime->is_gnu || spin_control_at_start(runtime) != SPIN_UNMANAGED)
        return NULL;
    controls[runtime->number].known_count = usual_spin_count();
    return USUAL_SPIN_COUNT;
}

static void write_spin_count(SpinCount *word)
{
    assert_locked();
    __atomic_store_n(word, is_spinning_allowed ? usual_spin_count() : 0, __ATOMIC_RELAXED);
}

/* libgomp has stored that count. So if just one of its words has the value, this is the one. */
static SpinCount *only_word_with(SpinCount count, const Object *libgomp)
{
    SpinCount *found = NULL;
    SpinCount *word = (void *)(libgomp->data_start + -libgomp->data_start % _Alignof(SpinCount));
    for (; (uintptr_t)(word + 1) <= libgomp->bss_end; word++) {
        if (LOAD(*word) != count)
            continue;
        if (found)
            return NULL;
        found = word;
    }
    return found;
}

void find_spin_count(const Runtime *libgomp)
{
    Control *control = &controls[libgomp->number];
    assert_locked();
    if (control->known_count) {
        control->word = only_word_with(control->known_count, &libgomp->object);
        control->known_count = 0;
        debug("%s the spin count of %s", control->word ? "has found" : "cannot find", libgomp->object.path);
    }
    if (control->word && control->kind == SPIN_UNMANAGED) {
        STORE(control->kind, SPIN_MANAGED);
        write_spin_count(control->word);
    }
}

void override_blocktime(const Runtime *libomp)
{
    if (spin_control_of(libomp) != SPIN_UNMANAGED)
        return;
    get_blocktime = dlsym(libomp->handle, "kmp_get_blocktime");
    set_blocktime = dlsym(libomp->handle, "kmp_set_blocktime");
    is_in_parallel = dlsym(libomp->handle, "omp_in_parallel");
    usual_blocktime = nonempty_variable(KMP_BLOCKTIME) ? number_in(environ, KMP_BLOCKTIME) : USUAL_BLOCKTIME_MS;
    if (get_blocktime && set_blocktime && is_in_parallel)
        STORE(controls[libomp->number].kind, SPIN_MANAGED);
}

/* What is set inside a region covers the wait for the next one, and is then forgotten. So the program's own
 * setting is never touched. Any other time than the usual is the program's choice. */
void update_blocktime(uint64_t *has_lowered)
{
    if (!LOAD(is_spinning_allowed)) {
        if (get_blocktime() == usual_blocktime && is_in_parallel()) {
            set_blocktime(0);
            *has_lowered = true;
        }
    } else if (*has_lowered) {
        *has_lowered = false;
        if (!get_blocktime())
            set_blocktime(usual_blocktime);
    }
}

void restore_blocktime(const Runtime *libomp)
{
    if (spin_control_of(libomp) == SPIN_MANAGED)
        STORE(controls[libomp->number].kind, SPIN_UNMANAGED);
}

void allow_spinning(bool is_allowed)
{
    assert_locked();
    if (is_allowed == is_spinning_allowed)
        return;
    STORE(is_spinning_allowed, is_allowed);
    for (int index = 0; index < MAX_RUNTIMES; index++)
        if (controls[index].word && controls[index].kind == SPIN_MANAGED)
            write_spin_count(controls[index].word);
}
