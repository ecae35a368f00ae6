#include "programs.h"
#include "kernel.h"
#include "variables.h"

#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>

extern const ElfW(Ehdr) __ehdr_start; /* this library's own header */

#ifdef __GLIBC__
static const bool is_built_for_musl = false;
#else
static const bool is_built_for_musl = true;
#endif

static bool is_program(const char *path)
{
    struct stat status;
    return !stat(path, &status) && S_ISREG(status.st_mode) && status.st_mode & 0111;
}

const char *find_on_path(const char *name, char path[PATH_MAX])
{
    const char *folders = value_in(environ, "PATH");
    if (strchr(name, '/'))
        return name;
    for (folders = folders ? folders : "/bin:/usr/bin";; folders++) {
        size_t size = strcspn(folders, ":");
        if (size + strlen(name) + 2 <= PATH_MAX) {
            strcpy(stpcpy(mempcpy(path, folders, size), size ? "/" : ""), name);
            if (is_program(path))
                return path;
        }
        if (!*(folders += size))
            return NULL;
    }
}

static Linkage linkage_of_file(int file)
{
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;
    if (read_at(file, &header, sizeof header, 0) != sizeof header || memcmp(header.e_ident, ELFMAG, SELFMAG))
        return LOADS_PRELOADS;
    if (header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS]
        || header.e_machine != __ehdr_start.e_machine)
        return IS_FOREIGN;
    for (off_t index = 0; index < header.e_phnum; index++) {
        char loader[256] = "";
        if (read_at(file, &segment, sizeof segment, header.e_phoff + index * sizeof segment) != sizeof segment)
            return LOADS_PRELOADS;
        if (segment.p_type == PT_INTERP && read_at(file, loader, sizeof loader - 1, segment.p_offset) > 0) {
            bool is_for_musl = strstr(loader, "musl");
            return is_for_musl == is_built_for_musl ? LOADS_PRELOADS : IS_FOREIGN;
        }
    }
    return IS_STATIC;
}

Linkage linkage_of(const char *path)
{
    if (path && !is_program(path))
        return IS_MISSING;
    int file = path ? open_file(path, O_RDONLY) : -1;
    Linkage linkage = file < 0 ? LOADS_PRELOADS : linkage_of_file(file);
    close_file(file);
    return linkage;
}

bool is_this_program(const char *path)
{
    struct stat named, own;
    return !stat(path, &named) && !stat("/proc/self/exe", &own) && named.st_dev == own.st_dev
           && named.st_ino == own.st_ino;
}

/* It cannot after chroot, in a sandbox, or as a user who may not read it. access() leaves out the
 * capabilities that an exec would drop. */
bool can_be_preloaded(const char *path)
{
    return !access(path, R_OK);
}
