/* A lock is a read lock on bytes of a file that all can open, and only root can replace.
 * Byte N stands for CPU N, and the launches' placements come after the CPUs.
 *
 * Such a lock lasts as long as its open file (fcntl(2), F_OFD_SETLK), and a mapping keeps that open (POSIX,
 * mmap). Read locks do not exclude each other, so each taker looks for others afterwards.
 */
#include "locks.h"
#include "objects.h"
#include "variables.h"

#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

enum {
    MOST_TRIES = 8,
    LONGEST_PAUSE_NS = 400000, /* many times what taking a lock needs */
    PAST_THE_END = 1 << 30,    /* Mapped from here, the file is not taken for a second copy of the loader. */
};

typedef struct {
    const Mask *cpus; /* NULL for the one byte at `offset` */
    off_t offset;
} Bytes;

/* The first whose mapping does keep it open is used. That of the dynamic loader does not on overlayfs, where a
 * container's runtime mounts /etc/hosts from elsewhere. That of /dev/zero does not from Linux 7.4. */
static const char *candidates[] = {"", "/dev/zero", "/etc/hosts"};
static const char *lock_file;
static off_t first_byte; /* Tests that run side by side each have their own. */

void prepare_locks(void)
{
    Object loader;
    if (find_object((void *)getauxval(AT_BASE), &loader))
        candidates[0] = loader.path;
    if (number_in(environ, LOCK_SPACE) > 0)
        first_byte = (off_t)number_in(environ, LOCK_SPACE) * MOST_CPUS;
}

static bool on_range(int file, int command, short type, off_t start, off_t size)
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
        if (!on_range(file, command, type, first_byte + first, end - first))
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
static bool take(int file, Bytes bytes)
{
    for (unsigned tries = 1; tries <= MOST_TRIES && are_free(file, bytes); tries++) {
        if (!on_each_range(file, F_OFD_SETLK, F_RDLCK, bytes))
            return false;
        if (are_free(file, bytes))
            return true;
        on_range(file, F_OFD_SETLK, F_UNLCK, 0, 0);
        unsigned scattered = this_thread() * tries * 2654435761u; /* Knuth's multiplicative hash */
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
    void *mapping = take(file, bytes) ? mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, PAST_THE_END) : MAP_FAILED;
    close_file(file);
    if (mapping == MAP_FAILED)
        return NULL;
    if (!madvise(mapping, 1, MADV_DONTFORK) && is_held(path, bytes))
        return mapping;
    unlock(mapping);
    return NULL;
}

/* It tries each on a byte that no other thread wants. */
static const char *chosen_file(void)
{
    for (size_t index = 0; !LOAD(lock_file) && index < COUNT(candidates); index++) {
        Lock *trial = lock_bytes(candidates[index], (Bytes){.offset = INTPTR_MAX - this_thread()});
        if (trial) {
            unlock(trial);
            STORE(lock_file, candidates[index]);
        }
    }
    return LOAD(lock_file) ? LOAD(lock_file) : "";
}

Lock *lock_cpus(const Mask *cpus)
{
    return lock_bytes(chosen_file(), (Bytes){.cpus = cpus});
}

static Bytes placement_byte(uint64_t launch, int number)
{
    return (Bytes){.offset = MOST_CPUS + (off_t)(launch & (UINTPTR_MAX >> 2)) + number};
}

Lock *lock_placement(uint64_t launch, int number)
{
    return lock_bytes(chosen_file(), placement_byte(launch, number));
}

bool is_placement_locked(uint64_t launch, int number)
{
    return is_held(chosen_file(), placement_byte(launch, number));
}

void unlock(Lock *lock)
{
    munmap(lock, 1);
}
