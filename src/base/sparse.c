#include "base/sparse.h"

#include <errno.h>
#include <sys/mman.h>

#include "base/error.h"

void *rp__sparse_alloc(size_t size)
{
    /* mlockall(MCL_FUTURE) would make a new mapping resident, and count all of it against
     * RLIMIT_MEMLOCK. A mapping that grows from one unlocked page stays unlocked. */
    void *page =
        mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void *table = page;
    if (page != MAP_FAILED) {
        munlock(page, 1);
        madvise(page, 1, MADV_NOHUGEPAGE);
        table = mremap(page, 1, size, MREMAP_MAYMOVE);
    }
    if (table != MAP_FAILED)
        return table;
    rp__fail_errno(errno, "cannot reserve %s for a table", rp__size_text(size).text);
    if (page != MAP_FAILED)
        munmap(page, 1);
    return NULL;
}

void rp__sparse_free(void *table, size_t size)
{
    if (table != NULL)
        munmap(table, size);
}
