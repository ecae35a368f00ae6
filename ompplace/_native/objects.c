#include "objects.h"

Object object_from(const struct dl_phdr_info *listing)
{
    Object object = {.path = listing->dlpi_name, .bias = listing->dlpi_addr, .start = UINTPTR_MAX};
    for (const ElfW(Phdr) *segment = listing->dlpi_phdr; segment < listing->dlpi_phdr + listing->dlpi_phnum;
         segment++) {
        uintptr_t address = object.bias + segment->p_vaddr;
        if (segment->p_type == PT_LOAD) {
            object.start = address < object.start ? address : object.start;
            object.end = address + segment->p_memsz; /* Segments are in ascending order. */
            /* In a wheel, patchelf has added a writable segment after that of the variables, without zeros. */
            if (segment->p_flags & PF_W && segment->p_memsz > segment->p_filesz) {
                object.data_start = address;
                object.data_end = address + segment->p_filesz;
                object.variables_end = object.end;
            }
        } else if (segment->p_type == PT_DYNAMIC) {
            object.dynamic = (const void *)address;
        } else if (segment->p_type == PT_TLS) {
            object.thread_data = segment;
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

#ifdef __GLIBC__
/* From glibc 2.35. It is declared here, and weak, so that a wheel which is built on an older one still uses it. */
typedef struct {
    unsigned long long flags;
    const void *start, *end;
    struct link_map *map;
    unsigned long long rest[16];
} Mapping;
int find_mapping(const void *, Mapping *) __asm__("_dl_find_object") __attribute__((weak, visibility("default")));

static struct link_map *loaded_file(const void *address, const ElfW(Ehdr) **header)
{
    Mapping mapping;
    Dl_info symbol;
    if (find_mapping) { /* Unlike dladdr, it does not wait for another thread's dlopen. */
        if (find_mapping(address, &mapping))
            return NULL;
        *header = mapping.start;
    } else {
        if (!dladdr1(address, &symbol, (void **)&mapping.map, RTLD_DL_LINKMAP))
            return NULL;
        *header = symbol.dli_fbase;
    }
    return mapping.map;
}
#endif

bool find_object(const void *address, Object *object)
{
#ifdef __GLIBC__
    /* A fork inherits dl_iterate_phdr's lock, held, if another thread was loading a library. So from glibc
     * 2.36 the segments come from dlinfo, and before that from the file's header if they are beside it. */
    enum { REQUEST_SEGMENTS = 11 };
    const ElfW(Ehdr) *header;
    struct link_map *map = loaded_file(address, &header);
    if (!map)
        return false;
    struct dl_phdr_info listing = {.dlpi_addr = map->l_addr, .dlpi_name = map->l_name};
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

static int stop_at_consumer(struct dl_phdr_info *listing, size_t size, void *unused)
{
    Object object = object_from(listing);
    (void)size, (void)unused;
    return needs_a_runtime(&object);
}

bool has_loaded_openmp_code(bool is_fork)
{
#ifdef __GLIBC__
    if (is_fork) { /* It may have inherited the list's lock, held. */
        for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next)
            if (needs_a_runtime(&(Object){.bias = map->l_addr, .dynamic = map->l_ld}))
                return true;
        return false;
    }
#endif
    (void)is_fork;
    return dl_iterate_phdr(stop_at_consumer, NULL);
}

References references_of(const Object *object, bool with_own)
{
    /* The undefined symbols come before the first hashed one, which is given as 1 if there is none. */
    const uint32_t *hash_table = with_own ? NULL : table(object, DT_GNU_HASH);
    bool has_addends = number(object, DT_RELA) || number(object, DT_PLTREL) == DT_RELA;
    size_t step = has_addends ? sizeof(ElfW(Rela)) : sizeof(ElfW(Rel));
    const char *calls = table(object, DT_JMPREL), *others = table(object, has_addends ? DT_RELA : DT_REL);
    return (References){
        .next = calls,
        .end = calls + number(object, DT_PLTRELSZ),
        /* The second table starts with those that name no symbol. */
        .later = others + step * number(object, has_addends ? DT_RELACOUNT : DT_RELCOUNT),
        .later_end = others + number(object, has_addends ? DT_RELASZ : DT_RELSZ),
        .step = step,
        .symbols_wanted = hash_table && hash_table[1] > 1 ? hash_table[1] : SIZE_MAX,
        .bias = object->bias,
        .symbols = table(object, DT_SYMTAB),
        .strings = table(object, DT_STRTAB),
    };
}

bool next_reference(References *walk, Reference *reference)
{
    for (;; walk->next += walk->step) {
        if (walk->next >= walk->end)
            walk->next = walk->later, walk->end = walk->later_end, walk->later = walk->later_end;
        if (walk->next >= walk->end)
            return false;
        const ElfW(Rel) *relocation = (const void *)walk->next;
        size_t index = relocation->r_info >> (sizeof(void *) == 8 ? 32 : 8);
        if (index && index < walk->symbols_wanted) {
            const ElfW(Sym) *symbol = walk->symbols + index;
            *reference = (Reference){
                .name = walk->strings + symbol->st_name,
                .index = index,
                .is_own = symbol->st_shndx != SHN_UNDEF,
                .is_weak = ELF32_ST_BIND(symbol->st_info) == STB_WEAK,
                .slot = (void *const *)(walk->bias + relocation->r_offset),
            };
            walk->next += walk->step;
            return true;
        }
    }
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

static bool has_definition(const Object *object, size_t index, const char *version)
{
    const ElfW(Sym) *symbol = (const ElfW(Sym) *)table(object, DT_SYMTAB) + index;
    const ElfW(Half) *versions = table(object, DT_VERSYM);
    if (symbol->st_shndx == SHN_UNDEF)
        return false;
    for (const ElfW(Verdef) *each = table(object, DT_VERDEF); version && each; each = FOLLOW(each, vd_next))
        if (each->vd_ndx == (versions[index] & 0x7fff) && !(each->vd_flags & VER_FLG_BASE))
            return same(text(object, ((const ElfW(Verdaux) *)FOLLOW(each, vd_aux))->vda_name), version);
    return true;
}

static size_t count_symbols(const Object *object)
{
    const uint32_t *header = table(object, DT_GNU_HASH);
    if (!header)
        return ((const Elf_Symndx *)table(object, DT_HASH))[1];
    /* The table ends with the last bucket's chain, whose last entry is odd. */
    uint32_t bucket_count = header[0], first_hashed = header[1], filter_words = header[2], last = 0;
    const uint32_t *buckets = (const uint32_t *)((const ElfW(Addr) *)(header + 4) + filter_words);
    for (uint32_t index = 0; index < bucket_count; index++)
        last = buckets[index] > last ? buckets[index] : last;
    while (last && !(buckets[bucket_count + last - first_hashed] & 1))
        last++;
    return last + 1;
}

bool defines(const Object *object, const char *name, const char *version)
{
    const ElfW(Sym) *symbols = table(object, DT_SYMTAB);
    const char *strings = table(object, DT_STRTAB);
    for (size_t index = count_symbols(object); index--;)
        if (same(strings + symbols[index].st_name, name) && has_definition(object, index, version))
            return true;
    return false;
}
