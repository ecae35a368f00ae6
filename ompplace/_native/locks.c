/* Locks by which the jobs of all users see each other's pins and claims. One is taken as a team is pinned, a claim
 * is made or a child takes a placement. They need no daemon and no writable file, and end with their process.
 *
 * A lock is a read lock on bytes of a file that all can open, and only root can replace. From the highest bit down,
 * a byte's offset has the space, the kind, the holder and the CPU. Such a lock lasts as long as its open file
 * (fcntl(2), F_OFD_SETLK), and a mapping keeps that open (POSIX, mmap). Read locks do not exclude each other, so
 * each taker looks for others afterwards. */
#include "locks.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

enum {
    MAX_TRIES = 8,
    LONGEST_PAUSE_NS = 400000, /* many times what taking a lock needs */
    KINDS = NUMBERS + 1,
    SPACES = 1000,
};
static const int64_t BYTES_OF_A_KIND = (int64_t)MAX_CPUS << (PID_BITS + TAG_BITS);

typedef struct {
    int64_t offset;
    const Mask *cpus; /* counted from there, or NULL for that one byte */
} Bytes;

/* The first whose mapping does keep it open is used. An administrator makes the first. The second is written once,
 * as a system is installed (machine-id(5)), so no upgrade replaces it. A mapping does not keep its file on
 * overlayfs, where a container's runtime mounts /etc/hosts from elsewhere. That of /dev/zero does not from
 * Linux 7.4. */
static const char *const candidates[] = {"/etc/ompplace.lock", "/etc/machine-id", "/dev/zero", "/etc/hosts"};
static const char *lock_file;
static int own_space;

void prepare_locks(int space)
{
    own_space = space > 0 ? 1 + space % (SPACES - 1) : 0;
}

Holder holder_of(pid_t pid)
{
    struct stat namespace = {0};
    stat("/proc/self/ns/pid", &namespace);
    return (Holder)(namespace.st_ino % (1 << TAG_BITS)) << PID_BITS | pid;
}

static int64_t first_byte_of(LockKind kind)
{
    return (own_space * KINDS + kind) * BYTES_OF_A_KIND;
}

static bool on_range(int file, int command, short type, int64_t start, int64_t size)
{
    struct flock range = {.l_type = type, .l_start = start, .l_len = size};
    return !fcntl(file, command, &range) && (command == F_OFD_SETLK || range.l_type == F_UNLCK);
}

static bool on_each_range(int file, int command, short type, Bytes bytes)
{
    if (!bytes.cpus)
        return on_range(file, command, type, bytes.offset, 1);
    for (int first = next_cpu(bytes.cpus, NO_CPU), end; first != NO_CPU; first = next_cpu(bytes.cpus, end)) {
        for (end = first + 1; has_cpu(bytes.cpus, end);)
            end++;
        if (!on_range(file, command, type, bytes.offset + first, end - first))
            return false;
    }
    return true;
}

/* Locks that are held through `file` itself do not count. */
static bool are_free(int file, Bytes bytes)
{
    return on_each_range(file, F_OFD_GETLK, F_WRLCK, bytes);
}

/* Two that come at the same moment both step back, each for a time of its own. */
static bool take_range_locks(int file, Bytes bytes)
{
    for (unsigned tries = 1; tries <= MAX_TRIES && are_free(file, bytes); tries++) {
        if (!on_each_range(file, F_OFD_SETLK, F_RDLCK, bytes))
            return false;
        if (are_free(file, bytes))
            return true;
        on_range(file, F_OFD_SETLK, F_UNLCK, 0, 0);
        unsigned scattered = own_thread_id() * tries * 2654435761u; /* Knuth's multiplicative hash */
        syscall(SYS_nanosleep, &(struct timespec){0, scattered % LONGEST_PAUSE_NS}, NULL);
    }
    return false;
}

static bool is_held(const char *path, Bytes bytes)
{
    int file = open_file(path, O_RDONLY);
    bool result = file >= 0 && !are_free(file, bytes);
    close_file(file);
    return result;
}

static Lock *lock_bytes(const char *path, Bytes bytes)
{
    int file = open_file(path, O_RDONLY);
    void *mapping = take_range_locks(file, bytes) ? mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, 0) : MAP_FAILED;
    close_file(file);
    if (mapping == MAP_FAILED)
        return NULL;
    if (!madvise(mapping, 1, MADV_DONTFORK) && is_held(path, bytes))
        return mapping;
    release_lock(mapping);
    return NULL;
}

/* It tries each on a byte that no other thread wants. */
static const char *chosen_file(void)
{
    for (size_t index = 0; !LOAD(lock_file) && index < ARRAY_SIZE(candidates); index++) {
        int file = open_file(candidates[index], O_RDONLY);
        if (file < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
            break; /* That may pass, and on the next file we would see nobody's locks. */
        close_file(file);
        Lock *trial = lock_bytes(candidates[index], (Bytes){.offset = INT64_MAX - holder_of(own_thread_id())});
        if (trial) {
            release_lock(trial);
            STORE(lock_file, candidates[index]);
        }
    }
    return LOAD(lock_file) ? LOAD(lock_file) : "";
}

bool can_lock(void)
{
    return *chosen_file();
}

Lock *lock_cpus(LockKind kind, Holder holder, const Mask *cpus)
{
    return lock_bytes(chosen_file(), (Bytes){first_byte_of(kind) + holder * MAX_CPUS, cpus});
}

static Bytes byte_of(uint64_t number)
{
    return (Bytes){.offset = first_byte_of(NUMBERS) + (int64_t)(number % BYTES_OF_A_KIND)};
}

Lock *lock_number(uint64_t number)
{
    return lock_bytes(chosen_file(), byte_of(number));
}

bool is_number_locked(uint64_t number)
{
    return is_held(chosen_file(), byte_of(number));
}

void release_lock(Lock *lock)
{
    munmap(lock, 1);
}

typedef struct {
    int file;
    LockVisitor *visit;
    void *context;
} Listing;

/* The kernel names any one lock in a range: posix_test_lock in fs/locks.c. Going down only into the shorter
 * side bounds the stack. */
static void list_range(const Listing *listing, int64_t start, int64_t end)
{
    while (start < end) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
        if (fcntl(listing->file, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK)
            return;
        int64_t first = lock.l_start > start ? lock.l_start : start;
        int64_t after = lock.l_len && lock.l_len < end - lock.l_start ? lock.l_start + lock.l_len : end;
        int64_t end_cpu = first % MAX_CPUS + after - first;
        listing->visit(first % BYTES_OF_A_KIND / MAX_CPUS, (int)(first % MAX_CPUS),
                       end_cpu < MAX_CPUS ? (int)end_cpu : MAX_CPUS, listing->context);
        if (first - start < end - after) {
            list_range(listing, start, first);
            start = after;
        } else {
            list_range(listing, after, end);
            end = first;
        }
    }
}

void list_locks(LockKind kind, LockVisitor *visit, void *context)
{
    Listing listing = {open_file(chosen_file(), O_RDONLY), visit, context};
    list_range(&listing, first_byte_of(kind), first_byte_of(kind) + BYTES_OF_A_KIND);
    close_file(listing.file);
}
