/* Finds the program that is about to be started, and reads from its ELF header whether it can load this library. If
 * it cannot, its loader would print an error or its sanitizer would end it. This runs before each exec, perhaps
 * after vfork, and through _linux.pyx at the launch. */
#include "executables.h"
#include "kernel.h"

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
    return !stat(path, &status) && S_ISREG(status.st_mode) && !access(path, X_OK);
}

const char *find_on_path(const char *name, const char *folders, char path[PATH_MAX])
{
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

static bool has_foreign_loader(int file, const ElfW(Phdr) *interpreter)
{
    char loader[256] = "";
    read_at(file, loader, sizeof loader - 1, interpreter->p_offset);
    return (strstr(loader, "musl") != NULL) != is_built_for_musl;
}

static bool has_text(int file, off_t start, size_t size, const char *text)
{
    char piece[256];
    size_t length = strlen(text) + 1;
    for (size_t done = 0; done < size; done += sizeof piece - length) {
        ssize_t got = read_at(file, piece, sizeof piece, start + done);
        if (got <= 0 || memmem(piece, got, text, length))
            return got > 0;
    }
    return false;
}

/* AddressSanitizer ends the program unless it is the first library: AsanCheckDynamicRTPrereqs in asan_linux.cpp.
 * Our default options turn that off, but a program's own replace them. A linker puts the names of libraries and
 * symbols into the first segment, which is at `base`. */
static bool needs_asan_first(int file, const ElfW(Phdr) *dynamic, uintptr_t base)
{
    ElfW(Dyn) entries[16];
    uintptr_t values[DT_STRSZ + 1] = {0}; /* the first for each tag */
    for (size_t done = 0; done < dynamic->p_filesz; done += sizeof entries) {
        ssize_t size = read_at(file, entries, sizeof entries, dynamic->p_offset + done);
        if (size <= 0)
            return false;
        for (const ElfW(Dyn) *entry = entries; entry < entries + size / sizeof *entry; entry++)
            if ((size_t)entry->d_tag < ARRAY_SIZE(values) && !values[entry->d_tag])
                values[entry->d_tag] = entry->d_un.d_val;
    }
    char first_library[24] = "";
    off_t names = values[DT_STRTAB] - base;
    read_at(file, first_library, sizeof first_library - 1, names + values[DT_NEEDED]);
    return (starts_with(first_library, "libasan.so") || starts_with(first_library, "libclang_rt.asan"))
           && has_text(file, names, values[DT_STRSZ], "__asan_default_options");
}

static Linkage linkage_of_file(int file)
{
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;
    if (read_at(file, &header, sizeof header, 0) != sizeof header || memcmp(header.e_ident, ELFMAG, SELFMAG))
        return LOADS_PRELOADS;
    if (header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS]
        || header.e_machine != __ehdr_start.e_machine)
        return HAS_OTHER_ARCHITECTURE;
    Linkage linkage = IS_STATIC;
    uintptr_t base = 0;
    for (off_t index = 0; index < header.e_phnum; index++) {
        if (read_at(file, &segment, sizeof segment, header.e_phoff + index * sizeof segment) != sizeof segment)
            return LOADS_PRELOADS;
        if (segment.p_type == PT_INTERP)
            linkage = has_foreign_loader(file, &segment) ? HAS_OTHER_LIBC : LOADS_PRELOADS;
        if (segment.p_type == PT_LOAD && !segment.p_offset)
            base = segment.p_vaddr;
        if (segment.p_type == PT_DYNAMIC && needs_asan_first(file, &segment, base))
            return NEEDS_SANITIZER_FIRST;
    }
    return linkage;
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
