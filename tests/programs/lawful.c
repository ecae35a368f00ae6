/* lawful CASE: does one thing that is unusual, but allowed, and prints how it went. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROUNDS = 60 };
static char *true_words[] = {"true", NULL};

static int team_of_two(void)
{
    int size = 0;
#pragma omp parallel num_threads(2) reduction(+ : size)
    size++;
    return size;
}

static int count_wrong_teams(double seconds)
{
    int wrong = 0;
    for (double end = omp_get_wtime() + seconds; omp_get_wtime() < end;)
        wrong += team_of_two() != 2;
    return wrong;
}

static int status_of(pid_t child)
{
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        ;
    return status;
}

static int in_fork(int (*work)(void))
{
    pid_t child = fork();
    if (!child)
        _exit(work());
    return status_of(child);
}

static int nothing(void)
{
    return 0;
}

static volatile sig_atomic_t respawns;

static void respawn(int signal)
{
    int saved = errno;
    (void)signal;
    while (waitpid(-1, NULL, WNOHANG) > 0)
        if (respawns++ < ROUNDS && !fork())
            _exit(0);
    errno = saved;
}

static int fork_in_handler(void)
{
    signal(SIGCHLD, respawn);
    for (int count = 0; count < 16; count++)
        if (!fork())
            _exit(0);
    while (respawns < ROUNDS)
        usleep(1000);
    return 0;
}

static void pause_runtime(void)
{
    omp_pause_resource_all(omp_pause_hard);
}

/* This early the handler is registered before any preload's, as a linked library's is. */
static void register_early(int count, char **given)
{
    if (count > 1 && !strcmp(given[1], "pause_before_fork"))
        pthread_atfork(pause_runtime, NULL, NULL);
}
__attribute__((section(".preinit_array"), used)) static void (*early)(int, char **) = register_early;

static int pause_before_fork(void)
{
    return team_of_two() + in_fork(team_of_two);
}

static int (*cancelled_work)(void), cancelled_result;

static int start_true(void)
{
    if (!fork())
        _exit(execv("/bin/true", true_words));
    return 1;
}

static void *work_when_cancelled(void *unused)
{
    pthread_cancel(pthread_self());
    cancelled_result += cancelled_work();
    pthread_testcancel();
    return unused;
}

static int under_a_cancel(void)
{
    int (*works[])(void) = {start_true, team_of_two}, status = -1;
    for (int index = 0; index < 2; index++) {
        pthread_t thread;
        cancelled_work = works[index];
        pthread_create(&thread, NULL, work_when_cancelled, NULL);
        pthread_join(thread, NULL);
    }
    wait(&status);
    return cancelled_result + team_of_two() + status;
}

static void *fork_for_ever(void *unused)
{
    while (!in_fork(nothing))
        ;
    return unused;
}

static int exec_after_raw_forks(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, fork_for_ever, NULL);
    int failures = 0;
    for (int round = 0; round < ROUNDS; round++) {
        pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (!child)
            _exit(execv("/bin/true", true_words));
        failures += status_of(child) != 0;
    }
    return failures;
}

static int raw_fork(void)
{
    return in_fork(exec_after_raw_forks);
}

static volatile int stack_status = -1;

static void start_from_handler(int signal)
{
    pid_t child = fork();
    (void)signal;
    if (!child)
        _exit(execvp("true", true_words));
    stack_status = status_of(child);
}

static int exec_true(void *unused)
{
    (void)unused;
    _exit(execv("/bin/true", true_words));
}

static void *start_in_every_way(void *unused)
{
    pid_t child;
    posix_spawnp(&child, "true", NULL, NULL, true_words, environ);
    stack_status = status_of(child) + system("true") + team_of_two();
    return unused;
}

static int small_stacks(void)
{
    size_t size = 8192, page = getpagesize();
#ifdef _SC_MINSIGSTKSZ /* The kernel's own frame grows with the CPU's registers. */
    size = size > sysconf(_SC_MINSIGSTKSZ) + 4096UL ? size : sysconf(_SC_MINSIGSTKSZ) + 4096UL;
#endif
    char *stack = mmap(NULL, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack, page, PROT_NONE);
    sigaltstack(&(stack_t){stack + page, 0, size}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = start_from_handler, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
    printf("%d ", stack_status);
    printf("%d ", status_of(clone(exec_true, stack + page + 4096, CLONE_VM | CLONE_VFORK | SIGCHLD, NULL)));
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    pthread_create(&thread, &attributes, start_in_every_way, NULL);
    pthread_join(thread, NULL);
    return stack_status;
}

static int mask_after_vfork(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    int before = omp_get_max_threads();
    pid_t child = vfork();
    if (!child) {
        sched_setaffinity(0, sizeof one, &one);
        _exit(execv("/bin/true", true_words));
    }
    return status_of(child) + before - omp_get_max_threads();
}

static void *fork_and_return(void *unused)
{
    usleep(50000);
    in_fork(nothing);
    return unused;
}

static int leave_another_thread(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, fork_and_return, NULL);
    pthread_exit(NULL);
}

static int main_thread_ends(void)
{
    return in_fork(leave_another_thread);
}

static int be_strict(void)
{
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
    return (int)syscall(SYS_exit, 0);
}

#define FORBID(number)                                                                                        \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)

/* What neither this program nor libgomp calls. */
static int forbid_and_sleep(void)
{
    enum { CLOSE_RANGE = 436 };
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        FORBID(SYS_openat),
        FORBID(SYS_pread64),
        FORBID(SYS_lseek),
        FORBID(SYS_prctl),
        FORBID(SYS_sched_setaffinity),
        FORBID(CLOSE_RANGE),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter);
    return usleep(300000);
}

static int forbid_before_a_team(void)
{
    forbid_and_sleep();
    return count_wrong_teams(0.2);
}

static int forbid_beside_a_team(void)
{
    team_of_two();
    usleep(100000);
    return forbid_before_a_team();
}

static int succeed(void)
{
    return 0;
}

static int forbid_before_a_fork(void)
{
    forbid_and_sleep();
    return in_fork(succeed);
}

static int seccomp(void)
{
    return in_fork(be_strict) + in_fork(forbid_before_a_team) + in_fork(forbid_beside_a_team)
           + forbid_before_a_fork();
}

/* The kernel allows this only to a process with one thread. */
static int enter_own_namespace(void)
{
    return setns(open("/proc/self/ns/mnt", O_RDONLY), CLONE_NEWNS) ? errno : 0;
}

static int lone_thread(void)
{
    return in_fork(enter_own_namespace);
}

static int lone_again_after_a_team(void)
{
    team_of_two();
    pause_runtime();
    usleep(200000);
    return enter_own_namespace();
}

static void *lead_a_team(void *unused)
{
    team_of_two();
    return unused;
}

/* The process must end with its last thread. */
static int outlive_a_team(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, lead_a_team, NULL);
    pthread_exit(NULL);
}

/* Such a team lasts for one region, and must not pay for a thread of ours each time. */
static int threads_in_a_nested_team(void)
{
    struct stat folder;
#pragma omp parallel if (0)
#pragma omp parallel num_threads(2)
    {
#pragma omp master
        stat("/proc/self/task", &folder);
#pragma omp barrier
    }
    return (int)folder.st_nlink;
}

static int team_ends(void)
{
    return in_fork(lone_again_after_a_team) + in_fork(outlive_a_team);
}

/* A shell or a daemon counts on the lowest free number. */
static int descriptors_beside_a_team(void)
{
    int lowest = dup(0), wrong = close(lowest);
    for (double end = omp_get_wtime() + 0.3; omp_get_wtime() < end; team_of_two()) {
        int next = dup(0);
        wrong += next != lowest;
        close(next);
    }
    return wrong;
}

/* Its reader sees the end only once no thread of the process holds the other end. */
static int pipe_closes_beside_a_team(void)
{
    int ends[2];
    char byte;
    if (pipe(ends))
        return -1;
    team_of_two();
    close(ends[1]);
    return (int)read(ends[0], &byte, 1);
}

/* A signal that every thread of the program blocks must wait for it. */
static int blocked_signal_beside_a_team(void)
{
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGTERM);
    team_of_two();
#pragma omp parallel num_threads(2)
    pthread_sigmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGTERM);
    usleep(100000);
    return sigwaitinfo(&wanted, NULL);
}

static int is_calm;

static void *crowd(void *unused)
{
    while (!__atomic_load_n(&is_calm, __ATOMIC_RELAXED))
        ;
    return unused;
}

static int crowded_for_a_while(void)
{
    pthread_t rivals[2 * omp_get_num_procs()];
    int count = sizeof rivals / sizeof *rivals, wrong = team_of_two() != 2;
    for (int index = 0; index < count; index++)
        pthread_create(&rivals[index], NULL, crowd, NULL);
    wrong += count_wrong_teams(0.3);
    __atomic_store_n(&is_calm, 1, __ATOMIC_RELAXED);
    for (int index = 0; index < count; index++)
        pthread_join(rivals[index], NULL);
    return wrong + count_wrong_teams(0.5);
}

/* One that no other process has, so that its limits count only this one. */
static uid_t unused_user(void)
{
    return 1000000 + getpid();
}

static int team_at_the_thread_limit(void)
{
    int size = 0;
    if (setuid(unused_user()))
        return 0;
    setrlimit(RLIMIT_NPROC, &(struct rlimit){3, 3});
#pragma omp parallel num_threads(3) reduction(+ : size)
    size++;
    return size;
}

static void *do_nothing(void *unused)
{
    return unused;
}

static int own_thread_at_the_limit(void)
{
    pthread_t thread;
    if (setuid(unused_user()))
        return 0;
    setrlimit(RLIMIT_NPROC, &(struct rlimit){3, 3});
    team_of_two();
    return pthread_create(&thread, NULL, do_nothing, NULL);
}

static int lock_memory(void)
{
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 << 20, 8 << 20});
    return setuid(unused_user()) || mlockall(MCL_CURRENT | MCL_FUTURE);
}

/* As setpriv does. It aborts if a second thread, which lacks the capabilities, cannot follow. */
static int change_user_and_then_group(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct rights[2];
    prctl(PR_SET_KEEPCAPS, 1);
    int failures = !!setuid(unused_user());
    syscall(SYS_capget, &header, rights);
    rights[0].effective = rights[0].permitted;
    syscall(SYS_capset, &header, rights);
    return failures + !!setgid(unused_user());
}

static int fewer_rights(void)
{
    return in_fork(team_at_the_thread_limit) + in_fork(own_thread_at_the_limit) + in_fork(lock_memory)
           + in_fork(change_user_and_then_group);
}

static int change_variables(void)
{
    int wrong = 0;
    for (int round = 0; round < 100 * ROUNDS; round++) {
        setenv("MINE", "1", 1);
        wrong += !getenv("MINE");
        unsetenv("MINE");
        wrong += !!getenv("MINE");
    }
    return wrong > 0;
}

static int setenv_while_placements_free_up(void)
{
    for (int count = 0; count < 2; count++)
        if (!fork())
            _exit(usleep(10000));
    return in_fork(change_variables);
}

/* Where libgomp would hang for its parent's threads, a fork alone is asked for no team. */
static int team_in_fork(void)
{
    alarm(100);
    return dlsym(RTLD_DEFAULT, "ompt_start_tool") ? team_of_two() != 2 : 0;
}

static int end_of_fork(pid_t child, int is_wrong)
{
    if (!child)
        _exit(is_wrong || team_in_fork());
    return status_of(child) + is_wrong;
}

static int fork_in_orphaned_loop(void)
{
    static int sum;
    pid_t child = -1;
    team_of_two();
#pragma omp for schedule(dynamic)
    for (int step = 0; step < 4; step++) {
        if (step == 1 && !(child = fork()))
            sum += team_in_fork();
        sum += step;
    }
    return end_of_fork(child, sum != 6);
}

static int fork_in_orphaned_sections(void)
{
    static int done;
    pid_t child = -1;
    team_of_two();
#pragma omp sections
    {
#pragma omp section
        done++, child = fork();
#pragma omp section
        done++;
    }
    return end_of_fork(child, done != 2);
}

static int fork_in_teams(void)
{
    static pid_t child;
    int sum = 0;
    team_of_two();
#pragma omp teams distribute num_teams(3) reduction(+ : sum)
    for (int step = 0; step < 9; step++) {
        if (step == 4)
            child = fork();
        sum += step * omp_get_num_teams() + omp_get_team_num();
    }
    return end_of_fork(child, sum != 36 * 3 + 9);
}

static int fork_in_a_team_of_one(void)
{
    pid_t child;
    team_of_two();
#pragma omp parallel num_threads(1)
    child = fork();
    return end_of_fork(child, omp_get_level());
}

static int nest_lock_across_fork(void)
{
    omp_nest_lock_t lock;
    omp_init_nest_lock(&lock);
    team_of_two();
    omp_set_nest_lock(&lock);
    pid_t child = fork();
    int is_wrong = !child && team_in_fork();
    return end_of_fork(child, is_wrong || omp_test_nest_lock(&lock) != 2);
}

static int dlerror_lasts(void)
{
    cpu_set_t cpus;
    dlopen("libnothing-of-this-name.so", RTLD_NOW);
    count_wrong_teams(0.2);
    pthread_getaffinity_np(pthread_self(), sizeof cpus, &cpus);
    int failure = system("true");
    pid_t child = fork();
    return end_of_fork(child, failure || !dlerror());
}

static int longest_command(void)
{
    static char command[32 * 4096];
    team_of_two();
    memset(command, ' ', sizeof command - 1);
    memcpy(command, "true", 4);
    return system(command) + pclose(popen(command, "r"));
}

/* The launcher that a grader has: its child may do little but start a program and end. */
static int exec_in_sandbox(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_execve, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_munmap, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof rules / sizeof *rules, rules});
    execv("/no/such/program", true_words);
    execvp("no-such-program", true_words);
    return errno != ENOENT;
}

static int sandbox_then_exec(void)
{
    team_of_two();
    return in_fork(exec_in_sandbox);
}

static const struct {
    const char *name;
    int (*run)(void);
} cases[] = {
#define CASE(name) {#name, name}
    CASE(fork_in_handler),
    CASE(pause_before_fork),
    CASE(under_a_cancel),
    CASE(raw_fork),
    CASE(small_stacks),
    CASE(mask_after_vfork),
    CASE(main_thread_ends),
    CASE(seccomp),
    CASE(lone_thread),
    CASE(setenv_while_placements_free_up),
    CASE(threads_in_a_nested_team),
    CASE(team_ends),
    CASE(descriptors_beside_a_team),
    CASE(pipe_closes_beside_a_team),
    CASE(blocked_signal_beside_a_team),
    CASE(crowded_for_a_while),
    CASE(fewer_rights),
    CASE(fork_in_orphaned_loop),
    CASE(fork_in_orphaned_sections),
    CASE(fork_in_teams),
    CASE(fork_in_a_team_of_one),
    CASE(nest_lock_across_fork),
    CASE(dlerror_lasts),
    CASE(longest_command),
    CASE(sandbox_then_exec),
};

int main(int count, char **given)
{
    alarm(100);
    for (size_t index = 0; count > 1 && index < sizeof cases / sizeof *cases; index++)
        if (!strcmp(given[1], cases[index].name))
            return printf("%d\n", cases[index].run()) < 0;
    return 2;
}
