/* What the Cython modules need from the compiler and the system, with stand-ins where it is absent. */
#ifndef OMPPLACE_PLATFORM_H
#define OMPPLACE_PLATFORM_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define op_lowest_bit(word) __builtin_ctzll(word)
#define op_count_bits(word) __builtin_popcountll(word)
#else
static inline int op_count_bits(uint64_t word)
{
    int count = 0;
    for (; word; word &= word - 1)
        count++;
    return count;
}
#define op_lowest_bit(word) op_count_bits(((word) & (0 - (word))) - 1)
#endif

#ifdef _WIN32
#define OP_CWD (-1)
#define op_open(folder, path) (errno = ENOSYS, -1)
#define op_read(file, buffer, size) (errno = ENOSYS, -1)
#define op_read_at(file, buffer, size, offset) (errno = ENOSYS, -1)
#define op_close(file) ((void)0)
#else
#include <fcntl.h>
#include <unistd.h>
#define OP_CWD AT_FDCWD
/* Without O_NONBLOCK a FIFO in a file's place would hang the reader. */
#define op_open(folder, path) openat(folder, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
#define op_read(file, buffer, size) read(file, buffer, size)
#define op_read_at(file, buffer, size, offset) pread(file, buffer, size, (off_t)(offset))
#define op_close(file) ((void)close(file))
#endif

#ifdef __linux__
#include <sys/prctl.h>
#include <sys/syscall.h>
#define op_set_mempolicy(mode, mask, bits) syscall(SYS_set_mempolicy, mode, mask, (unsigned long)(bits))
#define op_get_mempolicy(mode, mask, bits) syscall(SYS_get_mempolicy, mode, mask, (unsigned long)(bits), 0L, 0L)
#define op_die_with_parent(signal) prctl(PR_SET_PDEATHSIG, (unsigned long)(signal))
#define op_adopt_orphans() prctl(PR_SET_CHILD_SUBREAPER, 1UL)
#define op_get_robust_list(thread, head, size) syscall(SYS_get_robust_list, thread, head, size)

#include <signal.h>
#include <sys/wait.h>

/* A seccomp filter may kill for a call, so a throwaway process makes it. Gives 0, the error, or -1 for death. */
static inline int op_try_call(long number)
{
    int status = 0;
    /* Unlike fork, this runs no library's handler, and the child's end sends no signal. */
    pid_t child = prctl(PR_GET_SECCOMP) > 0 ? (pid_t)syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L) : -1;
    if (!child) {
        prctl(PR_SET_DUMPABLE, 0L);
        signal(SIGSYS, SIG_DFL);
        _exit(syscall(number, 0L, 0L, 0L) ? errno : 0);
    }
    while (child > 0 && waitpid(child, &status, __WALL) < 0 && errno == EINTR)
        ;
    return WIFEXITED(status) ? WEXITSTATUS(status) : -(WTERMSIG(status) == SIGSYS);
}

static inline int op_forbids_masks(void)
{
    int outcome = op_try_call(SYS_sched_setaffinity);
    return outcome && outcome != EINVAL; /* the kernel's own answer to an empty mask */
}

#define op_kills_for_policies() (op_try_call(SYS_set_mempolicy) < 0)
#else
#define op_set_mempolicy(mode, mask, bits) (errno = ENOSYS, -1)
#define op_get_mempolicy(mode, mask, bits) (errno = ENOSYS, -1)
#define op_die_with_parent(signal) (errno = ENOSYS, -1)
#define op_adopt_orphans() (errno = ENOSYS, -1)
#define op_get_robust_list(thread, head, size) (errno = ENOSYS, -1)
#define op_forbids_masks() 0
#define op_kills_for_policies() 0
#endif

#endif
