/* Makes the read-only tables of a loaded file writable, and then read-only again. This runs while we rebind a
 * library's calls or install stubs, since the loader has write-protected those tables by then (RELRO). */
#include "protection.h"

#include <sys/auxv.h>
#include <sys/mman.h>

static uintptr_t page_of(uintptr_t address)
{
    return address & -getauxval(AT_PAGESZ);
}

/* Without an address, the first of that type. */
static const ElfW(Phdr) *find_segment(const Object *object, unsigned type, const void *address)
{
    for (const ElfW(Phdr) *each = object->segments; each < object->segments + object->segment_count; each++)
        if (each->p_type == type && (!address || (uintptr_t)address - object->bias - each->p_vaddr < each->p_memsz))
            return each;
    return NULL;
}

bool is_in_data(const Object *object, const void *address)
{
    const ElfW(Phdr) *segment = find_segment(object, PT_LOAD, address);
    return segment && segment->p_flags & PF_W;
}

/* Pages with code stay executable throughout. A system that forbids writable code would not give that back. */
static bool add_write_permission(const Pages *pages)
{
    return !pages->size || !mprotect((void *)pages->start, pages->size, pages->protection | PROT_WRITE);
}

/* The loader has made these read-only after relocation, with both ends rounded down: _dl_protect_relro. */
bool make_relro_writable(const Object *object, Pages *pages)
{
    const ElfW(Phdr) *relro = find_segment(object, PT_GNU_RELRO, NULL);
    uintptr_t start = relro ? object->bias + relro->p_vaddr : 0, end = relro ? start + relro->p_memsz : 0;
    *pages = (Pages){page_of(start), page_of(end) - page_of(start), PROT_READ};
    return add_write_permission(pages);
}

bool make_writable(const Object *object, const void *address, size_t size, Pages *pages)
{
    const ElfW(Phdr) *segment = find_segment(object, PT_LOAD, address);
    if (!segment)
        return false;
    if (segment->p_flags & PF_W)
        return make_relro_writable(object, pages);
    uintptr_t start = page_of((uintptr_t)address);
    *pages = (Pages){start, (uintptr_t)address + size - start, PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0)};
    return add_write_permission(pages);
}

void restore_protection(const Pages *pages)
{
    if (pages->size)
        mprotect((void *)pages->start, pages->size, pages->protection);
}
