#include "oom.h"

#include "base/units.h"
#include "core.h"
#include "device/sheet.h"
#include "device/sleep.h"
#include "device/spill.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    COUNTED_SITES = 256, /* On the stack: the host may be out of memory too. */
    SHOWN_SITES = 3
};

struct holder {
    const void *site;
    uint64_t bytes, blocks;
};

static _Thread_local bool in_callback;

/* With more sites than slots, a newcomer displaces the smallest, so the totals are lower bounds. */
static void count_block(struct holder *holders, const struct span *block) {
    struct holder *holder = holders;
    for (struct holder *each = holders; each < holders + COUNTED_SITES; each++) {
        bool found = !each->blocks || each->site == block->block.site;
        if (found || each->bytes < holder->bytes) holder = each;
        if (found) break;
    }
    if (holder->site != block->block.site) *holder = (struct holder){.site = block->block.site};
    holder->bytes += block_requested(block);
    holder->blocks++;
}

static void append_holders(struct holder *holders) {
    for (int shown = 0; shown < SHOWN_SITES; shown++) {
        struct holder *largest = holders;
        for (struct holder *each = holders; each < holders + COUNTED_SITES; each++)
            if (each->bytes > largest->bytes) largest = each;
        if (!largest->bytes) return;
        char site[320];
        error_append("%s\n  %s in %" PRIu64 " block%s from %s",
                     shown ? "" : "\nlargest holders:", units(largest->bytes).text, largest->blocks,
                     largest->blocks == 1 ? "" : "s",
                     kintsu_describe_site(largest->site, site, sizeof site));
        largest->bytes = 0;
    }
}

static void describe_shortage(struct device *dev, uint64_t size, const kintsu_sheet *sheet) {
    uint64_t free_bytes;
    bool known = dev->driver->free_bytes(dev->driver->ctx, dev->index, &free_bytes) == KINTSU_OK;
    error_set("out of memory on device %d: asked for %s", dev->index, units(size).text);
    if (dev->memory.limit != UINT64_MAX)
        error_append(" under a limit of %s", units(dev->memory.limit).text);
    if (known)
        error_append(
            "; of the device's %s, %s is free and %s is used outside kintsu",
            units(dev->memory.info.total_bytes).text, units(free_bytes).text,
            units(excess(dev->memory.info.total_bytes, free_bytes + sheet->reserved)).text);
    error_append("\nreserved %s = requested %s + rounding %s + pooled %s + pending %s + idle %s + "
                 "split %s",
                 units(sheet->reserved).text, units(sheet->requested).text,
                 units(sheet->rounding).text, units(sheet->pooled).text, units(sheet->pending).text,
                 units(sheet->idle).text, units(sheet->split).text);
}

bool oom_unlock_and_report(struct device *dev, uint64_t size, uint32_t attempt, bool for_pool) {
    kintsu_oom oom = {.struct_size = sizeof oom,
                      .device = dev->index,
                      .size = size,
                      .attempt = attempt,
                      .sheet = sheet_count(dev).sheet};
    struct holder holders[COUNTED_SITES] = {0};
    EACH_AWAKE_BLOCK(block, dev)
    count_block(holders, block);
    describe_shortage(dev, size, &oom.sheet);
    sleep_explain(dev);
    if (attempt) spill_explain(dev, size, for_pool);
    dev->counters.out_of_memory_errors++;
    device_unlock(dev);
    append_holders(holders); /* Takes the dynamic loader's lock. */

    struct oom_handler handler = core_oom_handler();
    if (!handler.callback || in_callback || !attempt) return false;
    char message[ERROR_CAPACITY]; /* The callback's own calls may overwrite the thread's. */
    (void)snprintf(message, sizeof message, "%s", kintsu_last_error());
    oom.message = message;
    in_callback = true;
    bool again = handler.callback(&oom, handler.user);
    in_callback = false;
    error_set("%s", message);
    return again;
}
