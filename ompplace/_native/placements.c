/* Under --children: the table of placements, and moving this process into one or out of it.
 *
 * A worker holds its placement by a lock, so any death frees it. Whatever changes `family` needs `places_lock`.
 */
#include "worker.h"

/* An entry of the table is CPUS:THREADS:MEMORY_MODE:MEMORY_NODES. The first entry is the pool's. */
typedef struct {
    Mask cpus, nodes;
    int first_cpu, threads, memory_mode;
} Placement;

static char **entries;
static void *held;
static int late_moves;
static PER_THREAD int late_moves_followed;
static bool has_set_policy;

static const char *next_field(const char *text)
{
    text += strcspn(text, ":");
    return text + (*text != 0);
}

static Placement placement_at(int number)
{
    Placement placement = {0};
    const char *cpus = entries[number + 1], *threads = next_field(cpus), *mode = next_field(threads);
    placement.first_cpu = parse_cpus(cpus, &placement.cpus);
    placement.threads = atoi(threads);
    placement.memory_mode = atoi(mode);
    parse_cpus(next_field(mode), &placement.nodes);
    return placement;
}

/* Takes the text over, and puts this process in the pool. Returns false if the table is damaged. */
bool read_placements(char *table)
{
    size_t count = 1;
    for (const char *letter = table; *letter; letter++)
        count += *letter == *GIVEN_SEPARATOR;
    if (!(entries = malloc(count * sizeof *entries)))
        return false;
    for (size_t index = 0; index < count; index++)
        entries[index] = strsep(&table, GIVEN_SEPARATOR);
    Placement pool = placement_at(NO_PLACEMENT);
    family.placements = (int)count - 1;
    family.pool_text = strndup(entries[0], strcspn(entries[0], ":"));
    family.pool = plan.cpus = pool.cpus;
    plan.first_cpu = NO_CPU;
    return pool.first_cpu != NO_CPU;
}

int threads_of(int number)
{
    return atoi(next_field(entries[number + 1]));
}

static uint64_t key_of(int number)
{
    return plan.key + PLACEMENT_KEYS + number;
}

int count_held(int locks)
{
    return family.placements ? count_locks(locks, key_of(0), family.placements) : 0;
}

bool lock_placement(int locks, int number)
{
    return number >= 0 && number < family.placements && try_lock(locks, key_of(number));
}

/* One with room for that many threads. */
int lock_any_placement(int locks, int threads)
{
    for (int number = 0; number < family.placements; number++)
        if (threads_of(number) >= threads && lock_placement(locks, number))
            return number;
    return NO_PLACEMENT;
}

static __attribute__((noinline)) void set_policy(int number)
{
    Placement placement = placement_at(number);
    if (placement.memory_mode || has_set_policy) /* Otherwise the one in force may be the user's. */
        set_memory_policy(placement.memory_mode, &placement.nodes);
    has_set_policy |= placement.memory_mode != 0;
}

/* Only a thread itself can change its policy, so after a late move each does that when it next calls us. */
void follow_memory_policy(void)
{
    int moves = __atomic_load_n(&late_moves, __ATOMIC_ACQUIRE);
    if (late_moves_followed == moves)
        return;
    int saved = errno;
    late_moves_followed = moves;
    set_policy(family.number);
    errno = saved;
}

void publish_placement(void)
{
    char number[12];
    const char *cpus = entries[family.number + 1];
    set_own_variable(CPUS, cpus, strcspn(cpus, ":"));
    if (family.last_number == NO_PLACEMENT)
        set_own_variable(CHILD, NULL, 0);
    else
        set_own_variable(CHILD, number, snprintf(number, sizeof number, "%d", family.last_number));
}

static void move_to(int number, const Mask *from)
{
    Placement placement = placement_at(number);
    unseat_mates();
    plan.cpus = placement.cpus;
    plan.first_cpu = number == NO_PLACEMENT || !plan.pins_threads ? NO_CPU : placement.first_cpu;
    family.number = number;
    family.last_number = number == NO_PLACEMENT ? family.last_number : number;
    move_threads(family.pid, from, &plan.cpus);
    seat_mates();
}

/* For a process that has not yet computed. The lock is in `locks`, which this closes. */
void start_in(int number, int locks)
{
    Mask from = mask_of(0);
    held = NULL;
    if (number != NO_PLACEMENT)
        held = hold_locks(locks);
    else if (locks >= 0)
        close(locks);
    family.last_number = NO_PLACEMENT;
    move_to(number, &from);
    set_policy(number);
    publish_placement();
    tell_python();
}

/* For a process that is running. This may run after vfork, where it must not allocate. */
void change_to(int number, int locks)
{
    Mask from = plan.cpus;
    void *given_up = held;
    held = number == NO_PLACEMENT ? NULL : hold_locks(locks);
    move_to(number, &from);
    if (given_up)
        release_locks(given_up);
    __atomic_add_fetch(&late_moves, 1, __ATOMIC_RELEASE);
    if (getpid() == family.pid)
        publish_placement();
    tell_python_when_ready();
}

/* A fork has its worker's CPUs, but not the lock. */
void forget_lock(void)
{
    held = NULL;
}

/* For the calling thread, which is about to start a program that finds a placement for itself. */
void enter_pool(void)
{
    set_mask(0, &family.pool);
    set_policy(NO_PLACEMENT);
}

void leave_pool(const Mask *former)
{
    set_mask(0, former);
    set_policy(family.number);
}
