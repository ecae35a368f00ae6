/* Looks at the program that a wrapper is about to start. This may run after vfork. */
#include "worker.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>

extern const ElfW(Ehdr) __ehdr_start; /* this library's own header */

static int open_program(const char *path)
{
    struct stat status;
    bool is_program = !stat(path, &status) && S_ISREG(status.st_mode) && status.st_mode & 0111;
    return is_program ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

static int open_on_path(const char *name)
{
    char path[PATH_MAX];
    const char *folders = value_in(environ, "PATH");
    for (folders = folders ? folders : "/bin:/usr/bin";; folders++) {
        size_t size = strcspn(folders, ":");
        if (size + strlen(name) + 2 <= sizeof path) {
            strcpy(stpcpy(mempcpy(path, folders, size), size ? "/" : ""), name);
            int file = open_program(path);
            if (file >= 0)
                return file;
        }
        if (!*(folders += size))
            return -1;
    }
}

static bool has_a_runtime_inside(int file)
{
    off_t size = lseek(file, 0, SEEK_END);
    void *content = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (content == MAP_FAILED)
        return false;
    bool found = memmem(content, size, OMP_PLACES, strlen(OMP_PLACES));
    munmap(content, size);
    return found;
}

static bool is_fit(int file)
{
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;
    if (pread(file, &header, sizeof header, 0) != sizeof header || memcmp(header.e_ident, ELFMAG, SELFMAG))
        return true; /* a script */
    if (header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS]
        || header.e_machine != __ehdr_start.e_machine)
        return false;
    for (off_t index = 0; index < header.e_phnum; index++) {
        char loader[256] = "";
        if (pread(file, &segment, sizeof segment, header.e_phoff + index * sizeof segment) != sizeof segment)
            return true;
        if (segment.p_type == PT_INTERP && pread(file, loader, sizeof loader - 1, segment.p_offset) > 0)
#ifdef __GLIBC__
            return !strstr(loader, "musl");
#else
            return strstr(loader, "musl");
#endif
    }
    return !has_a_runtime_inside(file); /* A static program without one passes the plan on. */
}

/* False for a program that cannot load this library, and would fail to start or pin its threads unchecked. */
bool can_keep_the_rules(const char *path, bool search)
{
    int file = !path ? -1 : search && !strchr(path, '/') ? open_on_path(path) : open_program(path);
    if (file < 0)
        return true;
    bool result = is_fit(file);
    close(file);
    return result;
}
