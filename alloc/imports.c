#include "imports.h"

#include "host.h"
#include "pages.h"
#include "pending.h"

kintsu_status import_create(struct device *dev, uint64_t bytes, struct import **out) {
    struct import *import = host_alloc(sizeof *import);
    if (!import) return KINTSU_ERR_HOST_MEMORY;
    kintsu_status status =
        ledger_reserve(&dev->ledger, bytes, dev->info.granularity, &import->addr);
    if (status != KINTSU_OK) {
        host_free(import);
        return status;
    }
    import->reserved_bytes = bytes;
    list_append(&dev->imports, &import->link);
    *out = import;
    return KINTSU_OK;
}

kintsu_status import_add_page(struct device *dev, struct import *import, int fd, uint64_t bytes) {
    if (!bytes || bytes > import->reserved_bytes - import->mapped_bytes)
        return fail(KINTSU_ERR_ARGUMENT, "the shared pages do not add up to their block");
    TRY(ARRAY_RESERVE(import->pages, import->pages.count + 1));
    struct page page = {.addr = import->addr + import->mapped_bytes, .size = bytes};
    TRY(ledger_import(&dev->ledger, fd, bytes, &page.handle));
    kintsu_status status = ledger_map(&dev->ledger, page.addr, bytes, page.handle);
    if (status != KINTSU_OK) {
        ledger_release(&dev->ledger, page.handle);
        return status;
    }
    import->pages.items[import->pages.count++] = page;
    import->mapped_bytes += bytes;
    return ledger_set_access(&dev->ledger, page.addr, bytes, dev->access_mask);
}

void import_destroy(struct device *dev, struct import *import) {
    pages_give_back(dev, import->pages.items, import->pages.count);
    ledger_unreserve(&dev->ledger, import->addr, import->reserved_bytes);
    list_remove(&import->link);
    host_free(import->pages.items);
    host_free(import);
}

kintsu_status import_close(struct device *dev, uint64_t addr) {
    LIST_EACH(import, import, &dev->imports, link) {
        if (import->addr != addr || import->closed_at) continue;
        import->closed_at = ++dev->ticks;
        return imports_collect(dev);
    }
    return fail(KINTSU_ERR_POINTER, "no shared memory is open at %p", as_pointer(addr));
}

kintsu_status imports_collect(struct device *dev) {
    bool any = false;
    LIST_EACH(import, import, &dev->imports, link) {
        any |= import->closed_at != 0;
    }
    uint64_t started = dev->ticks;
    bool done = false;
    if (any) TRY(pending_try_synchronize(dev, dev->access_mask, &done));
    if (!done) return KINTSU_OK;
    LIST_EACH(import, import, &dev->imports, link) {
        if (import->closed_at && import->closed_at <= started) import_destroy(dev, import);
    }
    return ledger_flush(&dev->ledger);
}

kintsu_status imports_set_access(struct device *dev, uint64_t mask) {
    LIST_EACH(import, import, &dev->imports, link) {
        if (import->mapped_bytes)
            TRY(ledger_set_access(&dev->ledger, import->addr, import->mapped_bytes, mask));
    }
    return KINTSU_OK;
}

void imports_destroy_all(struct device *dev) {
    LIST_EACH(import, import, &dev->imports, link) {
        import_destroy(dev, import);
    }
}
