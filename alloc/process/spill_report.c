#include "spill_report.h"

#include "base/rank.h"
#include "base/say.h"
#include "base/units.h"
#include "core.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    SHOWN_SITES = 5
};

static atomic_bool is_muted, has_begun;
static _Atomic(void (*)(void)) other_lister;

void spill_report_mute(void) {
    is_muted = true;
}

void spill_report_list_with(void (*list)(void)) {
    other_lister = list;
}

bool spill_report_has_begun(void) {
    return has_begun;
}

/* A copy, since naming a site takes the dynamic loader's lock. */
struct cost {
    uint64_t most_spilled, most_pinned, spills, wait_ns, excess;
    struct spill_site sites[SHOWN_SITES]; /* The largest first. */
    size_t site_count;
};

/* With `only_named`, it has only the sites that a framework has described. */
static struct cost cost_of(const struct device *dev, bool only_named) {
    const struct spill *spill = &dev->spill;
    struct cost cost = {.most_spilled = spill->most_requested,
                        .most_pinned = spill->most_pinned,
                        .spills = spill->spills,
                        .wait_ns = spill->wait_ns,
                        .excess = excess(blocks_demand(&dev->blocks, 0), spill->device_room)};
    /* The peak counts a block twice while it moves. */
    if (spill->most_moved) cost.excess = min_u64(cost.excess, spill->most_moved);
    TABLE_EACH(spill_site, each, &spill->sites) {
        if (only_named && !each->text) continue;
        struct spill_site moving = *each;
        cost.site_count += each->most_bytes != 0;
        for (struct spill_site *slot = cost.sites; slot < cost.sites + SHOWN_SITES; slot++) {
            if (slot->most_bytes >= moving.most_bytes) continue;
            struct spill_site displaced = *slot;
            *slot = moving;
            moving = displaced;
        }
    }
    return cost;
}

static void print_sites(const struct cost *cost) {
    say("the most that each line had on the host:");
    for (size_t i = 0; i < cost->site_count && i < SHOWN_SITES; i++) {
        const struct spill_site *site = &cost->sites[i];
        char text[320];
        say("%11s %6" PRIu64 "x  %s", units(site->most_bytes).text, site->blocks_then,
            site->text ? site->text : kintsu_describe_site(site->site, text, sizeof text));
    }
    if (cost->site_count > SHOWN_SITES) say("%21s%zu more", "", cost->site_count - SHOWN_SITES);
}

static void print_cost(int device, const struct cost *cost) {
    say("%s spilled %" PRIu64 " block%s of device %d to the host: up to %s at a time, in "
        "%s of pinned memory",
        process_name().text, cost->spills, cost->spills == 1 ? "" : "s", device,
        units(cost->most_spilled).text, units(cost->most_pinned).text);
    say("the job waited %" PRIu64 " ms for pinning and copies. Kernels that used blocks on the "
        "host also ran slower, by a time that is not counted here",
        (cost->wait_ns + 500000) / 1000000);
    if (cost->excess)
        say("to stay on the GPU, the job must need %s less at its peak: %s",
            units(cost->excess).text,
            framework_is_present ? "try a smaller batch, or activation checkpointing"
                                 : "work on less at a time");
}

static void print_at_exit(void) {
    void (*lister)(void) = other_lister;
    bool has_printed = false;
    EACH_OPEN_DEVICE(dev) {
        if (!device_lock_soon(dev)) continue;
        struct cost cost = cost_of(dev, lister != NULL);
        bool is_wanted = cost.spills && device_option(dev, OPT_SUMMARY);
        device_unlock(dev);
        if (!is_wanted) continue;
        print_cost(dev->index, &cost);
        print_sites(&cost);
        has_printed = true;
    }
    if (lister && has_printed) lister();
}

void spill_report_unlock(struct device *dev) {
    bool is_news = UNLIKELY(dev->spill.spills) && !dev->spill.is_announced;
    if (is_news) dev->spill.is_announced = true;
    bool is_first = is_news && !atomic_exchange(&has_begun, true);
    device_unlock(dev);
    if (!is_news || is_muted) return;
    if (is_first) (void)atexit(print_at_exit);
    say("device %d cannot hold all that %s needs, so what does not fit now spills to the "
        "host's memory, which is slower",
        dev->index, process_name().text);
}
