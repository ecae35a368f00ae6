/* team_main [spin [THREADS [MEGABYTES]] | regions | idle | policy]: with no argument, prints its team's masks as JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *team_masks(void);
void team_spin(int threads), team_repeat(void);

char *volatile memory;

static void touch(size_t megabytes)
{
    memory = malloc((megabytes << 20) + 1);
    memset(memory, 1, megabytes << 20);
}

int main(int count, char **words)
{
    const char *verb = count > 1 ? words[1] : "", *rank = getenv("OMPPLACE_RANK");
    if (!strcmp(verb, "spin")) {
        touch(count > 3 ? atoi(words[3]) : 0);
        team_spin(count > 2 ? atoi(words[2]) : 0);
    } else if (!strcmp(verb, "regions")) {
        team_repeat();
    } else if (!strcmp(verb, "idle")) {
        team_masks();
        puts("ready");
        fflush(stdout);
        pause();
    } else if (!strcmp(verb, "policy")) { /* the line of numa_maps for memory that it has just used */
        char line[4096];
        touch(8);
        FILE *maps = fopen("/proc/self/numa_maps", "r");
        while (fgets(line, sizeof line, maps))
            if (strstr(line, "anon=") && atoi(strstr(line, "anon=") + 5) >= 2048)
                fputs(line, stdout);
    } else {
        printf("{\"rank\": %s, \"teams\": [\"%s\"]}\n", rank ? rank : "0", team_masks());
    }
    return 0;
}
