/* libgomp reads a private word at each wait, gomp_spin_count_var in config/linux/wait.h, and has no call to change
 * it. libomp and libiomp5 have a call, but it acts only on the calling thread. */
#include "spinning.h"
#include "report.h"
#include "state.h"
#include "validity.h"
#include "variables.h"

#include <ctype.h>
#include <strings.h>
#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>
#endif

enum {
    SHORT_SPIN_COUNT = 1000, /* Tens of microseconds, which keep no thread from a CPU for long. */
    USUAL_BLOCKTIME_MS = 200,
};
static const SpinCount ACTIVE_SPIN_COUNT = 30000000000; /* libgomp's own for that policy, in env.c */

typedef struct {
    Waiting waiting;
    SpinCount first_count;
    SpinCount known_count; /* 0 unless libgomp is sure to hold it, and has not been searched for it */
    SpinCount *word;
} Control;

static Control controls[MOST_RUNTIMES];

static int (*get_blocktime)(void), (*is_in_parallel)(void);
static void (*set_blocktime)(int);
static int usual_blocktime;

static bool is_spin_time = true;

static SpinCount usual_spin_count(void)
{
    return atoi(USUAL_SPIN_COUNT);
}

Waiting waiting_of(const Runtime *runtime)
{
    return LOAD(controls[runtime->number].waiting);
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
static const char *setting(const char *name)
{
    const char *value = value_in(environ, name);
    return value && *value ? value : NULL;
}

static const char *wait_policy(void)
{
    const char *policy = setting(OMP_WAIT_POLICY);
    return policy ? policy : setting(OMP_WAIT_POLICY "_ALL");
}

static bool says(const char *value, const char *word)
{
    return value && strcasestr(value, word);
}

static bool has_users_spin_count(void)
{
    return setting(GOMP_SPINCOUNT) || wait_policy();
}

/* As parse_spincount in libgomp's env.c reads it, where 2k is 2000. */
static SpinCount users_spin_count(void)
{
    static const char suffixes[] = "kmgt";
    const char *text = setting(GOMP_SPINCOUNT);
    if (!text)
        return says(wait_policy(), "passive") ? 0 : ACTIVE_SPIN_COUNT;
    char *end;
    SpinCount count = strtoull(text, &end, 10);
    if (end == text) /* as for "infinite" */
        return ACTIVE_SPIN_COUNT;
    char letter = end[strspn(end, " ")];
    const char *suffix = letter ? strchr(suffixes, tolower(letter)) : NULL;
    for (long thousands = suffix ? suffix - suffixes + 1 : 0; thousands; thousands--)
        count *= 1000;
    return count;
}

static Waiting libgomps_waiting(const Runtime *libgomp)
{
    if (has_users_spin_count())
        return users_spin_count() <= SHORT_SPIN_COUNT ? SLEEPS : SPINS_BY_CHOICE;
    return sleeps_by_default(libgomp) ? SLEEPS : SPINS_REGARDLESS;
}

static Waiting libomps_waiting(void)
{
    if (setting(KMP_BLOCKTIME) && is_programs_own(environ, KMP_BLOCKTIME))
        return number_in(environ, KMP_BLOCKTIME) == 0 ? SLEEPS : SPINS_BY_CHOICE;
    if (says(wait_policy(), "passive") || says(setting(KMP_LIBRARY), "throughput"))
        return SLEEPS;
    return wait_policy() || setting(KMP_LIBRARY) ? SPINS_BY_CHOICE : SPINS_REGARDLESS;
}

void choose_waiting(const Runtime *runtime)
{
    Waiting waiting = runtime->is_gnu ? libgomps_waiting(runtime) : libomps_waiting();
    Control *control = &controls[runtime->number];
    STORE(control->waiting, state.gives_way ? waiting : SPINS_BY_CHOICE);
    control->first_count = waiting == SLEEPS ? 0 : has_users_spin_count() ? users_spin_count() : usual_spin_count();
}

SpinCount spin_count_of(const Runtime *libgomp)
{
    const Control *control = &controls[libgomp->number];
    return LOAD(control->waiting) == SPINS_UNLESS_CROWDED ? LOAD(*control->word) : control->first_count;
}

const char *default_for_waiting(const char *name, const void *caller)
{
    if (same(name, OPENBLAS_THREAD_TIMEOUT)) {
        if (!IS_ONE_OF(value_in(environ, SPIN), SPIN_AUTO, SPIN_NEVER) || is_switched_off())
            return NULL;
        report_cure(CALMED_BLAS);
        return OPENBLAS_SHORT_TIMEOUT;
    }
    const Runtime *runtime = same(name, GOMP_SPINCOUNT) ? runtime_at(caller) : NULL;
    /* Since GCC 4.6 it would choose this count by itself. Unless we give it, we cannot be sure of that. */
    if (!runtime || libgomps_waiting(runtime) != SPINS_REGARDLESS)
        return NULL;
    controls[runtime->number].known_count = usual_spin_count();
    return USUAL_SPIN_COUNT;
}

static void write_spin_count(SpinCount *word)
{
    assert_locked();
    __atomic_store_n(word, is_spin_time ? usual_spin_count() : 0, __ATOMIC_RELAXED);
}

/* libgomp has stored that count. So if just one of its words has the value, this is the one. */
static SpinCount *only_word_with(SpinCount count, const Object *libgomp)
{
    SpinCount *found = NULL;
    SpinCount *word = (void *)(libgomp->data_start + -libgomp->data_start % _Alignof(SpinCount));
    for (; (uintptr_t)(word + 1) <= libgomp->variables_end; word++) {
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
    if (control->word && control->waiting == SPINS_REGARDLESS) {
        STORE(control->waiting, SPINS_UNLESS_CROWDED);
        write_spin_count(control->word);
    }
}

void take_blocktime_in_hand(const Runtime *libomp)
{
    if (waiting_of(libomp) != SPINS_REGARDLESS)
        return;
    get_blocktime = dlsym(libomp->handle, "kmp_get_blocktime");
    set_blocktime = dlsym(libomp->handle, "kmp_set_blocktime");
    is_in_parallel = dlsym(libomp->handle, "omp_in_parallel");
    usual_blocktime = setting(KMP_BLOCKTIME) ? number_in(environ, KMP_BLOCKTIME) : USUAL_BLOCKTIME_MS;
    if (get_blocktime && set_blocktime && is_in_parallel)
        STORE(controls[libomp->number].waiting, SPINS_UNLESS_CROWDED);
}

/* What is set inside a region covers the wait for the next one, and is then forgotten. So the program's own
 * setting is never touched. Any other time than the usual is the program's choice. */
void follow_spinning(uint64_t *has_lowered)
{
    if (!LOAD(is_spin_time)) {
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

void let_go_of_blocktime(const Runtime *libomp)
{
    if (waiting_of(libomp) == SPINS_UNLESS_CROWDED)
        STORE(controls[libomp->number].waiting, SPINS_REGARDLESS);
}

void set_spinning(bool is_to_spin)
{
    assert_locked();
    if (is_to_spin == is_spin_time)
        return;
    STORE(is_spin_time, is_to_spin);
    for (int index = 0; index < MOST_RUNTIMES; index++)
        if (controls[index].word && controls[index].waiting == SPINS_UNLESS_CROWDED)
            write_spin_count(controls[index].word);
}
