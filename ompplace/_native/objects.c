/* Reads the dynamic sections of loaded programs and libraries. */
#include "common.h"

Object object_from(const struct dl_phdr_info *listing)
{
    Object object = {.path = listing->dlpi_name, .bias = listing->dlpi_addr, .start = UINTPTR_MAX};
    for (const ElfW(Phdr) *segment = listing->dlpi_phdr; segment < listing->dlpi_phdr + listing->dlpi_phnum;
         segment++) {
        uintptr_t address = object.bias + segment->p_vaddr;
        if (segment->p_type == PT_LOAD) {
            object.start = address < object.start ? address : object.start;
            object.end = address + segment->p_memsz; /* Segments are in ascending order. */
        } else if (segment->p_type == PT_DYNAMIC) {
            object.dynamic = (const void *)address;
        } else if (segment->p_type == PT_TLS) {
            object.thread_data = segment;
        } else if (segment->p_type == PT_INTERP) {
            object.interpreter = segment;
        }
    }
    return object;
}

typedef struct {
    const void *address;
    Object *object;
} Search;

static int stop_at_address(struct dl_phdr_info *listing, size_t size, void *data)
{
    Search *search = data;
    (void)size;
    *search->object = object_from(listing);
    return contains(search->object, search->address);
}

bool find_object(const void *address, Object *object)
{
#ifdef __GLIBC__
    /* A fork inherits dl_iterate_phdr's lock, held, if another thread was loading a library. So from glibc
     * 2.36 the segments come from dlinfo, and before that from the file's header if they are beside it. */
    enum { REQUEST_SEGMENTS = 11 };
    Dl_info found;
    struct link_map *map;
    if (!dladdr1(address, &found, (void **)&map, RTLD_DL_LINKMAP))
        return false;
    const ElfW(Ehdr) *header = found.dli_fbase;
    struct dl_phdr_info listing = {.dlpi_addr = map->l_addr, .dlpi_name = found.dli_fname};
    int count = dlinfo(map, REQUEST_SEGMENTS, &listing.dlpi_phdr);
    if (count <= 0) {
        dlerror();
        count = !memcmp(header, ELFMAG, SELFMAG) && header->e_phoff == sizeof *header ? header->e_phnum : 0;
        listing.dlpi_phdr = (const void *)(header + 1);
    }
    if (count) {
        listing.dlpi_phnum = (ElfW(Half))count;
        *object = object_from(&listing);
        return true;
    }
#endif
    return dl_iterate_phdr(stop_at_address, &(Search){address, object});
}

static uintptr_t number(const Object *object, long tag)
{
    for (const ElfW(Dyn) *entry = object->dynamic; entry && entry->d_tag; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* glibc relocates some of these addresses on most architectures, and musl none. */
static const void *table(const Object *object, long tag)
{
    uintptr_t address = number(object, tag);
    return (const void *)(address && address < object->bias ? address + object->bias : address);
}

static const char *text(const Object *object, size_t offset)
{
    return (const char *)table(object, DT_STRTAB) + offset;
}

const char *soname_of(const Object *object)
{
    size_t offset = number(object, DT_SONAME);
    return offset ? text(object, offset) : "";
}

bool is_runtime_name(const char *name)
{
    static const char *const stems[] = {RUNTIME_STEMS};
    const char *folder_end = strrchr(name, '/');
    name = folder_end ? folder_end + 1 : name;
    for (size_t index = 0; index < COUNT(stems); index++)
        if (starts_with(name, stems[index]) && strspn(name + strlen(stems[index]), ".-"))
            return !strstr(name, "-plugin");
    return false;
}

bool needs_a_runtime(const Object *object)
{
    for (const ElfW(Dyn) *entry = object->dynamic; entry && entry->d_tag; entry++)
        if (entry->d_tag == DT_NEEDED && is_runtime_name(text(object, entry->d_un.d_val)))
            return true;
    return false;
}

/* Positions run through the relocations of calls, and then through the others. */
bool next_reference(const Object *object, size_t *position, Reference *reference)
{
    bool has_addends = number(object, DT_RELA) || number(object, DT_PLTREL) == DT_RELA;
    size_t size = has_addends ? sizeof(ElfW(Rela)) : sizeof(ElfW(Rel));
    size_t calls = number(object, DT_PLTRELSZ) / size;
    size_t total = calls + number(object, has_addends ? DT_RELASZ : DT_RELSZ) / size;
    const char *first = table(object, DT_JMPREL), *second = table(object, has_addends ? DT_RELA : DT_REL);
    while (*position < total) {
        size_t at = (*position)++;
        const ElfW(Rel) *relocation = (const void *)(at < calls ? first + at * size : second + (at - calls) * size);
        size_t index = relocation->r_info >> (sizeof(void *) == 8 ? 32 : 8);
        if (index) {
            const ElfW(Sym) *symbol = (const ElfW(Sym) *)table(object, DT_SYMTAB) + index;
            *reference = (Reference){
                .name = text(object, symbol->st_name),
                .index = index,
                .is_own = symbol->st_shndx != SHN_UNDEF,
                .is_weak = ELF32_ST_BIND(symbol->st_info) == STB_WEAK,
                .slot = (void *const *)(object->bias + relocation->r_offset),
            };
            return true;
        }
    }
    return false;
}

#define FOLLOW(entry, field) ((entry)->field ? (const void *)((const char *)(entry) + (entry)->field) : NULL)

const char *runtime_version(const Object *object, const Reference *reference)
{
    const ElfW(Half) *versions = table(object, DT_VERSYM);
    for (const ElfW(Verneed) *file = table(object, DT_VERNEED); versions && file; file = FOLLOW(file, vn_next))
        for (const ElfW(Vernaux) *need = FOLLOW(file, vn_aux); need; need = FOLLOW(need, vna_next))
            if (need->vna_other == (versions[reference->index] & 0x7fff))
                return is_runtime_name(text(object, file->vn_file)) ? text(object, need->vna_name) : NULL;
    return NULL;
}
