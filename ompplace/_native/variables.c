#include "variables.h"
#include "kernel.h"

#include <limits.h>

static List find_entry(List environment, const char *prefix, const char *name)
{
    size_t skip = strlen(prefix), size = strlen(name);
    for (; environment && *environment; environment++) {
        const char *entry = *environment;
        if (!strncmp(entry, prefix, skip) && !strncmp(entry + skip, name, size) && entry[skip + size] == '=')
            return environment;
    }
    return NULL;
}

static const char *value_at(List entry)
{
    return entry ? strchr(*entry, '=') + 1 : NULL;
}

const char *value_in(List environment, const char *name)
{
    return value_at(find_entry(environment, "", name));
}

int number_in(List environment, const char *name)
{
    const char *value = value_in(environment, name);
    if (value)
        value += strspn(value, " \t\n+");
    return value && *value >= '0' && *value <= '9' ? atoi(value) & INT32_MAX : NO_NUMBER;
}

const char *users_value(List environment, const char *name)
{
    return value_at(find_entry(environment, USER_PREFIX, name));
}

bool is_as_given(List environment, const char *name)
{
    List entry = find_entry(environment, "", name);
    for (const char *given = value_in(environment, GIVEN); entry && given && *given;) {
        size_t size = strcspn(given, GIVEN_SEPARATOR);
        if (!strncmp(*entry, given, size) && !(*entry)[size])
            return true;
        given += size + (given[size] != 0);
    }
    return false;
}

bool is_programs_own(List environment, const char *name)
{
    return value_in(environment, name) && !is_as_given(environment, name);
}

/* OMP_PROC_BIND names no CPUs. */
bool has_own_places(List environment)
{
    static const char *const names[] = {BINDING_VARIABLES};
    for (size_t index = 0; index < COUNT(names); index++)
        if (!same(names[index], OMP_PROC_BIND) && is_programs_own(environment, names[index]))
            return true;
    return false;
}

bool makes_libgomp_bind(List environment)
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
    while (*names && !same(name, *names))
        names++;
    return *names;
}

void *lasting_memory(size_t size)
{
    static _Alignas(char *) char first_block[16384]; /* enough for all but the largest plans */
    static size_t used;
    size += sizeof(char *) - size % sizeof(char *);
    if (size > sizeof first_block - used)
        return map_memory(size);
    used += size;
    return first_block + used - size;
}

char *lasting_copy(const char *text)
{
    char *copy = text ? lasting_memory(strlen(text) + 1) : NULL;
    return copy ? strcpy(copy, text) : "";
}

static void add_entry(char *text)
{
    size_t count = 0;
    while (environ && environ[count])
        count++;
    char **longer = lasting_memory((count + 2) * sizeof *longer);
    if (!longer)
        return;
    for (size_t index = 0; index < count; index++)
        longer[index] = environ[index];
    longer[count] = text;
    environ = longer;
}

void set_own_variable(const char *name, const char *value)
{
    char **entry = (char **)find_entry(environ, "", name);
    if (!value) {
        for (; entry && *entry; entry++)
            entry[0] = entry[1];
        return;
    }
    char *text = lasting_memory(strlen(name) + strlen(value) + 2);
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
    const char *path = lasting_copy(value_in(environ, name));
    char *whole = *path && *path != '/' ? lasting_memory(PATH_MAX + strlen(path) + 1) : NULL;
    if (!whole || !getcwd(whole, PATH_MAX))
        return path;
    set_own_variable(name, strcat(strcat(whole, "/"), path));
    return whole;
}

void strip_carriage_returns(void)
{
    const char *cpus = value_in(environ, CPUS);
    if (!cpus || !strchr(cpus, '\r'))
        return;
    for (char **entry = environ; *entry; entry++) {
        size_t size = strlen(*entry);
        char *copy = size && (*entry)[size - 1] == '\r' ? lasting_copy(*entry) : "";
        if (*copy) {
            copy[size - 1] = 0;
            *entry = copy;
        }
    }
}
