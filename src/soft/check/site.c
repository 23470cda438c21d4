#include "soft/check/site.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <unwind.h>

#include "base/fd.h"
#include "soft/check/annotate.h"
#include "soft/check/device.h"

#define SITES_MAX 16384U
#define BUCKETS 1024U
#define FRAME_BYTES_MAX (64U << 10)
#define FRAMES_SHOWN 4U

static struct rp__site *buckets[BUCKETS];
static uint32_t site_count;
static struct rp__site unknown;
static bool under_valgrind;

/* Loaded on demand, as glibc's backtrace() does, so that programs need not link libgcc_s. */
static struct {
    _Unwind_Reason_Code (*backtrace)(_Unwind_Trace_Fn visit, void *argument);
    uintptr_t (*address)(struct _Unwind_Context *context);
    uintptr_t (*stack_pointer)(struct _Unwind_Context *context);
} unwinder;

void rp__sites_open(void)
{
    under_valgrind = check_under_valgrind();
    void *library = dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL)
        return;
    void *const functions[] = {dlsym(library, "_Unwind_Backtrace"), dlsym(library, "_Unwind_GetIP"),
                               dlsym(library, "_Unwind_GetCFA")};
    _Static_assert(sizeof functions == sizeof unwinder, "one symbol for each member");
    if (functions[0] != NULL && functions[1] != NULL && functions[2] != NULL)
        memcpy(&unwinder, functions, sizeof unwinder);
}

/* ---- Recording ---- */

struct walk {
    struct rp__site *site;
    uintptr_t caller;
    uintptr_t below; /* the stack pointer of the frame visited last */
};

/* The word may be uninitialised, or in one of AddressSanitizer's redzones. */
__attribute__((no_sanitize("address"))) static uintptr_t stack_word(const uintptr_t *slot)
{
    if (RP__LIKELY(!under_valgrind))
        return *slot;
    uintptr_t word = *slot;
    check_define(&word, sizeof word);
    return word;
}

/* A return address is saved in the frame of the function that was called. */
static const uintptr_t *find_slot(uintptr_t address, uintptr_t bottom, uintptr_t top)
{
    for (uintptr_t at = top; at > bottom && top - at < FRAME_BYTES_MAX;) {
        at -= sizeof address;
        if (stack_word((const uintptr_t *)at) == address)
            return (const uintptr_t *)at;
    }
    return NULL;
}

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *argument)
{
    struct walk *walk = argument;
    struct rp__site *site = walk->site;
    const uintptr_t address = unwinder.address(context);
    const uintptr_t top = unwinder.stack_pointer(context);
    /* A frame that is not just above the last one is on another stack, which may not last. */
    if (address == 0 || (site->count != 0 && top - walk->below > 16 * FRAME_BYTES_MAX))
        return _URC_END_OF_STACK;
    if (site->count != 0 || address == walk->caller) {
        site->frames[site->count].address = address;
        site->frames[site->count++].slot = find_slot(address, walk->below, top);
    }
    walk->below = top;
    return site->count < RP__SITE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

RP__COLD static struct rp__site *record(struct rp__site **bucket, uintptr_t stack, uintptr_t caller)
{
    struct rp__site *site = site_count < SITES_MAX ? calloc(1, sizeof *site) : NULL;
    if (site == NULL)
        return &unknown;
    if (unwinder.backtrace != NULL)
        unwinder.backtrace(add_frame, &(struct walk){site, caller, stack});
    site->frames[0].address = caller;
    site->count = RP__MAX(site->count, 1);
    site->stack = stack;
    site->next = *bucket;
    site_count++;
    return *bucket = site;
}

static bool is_on_stack(const struct rp__site *site)
{
    for (uint32_t i = 0; i < site->count; i++)
        if (site->frames[i].slot != NULL &&
            stack_word(site->frames[i].slot) != site->frames[i].address)
            return false;
    return true;
}

RP__NOINLINE struct rp__site *rp__site_here(const void *caller)
{
    const uintptr_t stack = (uintptr_t)__builtin_frame_address(0);
    struct rp__site **bucket = &buckets[(stack / 16 ^ (uintptr_t)caller) % BUCKETS];
    for (struct rp__site **link = bucket, *site; (site = *link) != NULL; link = &site->next) {
        if (site->stack != stack || site->frames[0].address != (uintptr_t)caller ||
            !is_on_stack(site))
            continue;
        *link = site->next;
        site->next = *bucket;
        return *bucket = site;
    }
    return record(bucket, stack, (uintptr_t)caller);
}

/* ---- Naming ---- */

struct frame {
    uintptr_t address;
    uintptr_t offset; /* in its module, as addr2line takes it */
    char module[256];
    char function[96];
    bool in_shared_library; /* this library's, that is */
};

static bool holds(const struct dl_phdr_info *module, uintptr_t address)
{
    for (size_t i = 0; i < module->dlpi_phnum; i++)
        if (module->dlpi_phdr[i].p_type == PT_LOAD &&
            address - module->dlpi_addr - module->dlpi_phdr[i].p_vaddr <
                module->dlpi_phdr[i].p_memsz)
            return true;
    return false;
}

/* dladdr() would wait for a thread that is running a library's constructors, which may be posting.
 */
static int find_module(struct dl_phdr_info *module, size_t size, void *argument)
{
    (void)size;
    struct frame *frame = argument;
    if (!holds(module, frame->address))
        return 0;
    const bool is_program = module->dlpi_name == NULL || strstr(module->dlpi_name, ".so") == NULL;
    frame->offset = frame->address - module->dlpi_addr;
    frame->in_shared_library = !is_program && holds(module, (uintptr_t)&unknown);
    if (!is_program || readlink("/proc/self/exe", frame->module, sizeof frame->module - 1) < 0)
        snprintf(frame->module, sizeof frame->module, "%s",
                 module->dlpi_name != NULL ? module->dlpi_name : "");
    return 1;
}

/* Null unless the file has all of that range, suitably aligned. */
static const void *part_of(struct rp__span file, uint64_t offset, uint64_t length, size_t alignment)
{
    return offset <= file.length && length <= file.length - offset && offset % alignment == 0
               ? file.at + offset
               : NULL;
}

static void search_table(struct rp__span file, const ElfW(Shdr) * table, const ElfW(Shdr) * strings,
                         struct frame *frame)
{
    const ElfW(Sym) *symbols = part_of(file, table->sh_offset, table->sh_size, sizeof(uintptr_t));
    const char *names = part_of(file, strings->sh_offset, strings->sh_size, 1);
    for (size_t i = 0; symbols != NULL && names != NULL && i < table->sh_size / sizeof *symbols;
         i++) {
        const ElfW(Sym) *symbol = &symbols[i];
        if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_name < strings->sh_size &&
            frame->offset - symbol->st_value < symbol->st_size)
            snprintf(frame->function, sizeof frame->function, "%.*s",
                     (int)RP__MIN(strings->sh_size - symbol->st_name, sizeof frame->function - 1),
                     names + symbol->st_name);
    }
}

static void search_file(struct rp__span file, struct frame *frame)
{
    const ElfW(Ehdr) *header = part_of(file, 0, sizeof *header, 1);
    if (header == NULL)
        return;
    const ElfW(Shdr) *sections =
        part_of(file, header->e_shoff, header->e_shnum * sizeof *sections, sizeof(uintptr_t));
    for (size_t i = 0; sections != NULL && i < header->e_shnum; i++)
        if ((sections[i].sh_type == SHT_SYMTAB || sections[i].sh_type == SHT_DYNSYM) &&
            sections[i].sh_link < header->e_shnum)
            search_table(file, &sections[i], &sections[sections[i].sh_link], frame);
}

/* The loader knows only exported names, so this reads the module's file. */
static void identify(struct frame *frame, uintptr_t return_address)
{
    *frame = (struct frame){.address = return_address - 1, .offset = return_address - 1};
    dl_iterate_phdr(find_module, frame);
    struct stat status;
    int fd = rp__fd_adopt(open(frame->module, O_RDONLY | O_CLOEXEC));
    char *file = fd >= 0 && fstat(fd, &status) == 0
                     ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0)
                     : MAP_FAILED;
    rp__fd_close(&fd);
    if (file == MAP_FAILED)
        return;
    search_file((struct rp__span){file, (size_t)status.st_size}, frame);
    munmap(file, (size_t)status.st_size);
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The first frame outside the outermost public call. The inline verbs are compiled into the
 * program, and so is a static library. */
static uint32_t first_of_program(const struct rp__site *site)
{
    uint32_t first = 0;
    for (uint32_t i = 0; i + 1 < site->count; i++) {
        struct frame frame;
        identify(&frame, site->frames[i].address);
        if ((i == first && (frame.in_shared_library || starts_with(frame.function, "ibv_"))) ||
            (starts_with(frame.function, "rp_") && !starts_with(frame.function, "rp__")))
            first = i + 1;
    }
    return first;
}

void rp__site_write(struct rp__writer *writer, const struct rp__site *site)
{
    const uint32_t first = first_of_program(site);
    if (site->count == 0)
        rp__write(writer, "an unknown place");
    for (uint32_t i = first; i < RP__MIN(site->count, first + FRAMES_SHOWN); i++) {
        struct frame frame;
        identify(&frame, site->frames[i].address);
        rp__write(writer, "%s%s%s(%s+%#" PRIxPTR ")", i == first ? "" : ", from ", frame.function,
                  frame.function[0] != '\0' ? " " : "", frame.module, frame.offset);
        if (strcmp(frame.function, "main") == 0)
            return;
    }
}

struct rp__site *rp__site_of_creation(const void *caller)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(caller);
    rp__unlock(&rp__check_lock, hold);
    return site;
}
