#include "stitch.h"

/* Each so many views that push another out of the cache allow one percent of slack. A burst, as in
 * a job's first steps, then costs little memory, and lasting thrash gets as much as it takes. */
#define CHURN_PER_PERCENT 128

/* See outgrows_a_row. */
#define ROW_LENGTH 3
#define ROW_GROWTH_DIVISOR 16
#define ROW_SLACK_PERCENT 5

/* A sample has so many holes of each bin, down to this share of the request. */
#define SAMPLED_PER_BIN 4
#define SAMPLED_SIZE_DIVISOR 16

/* Of the holes that would complete a pair, so many of the smallest are tried. */
#define PAIR_CHOICES 8

kintsu_status stitch_survey(struct memory *memory, struct heap *pair, struct stream_clock *clock) {
    /* Smaller holes hold no page, and are not worth a mapping as an end. */
    uint64_t min_size = memory->info.granularity / 2;
    memory->holes.list.count = 0;
    for (int i = 0; i < MAIN_HEAPS; i++) {
        struct heap *heap = &pair[i];
        struct free_list *list;
        TRY(heap_get_list(heap, clock, &list));
        heap_gather(list);
        TRY(holes_add(&memory->holes, list, min_size));
        if (list != heap->safe) TRY(holes_add(&memory->holes, heap->safe, min_size));
    }
    holes_sort_by_address(&memory->holes);
    return KINTSU_OK;
}

kintsu_status stitch_sample(struct memory *memory, struct heap *pair, struct stream_clock *clock,
                            uint64_t size) {
    struct heap *heap = &pair[HEAP_LARGE];
    uint64_t min_size = max_u64(memory->info.granularity / 2, size / SAMPLED_SIZE_DIVISOR);
    struct free_list *list;
    memory->holes.list.count = 0;
    TRY(heap_get_list(heap, clock, &list));
    heap_gather(list);
    TRY(holes_add_sample(&memory->holes, list, min_size, SAMPLED_PER_BIN));
    if (list == heap->safe) return KINTSU_OK;
    return holes_add_sample(&memory->holes, heap->safe, min_size, SAMPLED_PER_BIN);
}

/* What a hole gives at the front of a view, in its middle, and at its back. */
static uint64_t as_first(const struct hole *hole) {
    return excess(hole->pages_end, hole->start);
}

static uint64_t as_middle(const struct hole *hole) {
    return excess(hole->pages_end, hole->pages_start);
}

static uint64_t as_last(const struct hole *hole) {
    return excess(hole->end, hole->pages_start);
}

static uint64_t front_gain(const struct hole *hole) {
    return as_first(hole) - as_middle(hole);
}

static uint64_t back_gain(const struct hole *hole) {
    return as_last(hole) - as_middle(hole);
}

/* The hole other than `taken` that gains most from an end, or NULL if none gains. */
static struct hole *best_end(const struct holes *holes, const struct hole *taken,
                             uint64_t (*gain)(const struct hole *)) {
    struct hole *best = NULL;
    for (size_t i = 0; i < holes->list.count; i++) {
        struct hole *hole = &holes->list.items[i];
        if (hole == taken || !gain(hole)) continue;
        if (!best || gain(hole) > gain(best) ||
            (gain(hole) == gain(best) && hole->start < best->start))
            best = hole;
    }
    return best;
}

/* The holes to put at the ends for the most capacity. Either may be NULL. */
struct ends {
    struct hole *first, *last;
    uint64_t gain;
};

/* Any surveyed hole has a byte with such an alignment. */
static bool may_start_inside_a_page(const struct memory *memory, uint64_t alignment) {
    return alignment <= memory->info.granularity / 2;
}

static struct ends best_ends(const struct memory *memory, uint64_t alignment) {
    const struct holes *holes = &memory->holes;
    struct ends ends = {0};
    if (may_start_inside_a_page(memory, alignment)) ends.first = best_end(holes, NULL, front_gain);
    ends.last = best_end(holes, ends.first, back_gain);
    ends.gain = (ends.first ? front_gain(ends.first) : 0) + (ends.last ? back_gain(ends.last) : 0);
    return ends;
}

uint64_t stitch_capacity(struct memory *memory, uint64_t alignment, bool with_ends) {
    uint64_t capacity = 0;
    for (size_t i = 0; i < memory->holes.list.count; i++) {
        struct hole *hole = &memory->holes.list.items[i];
        if (may_start_inside_a_page(memory, alignment))
            hole->start = round_up(hole->start, alignment);
        struct extent pages = pages_inside(hole->list->heap, hole->start, hole->end);
        hole->pages_start = pages.start;
        hole->pages_end = pages.end;
        capacity += as_middle(hole);
    }
    return capacity + (with_ends ? best_ends(memory, alignment).gain : 0);
}

static void sort_longest_back_first(struct holes *holes) {
    for (size_t i = 0; i < holes->list.count; i++)
        holes->list.items[i].key = UINT64_MAX - as_last(&holes->list.items[i]);
    holes_sort(holes);
}

bool stitch_narrow_to_pair(struct memory *memory, uint64_t size, uint64_t alignment) {
    struct holes *holes = &memory->holes;
    struct hole *items = holes->list.items;
    struct hole pair[2];
    uint64_t least = UINT64_MAX;
    if (!may_start_inside_a_page(memory, alignment)) return false;
    sort_longest_back_first(holes);
    for (size_t i = 0; i < holes->list.count; i++) {
        uint64_t front = as_first(&items[i]);
        if (!front || front >= size) continue;
        size_t enough = ARRAY_COUNT_BEFORE(holes->list, as_last(item) >= size - front);
        for (size_t j = excess(enough, PAIR_CHOICES); j < enough; j++) {
            uint64_t bytes = (items[i].end - items[i].start) + (items[j].end - items[j].start);
            if (j == i || bytes >= least) continue;
            least = bytes;
            pair[0] = items[i];
            pair[1] = items[j];
        }
    }
    if (least == UINT64_MAX) return false;
    /* Each may give only its own end, so that the view is built in this order. */
    items[0] = pair[0];
    items[0].end = pair[0].pages_end;
    items[1] = pair[1];
    items[1].start = pair[1].pages_start;
    holes->list.count = 2;
    return true;
}

/* Whether the hole, and a row of blocks behind it, are about the size of the request but no more.
 * That is how buffers look that are replaced in turn by longer ones, like a KV cache. With room for
 * two more they move round the heap in order and never need a view. A few views upset that order
 * for good, and then each replacement needs one, so waiting for the cache to thrash would be too
 * late.
 */
static bool outgrows_a_row(const struct memory *memory, const struct hole *hole, uint64_t size) {
    uint64_t least = size - size / ROW_GROWTH_DIVISOR;
    const struct span *block = hole->first->hole.other_end->next;
    if (hole->end - hole->start < least) return false;
    for (int i = 0; i < ROW_LENGTH; i++, block = block->next) {
        /* Aligned blocks have slivers between them. */
        if (span_kind(block) == SPAN_FREE && block->size < memory->host_page_bytes)
            block = block->next;
        if (span_kind(block) != SPAN_BLOCK || block->size < least || block->size > size)
            return false;
    }
    return true;
}

uint64_t stitch_slack(struct views *views, uint64_t size, uint64_t demand, uint64_t allocations) {
    const struct memory *memory = views->memory;
    uint64_t most_percent = memory->options->value[OPT_THRASH_PERCENT];
    uint64_t churn = min_u64(views_churn(views, allocations), most_percent * CHURN_PER_PERCENT);
    uint64_t slack = percent_of(demand / CHURN_PER_PERCENT, churn);
    for (size_t i = 0; i < memory->holes.list.count; i++) {
        if (!outgrows_a_row(memory, &memory->holes.list.items[i], size)) continue;
        slack += min_u64(2 * size, percent_of(demand, ROW_SLACK_PERCENT));
        break;
    }
    return min_u64(slack, percent_of(demand, most_percent));
}

/* Adds the pages that hold [start, end) to the view. */
static void add_range(struct view *view, const struct hole *hole, uint64_t start, uint64_t end) {
    struct heap *heap = hole->list->heap;
    const struct page *last = pages_find(heap, end - 1);
    uint64_t home = pages_find(heap, start)->addr;
    if (!view->range_count) view->offset = start - home;
    view->ranges[view->range_count++] =
        (struct view_range){.heap = heap, .home = home, .bytes = last->addr + last->size - home};
}

/* Takes the largest holes first, which keeps views short and so likely to be free again as a whole,
 * and ends with the smallest hole that completes the block. */
static void choose_ranges(struct holes *holes, struct view *view, uint64_t size, struct ends ends) {
    uint64_t left = size;
    if (ends.first) {
        add_range(view, ends.first, ends.first->start, ends.first->pages_end);
        left -= as_first(ends.first);
    }
    struct hole *items = holes->list.items;
    size_t next = 0;
    for (; next < holes->list.count && !(ends.last && as_last(ends.last) >= left); next++) {
        const struct hole *hole = &items[next];
        if (hole == ends.first || hole == ends.last) continue;
        if (as_last(hole) >= left) break;
        if (!as_middle(hole)) continue;
        add_range(view, hole, hole->pages_start, hole->pages_end);
        left -= as_middle(hole);
    }
    const struct hole *last = ends.last && as_last(ends.last) >= left ? ends.last : NULL;
    for (; next < holes->list.count; next++) {
        const struct hole *hole = &items[next];
        if (hole != ends.first && as_last(hole) >= left && (!last || as_last(hole) < as_last(last)))
            last = hole;
    }
    KINTSU_ASSERT(last && left);
    add_range(view, last, last->pages_start, last->pages_start + left);

    /* The two ends may share a page. A later, longer block must stop short of its own first byte.
     */
    const struct view_range *back = &view->ranges[view->range_count - 1];
    const struct page *page = pages_find(back->heap, back->home + back->bytes - 1);
    if (view->range_count > 1 && page->addr == view->ranges[0].home)
        view->max_size = size - left + back->bytes - page->size + view->offset;
}

struct view *stitch_plan(struct memory *memory, uint64_t size, uint64_t alignment) {
    struct holes *holes = &memory->holes;
    struct view *view = view_alloc(holes->list.count);
    if (!view) return NULL;
    sort_longest_back_first(holes);
    choose_ranges(holes, view, size, best_ends(memory, alignment));
    holes_sort_by_address(holes);
    return view;
}
