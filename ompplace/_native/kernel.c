/* Masks and locks, straight from the kernel. */
#include "worker.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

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

static bool is_any_locked(int locks, uint64_t first_key, int keys)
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
