/* As a preload, refuses to make a page of a library writable, as a sealed mapping does. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int mprotect(void *address, size_t size, int protection)
{
    errno = EPERM;
    return protection & PROT_WRITE ? -1 : (int)syscall(SYS_mprotect, address, size, protection);
}
