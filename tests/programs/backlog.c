/* backlog THREADS WAITERS PERCENT: runs delays.c for a minute on a team, some of whose threads wait for that part
 * of their time. Prints after how many readings it would sleep, or 0, and the most files that a reading took. */
#define pread made_up_figures
#include "schedstat.c"

static int64_t now = 1000 * MS;
static int size, waiters, percent, files_read;

int64_t read_clock(clockid_t clock) { return clock == CLOCK_MONOTONIC ? now : 0; }
bool writes_to_stderr(void) { return false; }
pid_t own_thread_id(void) { return 1; }
int open_file(const char *path, int flags) { return atoi(path + strlen("/proc/self/task/")); }
void close_file(int file) {}
void note_busy_thread(int position, pid_t thread) {}

ssize_t made_up_figures(int thread, void *text, size_t room, off_t offset)
{
    files_read++;
    return snprintf(text, room, "0 %lld 1", (long long)(thread <= waiters ? now * percent / 100 : 0));
}

int list_team_threads(WatchedThread listed[MAX_TEAM_THREADS])
{
    for (int thread = 0; thread < size; thread++)
        listed[thread] = (WatchedThread){thread + 1, true};
    return size;
}

int main(int count, char **words)
{
    int readings = 1, most_files = 0;
    size = atoi(words[1]), waiters = atoi(words[2]), percent = atoi(words[3]);
    has_own_files = true;
    for (reset_schedstat(0); readings <= 2000; readings++) {
        now += 30 * MS;
        files_read = 0;
        SchedstatReading reading = read_schedstat();
        most_files = files_read > most_files ? files_read : most_files;
        if (reading.team_delay >= HEAVY_DELAY)
            break;
    }
    printf("%d %d\n", readings <= 2000 ? readings : 0, most_files);
    return 0;
}
