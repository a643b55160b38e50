#include "ledger.h"

#include "error.h"

static kintsu_status prepare_to_take(struct ledger *ledger) {
    TRY(ledger_flush(ledger));
    return ARRAY_RESERVE(ledger->queue, ledger->held_count + 1);
}

static kintsu_status count_taken(struct ledger *ledger, kintsu_status status) {
    if (status == KINTSU_OK) ledger->held_count++;
    return status;
}

kintsu_status ledger_reserve(struct ledger *ledger, uint64_t bytes, uint64_t alignment,
                             uint64_t *addr) {
    const struct driver *driver = ledger->driver;
    TRY(prepare_to_take(ledger));
    return count_taken(ledger,
                       driver->reserve(driver->ctx, ledger->device, bytes, alignment, addr));
}

kintsu_status ledger_create(struct ledger *ledger, uint64_t bytes, uint64_t *handle) {
    const struct driver *driver = ledger->driver;
    TRY(prepare_to_take(ledger));
    ledger->create_calls++;
    return count_taken(ledger, driver->create(driver->ctx, ledger->device, bytes, handle));
}

kintsu_status ledger_alloc_plain(struct ledger *ledger, uint64_t bytes, uint64_t *addr) {
    const struct driver *driver = ledger->driver;
    TRY(prepare_to_take(ledger));
    ledger->create_calls++;
    return count_taken(ledger, driver->alloc_plain(driver->ctx, ledger->device, bytes, addr));
}

kintsu_status ledger_import(struct ledger *ledger, int fd, uint64_t bytes, uint64_t *handle) {
    const struct driver *driver = ledger->driver;
    TRY(prepare_to_take(ledger));
    return count_taken(ledger, driver->import_page(driver->ctx, ledger->device, fd, bytes, handle));
}

kintsu_status ledger_map(struct ledger *ledger, uint64_t addr, uint64_t bytes, uint64_t handle) {
    const struct driver *driver = ledger->driver;
    TRY(prepare_to_take(ledger));
    ledger->map_calls++;
    return count_taken(ledger, driver->map(driver->ctx, ledger->device, addr, bytes, handle));
}

kintsu_status ledger_set_access(struct ledger *ledger, uint64_t addr, uint64_t bytes,
                                uint64_t mask) {
    ledger->set_access_calls++;
    return ledger->driver->set_access(ledger->driver->ctx, ledger->device, addr, bytes, mask);
}

static void enqueue(struct ledger *ledger, struct ledger_entry entry) {
    KINTSU_ASSERT(ledger->queue.count < ledger->queue.capacity);
    ledger->queue.items[ledger->queue.count++] = entry;
}

void ledger_unmap(struct ledger *ledger, uint64_t addr, uint64_t bytes) {
    enqueue(ledger, (struct ledger_entry){LEDGER_UNMAP, addr, .bytes = bytes});
}

void ledger_release(struct ledger *ledger, uint64_t handle) {
    enqueue(ledger, (struct ledger_entry){LEDGER_RELEASE, .target = handle});
}

void ledger_unreserve(struct ledger *ledger, uint64_t addr, uint64_t bytes) {
    enqueue(ledger, (struct ledger_entry){LEDGER_UNRESERVE, addr, .bytes = bytes});
}

void ledger_free_plain(struct ledger *ledger, uint64_t addr, uint64_t context) {
    enqueue(ledger, (struct ledger_entry){LEDGER_FREE_PLAIN, addr, .context = context});
}

static kintsu_status give_back(struct ledger *ledger, const struct ledger_entry *entry) {
    const struct driver *driver = ledger->driver;
    if (entry->action == LEDGER_UNMAP) {
        ledger->unmap_calls++;
        return driver->unmap(driver->ctx, ledger->device, entry->target, entry->bytes);
    }
    if (entry->action == LEDGER_RELEASE) {
        ledger->release_calls++;
        return driver->release(driver->ctx, ledger->device, entry->target);
    }
    if (entry->action == LEDGER_FREE_PLAIN) {
        uint64_t context;
        TRY(driver_context_id(driver, ledger->device, &context));
        if (context != entry->context) return KINTSU_OK;
        ledger->release_calls++;
        return driver->free_plain(driver->ctx, ledger->device, entry->target);
    }
    return driver->unreserve(driver->ctx, ledger->device, entry->target, entry->bytes);
}

kintsu_status ledger_flush(struct ledger *ledger) {
    for (; ledger->queue_done < ledger->queue.count; ledger->queue_done++) {
        TRY(give_back(ledger, &ledger->queue.items[ledger->queue_done]));
        ledger->held_count--;
    }
    ledger->queue.count = ledger->queue_done = 0;
    return KINTSU_OK;
}

void ledger_flush_quietly(struct ledger *ledger) {
    error_mute();
    (void)ledger_flush(ledger);
    error_unmute();
}
