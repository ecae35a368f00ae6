/* Reads the segments, symbols and relocations of loaded ELF files from memory. This runs as libraries are loaded,
 * and tells which of them are runtimes and what each calls. dlsym and dladdr would wait for the loader's lock, and
 * cannot list a file's imports. */
#include "elf_objects.h"

static Object object_from(const struct dl_phdr_info *listing)
{
    Object object = {.path = listing->dlpi_name, .bias = listing->dlpi_addr, .start = UINTPTR_MAX};
    object.segments = listing->dlpi_phdr;
    object.segment_count = listing->dlpi_phnum;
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
                object.bss_end = object.end;
            }
        } else if (segment->p_type == PT_DYNAMIC) {
            object.dynamic = (const void *)address;
        } else if (segment->p_type == PT_TLS) {
            object.tls_segment = segment;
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
    return object_contains(search->object, search->address);
}

#ifdef __GLIBC__
/* From glibc 2.35, as struct dl_find_object in dlfcn.h. It is declared here, and weak, so that a wheel which is
 * built on an older one still uses it. */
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
    enum { REQUEST_SEGMENTS = 11 }; /* RTLD_DI_PHDR */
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

ElfW(Dyn) *dynamic_entry(const Object *object, long tag)
{
    for (const ElfW(Dyn) *entry = object->dynamic; entry && entry->d_tag; entry++)
        if (entry->d_tag == tag)
            return (ElfW(Dyn) *)entry;
    return NULL;
}

static uintptr_t dynamic_number(const Object *object, long tag)
{
    const ElfW(Dyn) *entry = dynamic_entry(object, tag);
    return entry ? entry->d_un.d_val : 0;
}

/* glibc relocates some of these addresses on most architectures (elf_get_dynamic_info), and musl none. */
static const void *dynamic_table(const Object *object, long tag)
{
    uintptr_t address = dynamic_number(object, tag);
    return (const void *)(address && address < object->bias ? address + object->bias : address);
}

static const char *dynamic_string(const Object *object, size_t offset)
{
    return (const char *)dynamic_table(object, DT_STRTAB) + offset;
}

const char *soname_of(const Object *object)
{
    size_t offset = dynamic_number(object, DT_SONAME);
    return offset ? dynamic_string(object, offset) : "";
}

const char *soname_at(const void *address)
{
#ifdef __GLIBC__
    const ElfW(Ehdr) *header;
    const struct link_map *map = loaded_file(address, &header);
    return map ? soname_of(&(Object){.bias = map->l_addr, .dynamic = map->l_ld}) : "";
#else
    Object object;
    return find_object(address, &object) ? soname_of(&object) : "";
#endif
}

bool is_runtime_name(const char *name)
{
    static const char *const stems[] = {RUNTIME_STEMS};
    const char *folder_end = strrchr(name, '/');
    name = folder_end ? folder_end + 1 : name;
    for (size_t index = 0; index < ARRAY_SIZE(stems); index++)
        if (starts_with(name, stems[index]) && strspn(name + strlen(stems[index]), ".-"))
            return !strstr(name, "-plugin");
    return false;
}

const char *needed_runtime(const Object *object)
{
    for (const ElfW(Dyn) *entry = object->dynamic; entry && entry->d_tag; entry++)
        if (entry->d_tag == DT_NEEDED && is_runtime_name(dynamic_string(object, entry->d_un.d_val)))
            return dynamic_string(object, entry->d_un.d_val);
    return NULL;
}

static int stop_at_consumer(struct dl_phdr_info *listing, size_t size, void *unused)
{
    Object object = object_from(listing);
    (void)size, (void)unused;
    return needed_runtime(&object) != NULL;
}

bool has_loaded_openmp_code(void)
{
    return dl_iterate_phdr(stop_at_consumer, NULL);
}

/* GNU's hash table of symbols: these, then a Bloom filter, the buckets, and a word for each hashed symbol. */
typedef struct {
    uint32_t bucket_count, first_hashed, filter_words, filter_shift;
} HashTable;

static const uint32_t *buckets_of(const HashTable *hashes)
{
    return (const uint32_t *)((const ElfW(Addr) *)(hashes + 1) + hashes->filter_words);
}

static bool ends_chain(const HashTable *hashes, size_t index)
{
    return buckets_of(hashes)[hashes->bucket_count + index - hashes->first_hashed] & 1;
}

/* The undefined symbols come before the first hashed one, which is given as 1 if there is none. */
static size_t end_of_imports(const Object *object)
{
    const HashTable *hashes = dynamic_table(object, DT_GNU_HASH);
    return hashes && hashes->first_hashed > 1 ? hashes->first_hashed : SIZE_MAX;
}

References references_of(const Object *object, bool with_own)
{
    bool has_addends = dynamic_number(object, DT_RELA) || dynamic_number(object, DT_PLTREL) == DT_RELA;
    size_t step = has_addends ? sizeof(ElfW(Rela)) : sizeof(ElfW(Rel));
    const char *calls = dynamic_table(object, DT_JMPREL);
    const char *others = dynamic_table(object, has_addends ? DT_RELA : DT_REL);
    return (References){
        .next = calls,
        .end = calls + dynamic_number(object, DT_PLTRELSZ),
        /* The second table starts with those that name no symbol. */
        .later = others + step * dynamic_number(object, has_addends ? DT_RELACOUNT : DT_RELCOUNT),
        .later_end = others + dynamic_number(object, has_addends ? DT_RELASZ : DT_RELSZ),
        .step = step,
        .symbols_wanted = with_own ? SIZE_MAX : end_of_imports(object),
        .bias = object->bias,
        .symbols = dynamic_table(object, DT_SYMTAB),
        .strings = dynamic_table(object, DT_STRTAB),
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
                .slot = (void **)(walk->bias + relocation->r_offset),
            };
            walk->next += walk->step;
            return true;
        }
    }
}

bool imports_any(const Object *object, bool (*is_wanted)(const char *name))
{
    References walk = references_of(object, false);
    if (walk.symbols_wanted == SIZE_MAX) {
        for (Reference reference; next_reference(&walk, &reference);)
            if (is_wanted(reference.name))
                return true;
        return false;
    }
    /* A large library has a hundred relocations for each of its imports. */
    for (size_t index = 1; index < walk.symbols_wanted; index++)
        if (is_wanted(walk.strings + walk.symbols[index].st_name))
            return true;
    return false;
}

#define FOLLOW(entry, field) ((entry)->field ? (const void *)((const char *)(entry) + (entry)->field) : NULL)

const char *runtime_version(const Object *object, const Reference *reference)
{
    const ElfW(Half) *versions = dynamic_table(object, DT_VERSYM);
    for (const ElfW(Verneed) *file = dynamic_table(object, DT_VERNEED); versions && file; file = FOLLOW(file, vn_next))
        for (const ElfW(Vernaux) *need = FOLLOW(file, vn_aux); need; need = FOLLOW(need, vna_next))
            if (need->vna_other == (versions[reference->index] & 0x7fff))
                return is_runtime_name(dynamic_string(object, file->vn_file))
                           ? dynamic_string(object, need->vna_name)
                           : NULL;
    return NULL;
}

size_t count_symbols(const Object *object)
{
    const HashTable *hashes = dynamic_table(object, DT_GNU_HASH);
    const Elf_Symndx *old_hashes = dynamic_table(object, DT_HASH);
    if (!hashes)
        return old_hashes ? old_hashes[1] : 0;
    uint32_t last = 0;
    for (uint32_t index = 0; index < hashes->bucket_count; index++)
        last = buckets_of(hashes)[index] > last ? buckets_of(hashes)[index] : last;
    while (last && !ends_chain(hashes, last))
        last++;
    return last + 1;
}

Definition symbol_at(const Object *object, size_t index)
{
    enum { HIDDEN = 0x8000 };
    ElfW(Sym) *entry = (ElfW(Sym) *)dynamic_table(object, DT_SYMTAB) + index;
    const ElfW(Half) *versions = dynamic_table(object, DT_VERSYM);
    return (Definition){dynamic_string(object, entry->st_name), entry, !versions || !(versions[index] & HIDDEN)};
}

static const ElfW(Sym) *definition_at(const Object *object, size_t index, const char *name, const char *version)
{
    Definition symbol = symbol_at(object, index);
    const ElfW(Half) *versions = dynamic_table(object, DT_VERSYM);
    if (symbol.entry->st_shndx == SHN_UNDEF || !strings_equal(symbol.name, name))
        return NULL;
    bool fits = symbol.is_default;
    for (const ElfW(Verdef) *each = dynamic_table(object, DT_VERDEF); version && each; each = FOLLOW(each, vd_next))
        if (each->vd_ndx == (versions[index] & 0x7fff) && !(each->vd_flags & VER_FLG_BASE)) {
            const ElfW(Verdaux) *defined = FOLLOW(each, vd_aux);
            fits = strings_equal(dynamic_string(object, defined->vda_name), version);
        }
    return fits ? symbol.entry : NULL;
}

const ElfW(Sym) *find_symbol_entry(const Object *object, const char *name, const char *version)
{
    const HashTable *hashes = dynamic_table(object, DT_GNU_HASH);
    const ElfW(Sym) *found = NULL;
    if (!hashes) {
        for (size_t index = count_symbols(object); !found && index--;)
            found = definition_at(object, index, name, version);
        return found;
    }
    uint32_t hash = 5381; /* _dl_new_hash in glibc */
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + (unsigned char)*letter;
    size_t index = hashes->bucket_count ? buckets_of(hashes)[hash % hashes->bucket_count] : 0;
    while (index && !(found = definition_at(object, index, name, version)) && !ends_chain(hashes, index))
        index++;
    return found;
}

void *find_symbol(const Object *object, const char *name, const char *version)
{
    const ElfW(Sym) *entry = find_symbol_entry(object, name, version);
    return entry ? (void *)(object->bias + entry->st_value) : NULL;
}
