/* Reads and changes environment variables without getenv, setenv or malloc. We interpose the first two, and an
 * allocator may be calling us as it starts. The readers run anywhere, and the writers only before main or in a
 * fresh fork. */
#include "variables.h"
#include "kernel.h"

#include <limits.h>

static StringList find_entry(StringList environment, const char *prefix, const char *name)
{
    size_t skip = strlen(prefix), size = strlen(name);
    for (; environment && *environment; environment++) {
        const char *entry = *environment;
        if (!strncmp(entry, prefix, skip) && !strncmp(entry + skip, name, size) && entry[skip + size] == '=')
            return environment;
    }
    return NULL;
}

static const char *value_at(StringList entry)
{
    return entry ? strchr(*entry, '=') + 1 : NULL;
}

const char *value_in(StringList environment, const char *name)
{
    return value_at(find_entry(environment, "", name));
}

int number_in(StringList environment, const char *name)
{
    const char *value = value_in(environment, name);
    if (value)
        value += strspn(value, " \t\n+");
    return value && *value >= '0' && *value <= '9' ? atoi(value) & INT32_MAX : NO_NUMBER;
}

const char *users_value(StringList environment, const char *name)
{
    return value_at(find_entry(environment, USER_PREFIX, name));
}

bool is_set_by_launch(StringList environment, const char *name)
{
    StringList entry = find_entry(environment, "", name);
    for (const char *given = value_in(environment, GIVEN); entry && given && *given;) {
        size_t size = strcspn(given, GIVEN_SEPARATOR);
        if (!strncmp(*entry, given, size) && !(*entry)[size])
            return true;
        given += size + (given[size] != 0);
    }
    return false;
}

bool is_set_by_program(StringList environment, const char *name)
{
    return value_in(environment, name) && !is_set_by_launch(environment, name);
}

/* OMP_PROC_BIND names no CPUs. */
bool has_own_places(StringList environment)
{
    static const char *const names[] = {BINDING_VARIABLES};
    for (size_t index = 0; index < ARRAY_SIZE(names); index++)
        if (!strings_equal(names[index], OMP_PROC_BIND) && is_set_by_program(environment, names[index]))
            return true;
    return false;
}

bool makes_libgomp_bind(StringList environment)
{
    const char *policy = value_in(environment, OMP_PROC_BIND);
    if (policy && *policy)
        return !strcasestr(policy, "false");
    return value_in(environment, OMP_PLACES) || value_in(environment, GOMP_CPU_AFFINITY);
}

void replace_entry(const char *entry, const char *replacement)
{
    for (char **each = environ; each && *each; each++)
        if (*each == entry)
            STORE(*each, (char *)replacement);
}

bool is_one_of(const char *name, const char *const *names)
{
    while (*names && !strings_equal(name, *names))
        names++;
    return *names;
}

void *allocate_permanent(size_t size)
{
    static _Alignas(char *) char first_block[16384]; /* enough for all but the largest plans */
    static size_t used;
    size += sizeof(char *) - size % sizeof(char *);
    if (size > sizeof first_block - used)
        return map_memory(size);
    used += size;
    return first_block + used - size;
}

char *copy_permanent(const char *text)
{
    char *copy = text ? allocate_permanent(strlen(text) + 1) : NULL;
    return copy ? strcpy(copy, text) : "";
}

static void add_entry(char *text)
{
    size_t count = 0;
    while (environ && environ[count])
        count++;
    char **longer = allocate_permanent((count + 2) * sizeof *longer);
    if (!longer)
        return;
    for (size_t index = 0; index < count; index++)
        longer[index] = environ[index];
    longer[count] = text;
    environ = longer;
}

void set_variable(const char *name, const char *value)
{
    char **entry = (char **)find_entry(environ, "", name);
    if (!value) {
        for (; entry && *entry; entry++)
            entry[0] = entry[1];
        return;
    }
    char *text = allocate_permanent(strlen(name) + strlen(value) + 2);
    if (!text)
        return;
    stpcpy(stpcpy(stpcpy(text, name), "="), value);
    if (entry)
        *entry = text;
    else
        add_entry(text);
}

const char *absolute_path_in(const char *name)
{
    const char *path = copy_permanent(value_in(environ, name));
    char *whole = *path && *path != '/' ? allocate_permanent(PATH_MAX + strlen(path) + 1) : NULL;
    if (!whole || !getcwd(whole, PATH_MAX))
        return path;
    set_variable(name, strcat(strcat(whole, "/"), path));
    return whole;
}

/* The first character separates the fields, and follows the last one: `packed` in _protocol.py. */
static StringList split_record(const char *record)
{
    char *rest = copy_permanent(record), separator[] = {*rest, 0};
    size_t count = 0;
    for (const char *letter = rest; *letter; letter++)
        count += *letter == *separator;
    char **fields = allocate_permanent((count + 1) * sizeof *fields);
    for (size_t index = 0; fields && index < count; index++)
        fields[index] = strsep(&rest, separator);
    return fields;
}

StringList launch_fields(void)
{
    static StringList fields;
    if (!fields && environ) /* A sanitizer calls getenv before libc has set that. */
        fields = split_record(value_in(environ, LAUNCH));
    return fields;
}
