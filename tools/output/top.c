#include "top.h"

#include "base/bits.h"
#include "base/timing.h"
#include "common/printed.h"
#include "snapshot_output.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    STEPS_FOR_TREND = 8,
    /* What the latest steps have made may simply not be freed yet. */
    UNSETTLED_STEPS = 2,
    FRESH_SECONDS = 2
};

struct row {
    uint32_t site, blocks;
    uint64_t place; /* Keeps equal rows in their order from one look to the next. */
    uint64_t bytes;
    uint64_t kept; /* Of the blocks from the last half of the settled steps. */
};

struct change_text {
    char text[sizeof(struct units_text) + 1];
};

static struct change_text change_text(int64_t bytes) {
    struct change_text change = {""};
    if (bytes)
        (void)snprintf(change.text, sizeof change.text, "%c%s", bytes < 0 ? '-' : '+',
                       units(bytes < 0 ? 0 - (uint64_t)bytes : (uint64_t)bytes).text);
    return change;
}

static void print_process(FILE *to, const struct job *job, const struct status *status) {
    SAY("%" PRIu32, job->process.pid);
    if (status->has_rank) SAY(", rank %" PRIu64, status->rank);
    if (status->steps) SAY(", after %" PRIu64 " steps", status->steps);
    uint64_t age_s = excess(timing_wall_ns(), status->time_ns) / 1000000000;
    bool is_stopped = job->process.state == 'T';
    if (is_stopped || age_s >= FRESH_SECONDS)
        SAY(", %s, as of %" PRIu64 " s ago", is_stopped ? "stopped" : "not answering", age_s);
    SAY(": %s\n", printable(job->process.command, FOR_TERMINAL).text);
    SAY("  Host: %s", units(status->host_bytes).text);
    if (status->host_per_step) SAY(", %s a step", change_text(status->host_per_step).text);
    if (status->pinned_reserved)
        SAY(". %s is pinned, for %s of blocks", units(status->pinned_reserved).text,
            units(status->pinned_requested).text);
    SAY("%s\n", status->is_cut ? ". It has too many blocks to list them all" : "");
}

static void print_sheet(FILE *to, int index, const struct status_device *device) {
    const kintsu_sheet *sheet = &device->sheet;
    const struct {
        uint64_t bytes;
        const char *name;
    } parts[] = {{sheet->rounding, "rounding"},
                 {sheet->pooled, "pooled"},
                 {sheet->pending, "pending"},
                 {sheet->idle, "idle"},
                 {sheet->split, "split"}};
    SAY("  GPU %d: %s reserved of %s, and at most %s live so far", index,
        units(sheet->reserved).text, units(device->room).text, units(device->peak).text);
    if (device->pinned) SAY(". %s is pinned for spilling", units(device->pinned).text);
    if (device->asleep) SAY(". %s is asleep", units(device->asleep).text);
    if (device->backup) SAY(". %s is pinned for backups", units(device->backup).text);
    SAY("\n    = %s requested", units(sheet->requested).text);
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        if (parts[i].bytes) SAY(" + %s %s", units(parts[i].bytes).text, parts[i].name);
    SAY("\n");
}

static int most_bytes_first(const void *left, const void *right) {
    const struct row *a = left;
    const struct row *b = right;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? 1 : -1;
    return (a->place > b->place) - (a->place < b->place);
}

/* Gives how many steps `kept` is of, which is zero if there are too few. */
static uint64_t add_up(const struct status *status, int index, struct row *rows) {
    const struct stacks *stacks = &status->snapshot->stacks;
    uint64_t end = status->steps < STEPS_FOR_TREND ? 0 : status->steps + 1 - UNSETTLED_STEPS;
    for (uint32_t i = 0; i < status->blocks.count; i++) {
        const struct status_block *block = &status->blocks.items[i];
        if (block->device != (uint32_t)index) continue;
        struct row *row = &rows[stacks->list.items[block->stack].site];
        row->site = (uint32_t)(row - rows);
        const struct site *site = &stacks->sites.items[row->site];
        if (!row->blocks++) {
            const char *path = stacks_text(stacks, site->module_path);
            row->place = (uint64_t)site->user.line << 40 | (uint64_t)site->library.line << 16 |
                         (uint16_t)mix_bytes(path, strlen(path));
        }
        row->bytes += block->size;
        if (block->step >= end / 2 && block->step < end) row->kept += block->size;
    }
    qsort(rows, stacks->sites.count, sizeof *rows, most_bytes_first);
    return end - end / 2;
}

/* A line that was not there when its process was first shown began with nothing. */
static bool change_since_first(struct top_memory *memory, uint64_t key, bool is_first,
                               uint64_t bytes, int64_t *change) {
    uint32_t index = memory->bytes.count;
    if (!table_get_index(&memory->lines, key, &index) &&
        !(ARRAY_PUSH(memory->bytes, is_first ? bytes : 0) &&
          table_put_index(&memory->lines, key, index)))
        return false;
    *change = (int64_t)(bytes - memory->bytes.items[index]);
    return true;
}

struct view_of_job {
    const struct job *job;
    const struct status *status;
    struct top_memory *memory;
    uint32_t shown;
    bool is_first;
};

/* A line that grows is shown however small it still is, in place of the smallest of the others. */
static bool print_rows(FILE *to, const struct view_of_job *view, int index, struct row *rows) {
    const struct stacks *stacks = &view->status->snapshot->stacks;
    uint64_t steps = add_up(view->status, index, rows);
    uint32_t growing = 0;
    for (uint32_t i = 0; i < stacks->sites.count; i++)
        growing += rows[i].kept != 0;
    growing = (uint32_t)min_u64(growing, (view->shown + 1) / 2);
    SAY("  %11s %7s %12s\n", "live", "blocks", steps ? "a step" : "change");
    for (uint32_t i = 0, left = view->shown; i < stacks->sites.count && rows[i].blocks; i++) {
        struct printed line;
        if (printed_open(&line))
            site_print_text(line.to, stacks, &stacks->sites.items[rows[i].site]);
        char *text = printed_close(&line);
        uint64_t key = text ? mix_in(mix_in(mix_bytes(text, strlen(text)), view->job->process.pid),
                                     (uint64_t)index)
                            : 0;
        int64_t change = steps ? (int64_t)((rows[i].kept + steps - 1) / steps) : 0;
        bool done = text && (steps || change_since_first(view->memory, key, view->is_first,
                                                         rows[i].bytes, &change));
        bool takes_kept_place = growing && rows[i].kept;
        if (done && (takes_kept_place || left > growing)) {
            SAY("  %11s %7" PRIu32 " %12s  %s\n", units(rows[i].bytes).text, rows[i].blocks,
                change_text(change).text, text);
            left--;
            growing -= takes_kept_place;
        }
        free(text);
        if (!done) return false;
    }
    return true;
}

bool top_print(FILE *to, const struct job *job, const struct status *status, uint32_t rows,
               struct top_memory *memory) {
    struct view_of_job view = {
        job, status, memory, rows,
        !table_get_index(&memory->processes, job->process.pid, &(uint32_t){0})};
    bool done = table_put_index(&memory->processes, job->process.pid, 0);
    print_process(to, job, status);
    for (uint64_t mask = status->device_mask; done && mask; mask &= mask - 1) {
        int index = lowest_bit(mask);
        print_sheet(to, index, &status->devices[index]);
        struct row *all = calloc(status->snapshot->stacks.sites.count, sizeof *all);
        done = all && print_rows(to, &view, index, all);
        free(all);
    }
    return done;
}

void top_memory_destroy(struct top_memory *memory) {
    table_destroy(&memory->lines);
    table_destroy(&memory->processes);
    ARRAY_FREE(memory->bytes);
}
