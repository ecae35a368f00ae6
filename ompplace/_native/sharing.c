/* Runs the regions of several copies of libgomp in one thread pool, so that one copy's idle threads do not spin
 * while another's work. Which copies may share is decided as libraries are loaded, and the pool is chosen as each
 * outermost region begins.
 *
 * The first copy in which a thread opens a region is the lender of the pool, and the others are its borrowers. For
 * the length of a borrower's region the two are swapped: the borrower's calls go to the lender, which has the team,
 * and the lender's calls go to the borrower, which has none. Their settings are swapped too. So every library, even
 * one that is called inside another's region, sees what it sees alone. Outside a region nothing is changed at all. */
#include "sharing.h"
#include "pools.h"
#include "report.h"
#include "spinning.h"
#include "state.h"

#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>

typedef struct {
    uint64_t fixed_settings; /* a hash of all that it read as it started, but for its count */
    bool may_share;
    unsigned lenders, substitutes; /* a bit for each copy that may run its regions, and that has its functions */
    void *mark;
    size_t mark_size;
} Copy;

static Copy copies[MAX_COPIES];
static bool may_settings_differ; /* those other than the count, which a program can change */

static PER_THREAD unsigned pools_in_use, open_regions;
static PER_THREAD uint8_t users_of[MAX_COPIES]; /* a bit for each copy whose regions have run in this one */
static PER_THREAD const Runtime *borrower, *lender;

static bool is_fixed_setting(const char *entry)
{
    bool is_plain_count = starts_with(entry, OMP_NUM_THREADS "=") && !strchr(entry, ',');
    return (starts_with(entry, "OMP_") || starts_with(entry, "GOMP_")) && !is_plain_count;
}

void note_settings(const Runtime *libgomp, const Mask *cpus)
{
    if (!has_stubs(libgomp))
        return;
    bool reads_suffixes = find_symbol(&libgomp->object, SUFFIX_AWARE_VERSION, NULL);
    uint64_t hash = sleeps_by_default(libgomp);
    for (int cpu = NO_CPU; (cpu = next_cpu(cpus, cpu)) != NO_CPU;)
        hash = hash_string(hash, to_decimal(cpu).text);
    for (StringList entry = environ; entry && *entry; entry++) {
        if (is_fixed_setting(*entry)) {
            hash += hash_string(reads_suffixes && strstr(*entry, "_ALL="), *entry); /* in any order */
            note_changed_setting(); /* Whether teams nest, for one, is read differently from GCC 11. */
        }
    }
    copies[libgomp->number].fixed_settings = hash;
    STORE(copies[libgomp->number].may_share, state.shares_pool);
}

void note_changed_setting(void)
{
    if (!LOAD(may_settings_differ))
        STORE(may_settings_differ, true);
}

static bool may_share(const Runtime *libgomp)
{
    return LOAD(copies[libgomp->number].may_share) && !uses_any(libgomp, PREVENTS_SHARING);
}

static bool can_swap_levels(const Runtime *one, const Runtime *other)
{
    const char *since_gcc_11 = "omp_get_supported_active_levels";
    return (!uses_any(one, CONCERNS_LEVELS) && !uses_any(other, CONCERNS_LEVELS))
           || (find_symbol(&one->object, since_gcc_11, NULL) && find_symbol(&other->object, since_gcc_11, NULL));
}

/* Each must be able to replace the other. Our preload was asked to serve all, so it takes older borrowers too. */
static bool can_lend_pool(const Runtime *one, const Runtime *other)
{
    return one != other && may_share(one) && may_share(other) && !is_pool_sharing_forbidden()
           && copies[one->number].fixed_settings == copies[other->number].fixed_settings
           && can_swap_levels(one, other) && has_functions_used_by(one, other)
           && (has_functions_used_by(other, one) || one == preloaded_runtime());
}

/* `check` may not be allowed to read our memory, but it can list our mappings. So a copy that shares is marked by
 * an unusable mapping of this library's file. Its offset is the copy's address, and its length names the pool. */
static void mark_as_sharing(int number, unsigned partners)
{
    Copy *copy = &copies[number];
    size_t page = getauxval(AT_PAGESZ), size = partners ? page * __builtin_ffs(partners | 1u << number) : 0;
    if (size == copy->mark_size)
        return;
    if (copy->mark_size && copy->mark != MAP_FAILED)
        munmap(copy->mark, copy->mark_size);
    const Object *object = &runtime_numbered(number)->object;
    debug("%s %s", object->path, size ? "shares a pool" : "no longer shares a pool");
    if ((copy->mark_size = size)) {
        int file = open_file(state.library, O_RDONLY);
        copy->mark = mmap(NULL, size, PROT_NONE, MAP_SHARED, file, object->start & -page);
        close_file(file);
    }
}

void update_pool_sharing(void)
{
    int count = count_runtimes() < MAX_COPIES ? count_runtimes() : MAX_COPIES;
    for (int number = 0; number < count; number++) {
        const Runtime *libgomp = runtime_numbered(number);
        unsigned lenders = 0, borrowers = 0, substitutes = 0;
        for (int other = 0; other < count; other++) {
            lenders |= can_lend_pool(runtime_numbered(other), libgomp) << other;
            borrowers |= can_lend_pool(libgomp, runtime_numbered(other)) << other;
            substitutes |= has_functions_used_by(runtime_numbered(other), libgomp) << other;
        }
        STORE(copies[number].substitutes, substitutes);
        STORE(copies[number].lenders, lenders);
        mark_as_sharing(number, lenders | borrowers);
    }
}

/* How many teams may nest. Before GCC 11 that takes two settings, and the limit is higher: libgomp's icv.c. */
static int depth_of_teams(const LibgompCalls *omp)
{
    int levels = omp->get_max_active_levels(), most = omp->get_nested() ? UINT8_MAX : 1;
    return levels < most ? levels : most;
}

static void set_depth_of_teams(const LibgompCalls *omp, int depth)
{
    omp->set_nested(depth > 1);
    if (depth_of_teams(omp) != depth)
        omp->set_max_active_levels(depth);
}

/* Before GCC 9 a kind is ignored if it has the flag for "monotonic": omp_set_schedule in icv.c. */
static void set_schedule(const LibgompCalls *omp, int kind, int chunk)
{
    omp->set_schedule(kind & INT32_MAX, chunk);
    omp->set_schedule(kind, chunk);
}

static void swap_rare_settings(const LibgompCalls *one, const LibgompCalls *other)
{
    int dynamic[] = {one->get_dynamic(), other->get_dynamic()}, kinds[2], chunks[2];
    int depths[] = {depth_of_teams(one), depth_of_teams(other)};
    one->get_schedule(&kinds[0], &chunks[0]);
    other->get_schedule(&kinds[1], &chunks[1]);
    if (dynamic[0] != dynamic[1]) {
        one->set_dynamic(dynamic[1]);
        other->set_dynamic(dynamic[0]);
    }
    if (depths[0] != depths[1]) {
        set_depth_of_teams(one, depths[1]);
        set_depth_of_teams(other, depths[0]);
    }
    if (kinds[0] != kinds[1] || chunks[0] != chunks[1]) {
        set_schedule(one, kinds[1], chunks[1]);
        set_schedule(other, kinds[0], chunks[0]);
    }
}

/* A team inherits its primary thread's settings: gomp_init_task in task.c. A second swap puts them back. */
static void swap_settings(const LibgompCalls *one, const LibgompCalls *other)
{
    int counts[] = {one->get_max_threads(), other->get_max_threads()};
    if (counts[0] != counts[1]) {
        one->set_num_threads(counts[1]);
        other->set_num_threads(counts[0]);
    }
    if (LOAD(may_settings_differ))
        swap_rare_settings(one, other);
}

/* A copy stays with its first choice, since the threads there have its libraries' `threadprivate` data. */
static const Runtime *choose_pool(const Runtime *libgomp, int function)
{
    const Runtime *preload = preloaded_runtime();
    unsigned own = 1u << libgomp->number, lenders = LOAD(copies[libgomp->number].lenders);
    lenders &= pools_in_use | (preload ? 1u << preload->number : 0);
    const Runtime *chosen = lenders && !(pools_in_use & own) ? runtime_numbered(__builtin_ctz(lenders)) : libgomp;
    if (chosen != libgomp
        && !(reports_its_threads(chosen) && reports_its_threads(libgomp) && original_of(function, chosen->number)))
        chosen = libgomp;
    pools_in_use |= 1u << chosen->number;
    if (chosen != libgomp && *state.report_file)
        report_cure(SHARED_POOL);
    users_of[chosen->number] |= own;
    return chosen;
}

const Runtime *begin_region(const Runtime *libgomp, unsigned threads, int function)
{
    if (open_regions++ || is_pool_thread())
        return libgomp;
    const Runtime *chosen = threads == 1 ? libgomp : choose_pool(libgomp, function);
    if (chosen == libgomp) {
        set_teams_routes(0);
    } else {
        borrower = libgomp;
        lender = chosen;
        swap_settings(&borrower->omp, &lender->omp);
        bool goes_both_ways = LOAD(copies[lender->number].substitutes) >> borrower->number & 1;
        Routes back = goes_both_ways ? route(lender->number, borrower->number) : 0;
        follow_routes(set_teams_routes(route(borrower->number, lender->number) | back));
    }
    prepare_pool(chosen, threads, chosen != libgomp);
    return chosen;
}

void end_region(void)
{
    if (--open_regions || !borrower)
        return;
    follow_routes(&no_routes);
    swap_settings(&borrower->omp, &lender->omp);
    borrower = NULL;
}

const Runtime *runtime_to_pause(const Runtime *libgomp, int function)
{
    /* A program that asks the preload takes it for the only runtime. */
    unsigned own = libgomp == preloaded_runtime() ? ~0u : 1u << libgomp->number;
    for (int number = 0; number < MAX_COPIES && !open_regions && !is_pool_thread(); number++)
        if (users_of[number] & own)
            return (users_of[number] &= ~own) || !original_of(function, number) ? NULL : runtime_numbered(number);
    return users_of[libgomp->number] & ~own && !open_regions ? NULL : libgomp;
}
