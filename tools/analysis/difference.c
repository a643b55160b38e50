#include "difference.h"

#include "base/bits.h"

#include <stdlib.h>
#include <string.h>

static bool add_side(struct difference *difference, const struct stacks *stacks,
                     const struct snapshot_device *device, int side) {
    if (!ARRAY_MAKE_ROOM(difference->changes, stacks->sites.count)) return false;
    struct site_change *changes = difference->changes.items + difference->changes.count;
    difference->changes.count += stacks->sites.count;
    for (uint32_t i = 0; i < stacks->sites.count; i++)
        changes[i] = (struct site_change){.stacks = stacks, .site = &stacks->sites.items[i]};
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (life->freed != NEVER) continue;
        changes[life->site].bytes[side] += life->size;
        changes[life->site].blocks[side]++;
    }
    return true;
}

static int compare_lines(const struct stacks *a_stacks, struct code_line a,
                         const struct stacks *b_stacks, struct code_line b) {
    if (a.line != b.line) return a.line < b.line ? -1 : 1;
    int order = strcmp(stacks_text(a_stacks, a.file), stacks_text(b_stacks, b.file));
    return order ? order
                 : strcmp(stacks_text(a_stacks, a.function), stacks_text(b_stacks, b.function));
}

/* By their text, since each snapshot numbers its own. */
static int by_site(const void *left, const void *right) {
    const struct site_change *a = left;
    const struct site_change *b = right;
    int order = compare_lines(a->stacks, a->site->user, b->stacks, b->site->user);
    if (!order) order = compare_lines(a->stacks, a->site->library, b->stacks, b->site->library);
    if (!order)
        order = strcmp(stacks_text(a->stacks, a->site->module_path),
                       stacks_text(b->stacks, b->site->module_path));
    return order ? order : (int)a->site->label - (int)b->site->label;
}

static uint64_t distance(const struct site_change *change) {
    return gap_between(change->bytes[0], change->bytes[1]);
}

static int largest_first(const void *left, const void *right) {
    uint64_t a = distance(left);
    uint64_t b = distance(right);
    return a != b ? (a < b) - (a > b) : by_site(left, right);
}

bool difference_find(struct difference *difference, struct snapshot *const snapshots[2],
                     const uint32_t devices[2]) {
    difference->device = devices[1];
    difference->later = snapshots[1];
    difference->has_segments = true;
    for (int side = 0; side < 2; side++) {
        const struct snapshot_device *device = &snapshots[side]->devices[devices[side]];
        difference->sheets[side] = &device->sheet;
        difference->has_segments &= device->has_segments || !device_was_used(device);
        if (!add_side(difference, &snapshots[side]->stacks, device, side)) return false;
    }
    struct site_change *changes = difference->changes.items;
    uint32_t count = difference->changes.count;
    uint32_t kept = 0;
    qsort(changes, count, sizeof *changes, by_site);
    for (uint32_t i = 0; i < count;) {
        struct site_change sum = changes[i];
        for (i++; i < count && by_site(&sum, &changes[i]) == 0; i++) {
            for (int side = 0; side < 2; side++) {
                sum.bytes[side] += changes[i].bytes[side];
                sum.blocks[side] += changes[i].blocks[side];
            }
        }
        if (distance(&sum) || sum.blocks[0] != sum.blocks[1]) changes[kept++] = sum;
    }
    difference->changes.count = kept;
    qsort(changes, kept, sizeof *changes, largest_first);
    return true;
}
