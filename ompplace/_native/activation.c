/* Tells whether the variables of `ompplace activate` still describe this process. They last, and may reach another
 * machine or cgroup, as when sbatch carries them. This library reads no topology. Instead the launch's record names
 * the files on which it rests, with a hash of their contents. We compare that once, when a value is first needed,
 * which may be in an allocator's getenv. */
#include "activation.h"
#include "kernel.h"
#include "variables.h"

#include <fcntl.h>
#include <limits.h>
#include <strings.h>

typedef enum { UNKNOWN, IS_VALID, IS_STALE } Verdict;

static uint64_t add_file_to_hash(uint64_t hash, const char *path)
{
    unsigned char bytes[256];
    int file = open_file(path, O_RDONLY);
    for (ssize_t size, offset = 0; (size = read_at(file, bytes, sizeof bytes, offset)) > 0; offset += size)
        for (ssize_t at = 0; at < size; at++)
            hash = hash_byte(hash, bytes[at]);
    close_file(file);
    return hash;
}

/* The text is the hash, and then each absolute path after one more slash: _launch/activation.py. */
static __attribute__((noinline)) bool files_are_unchanged(const char *text)
{
    char path[PATH_MAX], *next;
    uint64_t expected = strtoull(text, &next, 16), hash = 0;
    while (*next == '/') {
        char *start = next + 1, *end = strstr(start, "//");
        next = end ? end : start + strlen(start);
        if (next - start >= PATH_MAX)
            return false;
        *(char *)mempcpy(path, start, next - start) = 0;
        hash = add_file_to_hash(hash, path);
    }
    return hash == expected;
}

static bool is_still_valid(const char *field, Verdict *verdict)
{
    KEEP_ERRNO;
    if (LOAD(*verdict) == UNKNOWN) {
        const char *text = value_in(launch_fields(), field);
        STORE(*verdict, !text || files_are_unchanged(text) ? IS_VALID : IS_STALE);
    }
    return LOAD(*verdict) == IS_VALID;
}

bool is_on_described_host(void)
{
    static Verdict verdict;
    return is_still_valid(HOST_FILES_FIELD, &verdict);
}

bool has_described_limits(void)
{
    static Verdict verdict;
    return is_still_valid(LIMIT_FILES_FIELD, &verdict);
}

/* Only in an activated shell. `run` looks at that variable itself, and its plans cannot do without the library. */
bool is_switched_off(void)
{
    static const char *const noes[] = {WORDS_FOR_NO};
    const char *value = value_in(environ, DISABLE);
    for (size_t index = 0; value && index < ARRAY_SIZE(noes); index++)
        if (!strcasecmp(value, noes[index]))
            return false;
    return value && value_in(environ, BEFORE_ACTIVATE);
}
