/* Preloaded, it makes a mapping that may not be accessed anonymous, so that it keeps no file open.
 * With FORGETS=devices it does so only for devices, as Linux 7.4 does for /dev/zero. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

void *mmap(void *address, size_t size, int access, int flags, int file, off_t offset)
{
    struct stat status;
    if (access == PROT_NONE && !fstat(file, &status)
        && (S_ISCHR(status.st_mode) || strcmp(getenv("FORGETS"), "devices")))
        flags |= MAP_ANONYMOUS, file = -1, offset = 0;
    return (void *)syscall(SYS_mmap, address, size, access, flags, file, offset);
}
