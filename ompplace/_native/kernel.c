/* Thin wrappers around the system calls for masks, clocks, futexes and files. They run in every hook, also after
 * vfork and in signal handlers. libc's own wrappers will not do there: they are cancellation points, or we stand in
 * for them. */
#include "kernel.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* A mask takes a kilobyte, and the stack may be a signal's. So no caller's frame gets one by inlining. */
#define OWN_FRAME __attribute__((noinline))

bool get_affinity(pid_t thread, Mask *mask)
{
    memset(mask, 0, sizeof *mask);
    return syscall(SYS_sched_getaffinity, thread, sizeof *mask, mask) > 0;
}

bool set_affinity(pid_t thread, const Mask *mask)
{
    return !syscall(SYS_sched_setaffinity, thread, sizeof *mask, mask);
}

OWN_FRAME bool has_affinity(pid_t thread, const Mask *mask)
{
    Mask current;
    return get_affinity(thread, &current) && masks_equal(&current, mask);
}

OWN_FRAME bool has_all_cpus_of(pid_t thread, const Mask *mask)
{
    Mask current;
    get_affinity(thread, &current);
    return count_common_cpus(&current, mask) == count_cpus(mask);
}

OWN_FRAME int count_own_cpus(void)
{
    Mask current;
    get_affinity(0, &current);
    return count_cpus(&current);
}

OWN_FRAME bool pin_to(pid_t thread, int cpu)
{
    Mask mask = {0};
    add_cpu(&mask, cpu);
    return set_affinity(thread, &mask);
}

OWN_FRAME bool is_pinned_to(pid_t thread, int cpu)
{
    Mask current;
    get_affinity(thread, &current);
    return count_cpus(&current) == 1 && has_cpu(&current, cpu);
}

typedef struct {
    uint64_t d_ino, d_off;
    unsigned short d_reclen;
    char d_type, d_name[];
} Entry; /* as getdents64 gives it */

/* A thread with any other mask than `from` has it from the program. */
OWN_FRAME void move_threads(const Mask *from, const Mask *to)
{
    _Alignas(Entry) char entries[512];
    int folder = open_file("/proc/self/task", O_RDONLY | O_DIRECTORY);
    long size;
    while ((size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0)
        for (const char *next = entries; next < entries + size;) {
            const Entry *entry = (const void *)next;
            pid_t thread = atoi(entry->d_name);
            /* /proc may be that of another PID namespace. */
            bool is_ours = thread > 0 && !syscall(SYS_tgkill, getpid(), thread, 0);
            if (is_ours && has_affinity(thread, from))
                set_affinity(thread, to);
            next += entry->d_reclen;
        }
    close_file(folder);
}

/* The launch has tried the same policy, and told the user if the kernel refuses it. */
void set_memory_policy(int mode, const Mask *nodes)
{
    enum { MAX_NODES = 1024 };
    syscall(SYS_set_mempolicy, mode, mode ? nodes : NULL, mode ? MAX_NODES + 1L : 0L);
}

pid_t own_thread_id(void)
{
    return (pid_t)syscall(SYS_gettid);
}

/* The kernel numbers a thread's clock by its id: make_thread_cpuclock in include/linux/posix-timers.h. */
pid_t thread_id_of(pthread_t thread)
{
    clockid_t clock;
    return pthread_getcpuclockid(thread, &clock) ? 0 : ~(clock >> 3);
}

bool has_default_scheduler(pid_t thread)
{
    return (syscall(SYS_sched_getscheduler, thread) & ~SCHED_RESET_ON_FORK) == SCHED_OTHER;
}

/* It is read in pieces, since the line of groups has no bound. */
OWN_FRAME uint64_t number_in_status(const char *label, int base)
{
    enum { LONGEST_FIELD = 64 };
    char text[2048];
    const char *line = NULL;
    int file = open_file("/proc/thread-self/status", O_RDONLY);
    for (ssize_t size = sizeof text - 1, offset = 0; !line && size == sizeof text - 1; offset += size - LONGEST_FIELD) {
        size = read_at(file, text, sizeof text - 1, offset);
        text[size > 0 ? size : 0] = 0;
        if ((line = strstr(text, label)) && !strchr(line + 1, '\n'))
            line = NULL;
    }
    close_file(file);
    return line ? strtoull(line + strlen(label), NULL, base) : 0;
}

int64_t read_clock(clockid_t clock)
{
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

void futex_wait(int *word, int value, int64_t time)
{
    struct timespec span = {time / (1000 * MS), time % (1000 * MS)};
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, time == FOR_EVER ? NULL : &span, NULL, 0);
}

void futex_wake(int *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* As libgomp's cpu_relax, so that the same number of spins takes the same time. */
void cpu_relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#endif
}

int open_file(const char *path, int flags)
{
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
}

ssize_t read_at(int file, void *buffer, size_t size, off_t offset)
{
    return lseek(file, offset, SEEK_SET) < 0 ? -1 : syscall(SYS_read, file, buffer, size);
}

/* A write past the limit on files' sizes would kill the program, by SIGXFSZ. */
static bool has_room(int file, size_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur == RLIM_INFINITY)
        return true;
    off_t end = lseek(file, 0, SEEK_END);
    return end < 0 || (rlim_t)end + size <= limit.rlim_cur;
}

/* Under journald stderr is a socket, which cannot be opened again by its name. */
void append_to_file(const char *path, const char *text)
{
    bool is_stderr = strings_equal(path, STDERR_PATH);
    int file = is_stderr ? STDERR_FILENO : open_file(path, O_WRONLY | O_APPEND | O_CREAT);
    while (has_room(file, strlen(text)) && syscall(SYS_write, file, text, strlen(text)) < 0 && errno == EINTR)
        ;
    if (!is_stderr)
        close_file(file);
}

void close_file(int file)
{
    if (file >= 0)
        syscall(SYS_close, file);
}

void *map_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Not by mincore, for which systemd's usual filter kills. */
size_t count_bytes_not_in_state(PageState page_state, const void *start, size_t size)
{
    enum { SAMPLES = 16, PAGES_A_SAMPLE = 64 };
    size_t page_size = getauxval(AT_PAGESZ), span = size / page_size - PAGES_A_SAMPLE - 1, missing = 0;
    int file = open_file("/proc/self/pagemap", O_RDONLY);
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        uint64_t entries[PAGES_A_SAMPLE] = {0};
        size_t first_page = (uintptr_t)start / page_size + span * sample / (SAMPLES - 1);
        read_at(file, entries, sizeof entries, (off_t)(first_page * sizeof *entries));
        for (size_t page = 0; page < PAGES_A_SAMPLE; page++)
            missing += !(entries[page] >> page_state & 1);
    }
    close_file(file);
    return size / (SAMPLES * PAGES_A_SAMPLE) * missing;
}
