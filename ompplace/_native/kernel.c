/* Masks, threads and locks, straight from the kernel. */
#include "worker.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

/* Allocators call syscall() while they start, when dlsym must not be used: it may allocate. */
long plain_syscall(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    long result = x0;
#else
    static __typeof__(syscall) *next_syscall;
    long result = NEXT(syscall)(number, a, b, c, d, e, f);
    result = result == -1 ? -errno : result;
#endif
    if (result >= 0 || result < -4095)
        return result;
    errno = (int)-result;
    return -1;
}

Mask mask_of(pid_t thread)
{
    Mask mask = {0};
    plain_syscall(SYS_sched_getaffinity, thread, sizeof mask, (long)&mask, 0, 0, 0);
    return mask;
}

bool set_mask(pid_t thread, const Mask *mask)
{
    return !plain_syscall(SYS_sched_setaffinity, thread, sizeof *mask, (long)mask, 0, 0, 0);
}

Mask only_cpu(int cpu)
{
    Mask mask = {0};
    CPU_SET_S(cpu, sizeof mask, mask.part);
    return mask;
}

int count_cpus(const Mask *mask)
{
    return CPU_COUNT_S(sizeof *mask, mask->part);
}

bool has_mask(pid_t thread, const Mask *mask)
{
    Mask current = mask_of(thread);
    return !memcmp(&current, mask, sizeof current);
}

int parse_cpus(const char *text, Mask *mask)
{
    int lowest = NO_CPU;
    while (*text >= '0' && *text <= '9') {
        char *end;
        unsigned long cpu = strtoul(text, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : cpu;
        if (cpu > last || last >= 8 * sizeof *mask)
            return NO_CPU;
        if (lowest == NO_CPU)
            lowest = (int)cpu;
        for (; cpu <= last; cpu++)
            CPU_SET_S(cpu, sizeof *mask, mask->part);
        text = end + (*end == ',');
    }
    return lowest;
}

/* The launch has tried the same policy, and told the user if the kernel refuses it. */
void set_memory_policy(int mode, const Mask *nodes)
{
    enum { MOST_NODES = 1024 };
    plain_syscall(SYS_set_mempolicy, mode, mode ? (long)nodes : 0, mode ? MOST_NODES + 1 : 0, 0, 0, 0);
}

int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

void nap(void)
{
    nanosleep(&(struct timespec){0, MILLISECOND / 2}, NULL);
}

/* Gives the size, and ends the text with a NUL. */
size_t read_file(const char *path, char *text, size_t room)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, text, room - 1);
    if (file >= 0)
        close(file);
    size = size < 0 ? 0 : size;
    text[size] = 0;
    return size;
}

pid_t this_thread(void)
{
    return (pid_t)plain_syscall(SYS_gettid, 0, 0, 0, 0, 0, 0);
}

bool is_thread_of(pid_t process, pid_t thread)
{
    return !plain_syscall(SYS_tgkill, process, thread, 0, 0, 0, 0);
}

/* The letter that ps shows, or 0. */
char process_state(pid_t process, pid_t thread)
{
    char path[64], text[128];
    snprintf(path, sizeof path, "/proc/%d/task/%d/stat", process, thread);
    read_file(path, text, sizeof text);
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] ? name_end[2] : 0;
}

bool is_awake(pid_t process, pid_t thread)
{
    char state = process_state(process, thread);
    return state == 'R' || state == 'D';
}

typedef struct {
    uint64_t d_ino, d_off;
    unsigned short d_reclen;
    char d_type, d_name[8];
} Entry; /* as getdents64 gives it */

/* A thread with any other mask than `from` has it from the program. This may run after vfork. */
void move_threads(pid_t process, const Mask *from, const Mask *to)
{
    union {
        Entry first;
        char bytes[2048];
    } entries;
    char path[32];
    if (!memcmp(from, to, sizeof *to))
        return;
    snprintf(path, sizeof path, "/proc/%d/task", process);
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    long size;
    while ((size = plain_syscall(SYS_getdents64, folder, (long)&entries, sizeof entries, 0, 0, 0)) > 0)
        for (const char *next = entries.bytes; next < entries.bytes + size;) {
            const Entry *entry = (const void *)next;
            pid_t thread = atoi(entry->d_name);
            if (thread > 0 && has_mask(thread, from) && is_thread_of(process, thread))
                set_mask(thread, to);
            next += entry->d_reclen;
        }
    if (folder >= 0)
        close(folder);
    if (has_mask(0, from)) /* after vfork, or without /proc */
        set_mask(0, to);
}

/* So that what the calling thread opens cannot get in the way of the program's own numbers. From Linux 5.9. */
void use_private_descriptors(void)
{
    enum { CLOSE_RANGE = 436, AFTER_UNSHARING = 2 };
    plain_syscall(CLOSE_RANGE, 0, ~0U, AFTER_UNSHARING, 0, 0, 0);
}

/* A lock is on one byte of /dev/zero, which every process can open and none has to create or remove.
 *
 * It belongs to the open file, and that is kept open by a mapping and not by a descriptor. So a program that
 * closes all descriptors keeps it, a fork does not inherit it, and it ends at exec or death. */

int open_locks(void)
{
    return open("/dev/zero", O_RDWR | O_CLOEXEC);
}

static struct flock bytes(uint64_t first_key, int keys)
{
    return (struct flock){.l_type = F_WRLCK, .l_start = (off_t)(first_key & (UINTPTR_MAX >> 2)), .l_len = keys};
}

bool try_lock(int locks, uint64_t key)
{
    struct flock range = bytes(key, 1);
    return !fcntl(locks, F_OFD_SETLK, &range);
}

bool share_lock(int locks, uint64_t key)
{
    struct flock range = bytes(key, 1);
    range.l_type = F_RDLCK;
    return !fcntl(locks, F_OFD_SETLK, &range);
}

bool is_any_locked(int locks, uint64_t first_key, int keys)
{
    struct flock range = bytes(first_key, keys);
    return !fcntl(locks, F_OFD_GETLK, &range) && range.l_type != F_UNLCK;
}

/* Those that are held through `locks` itself do not count. */
int count_locks(int locks, uint64_t first_key, int keys)
{
    if (!is_any_locked(locks, first_key, keys))
        return 0;
    if (keys == 1)
        return 1;
    return count_locks(locks, first_key, keys / 2) + count_locks(locks, first_key + keys / 2, keys - keys / 2);
}

void *hold_locks(int locks)
{
    void *held = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, locks, 0);
    close(locks);
    if (held == MAP_FAILED)
        return NULL;
    madvise(held, 1, MADV_DONTFORK);
    return held;
}

void release_locks(void *held)
{
    munmap(held, 1);
}
