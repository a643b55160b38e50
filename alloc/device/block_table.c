#include "block_table.h"

#include "base/host.h"

void backlog_advance(struct blocks *blocks) {
    struct backlog *backlog = &blocks->backlog;
    struct late_free due = backlog->unlisted;
    struct span *block = backlog->uncounted.span;
    backlog->unlisted = backlog->uncounted;
    backlog->uncounted.span = NULL;
    backlog->any = block != NULL;
    if (block) {
        __builtin_prefetch(block->prev, 1);
        __builtin_prefetch(block->next, 1);
        block_uncount(blocks, block);
    }
    if (due.span) free_list_put(due.list, due.span, due.epoch);
}

void backlog_finish(struct blocks *blocks) {
    while (blocks->backlog.any)
        backlog_advance(blocks);
}

struct block_extra *block_extra_of(struct blocks *blocks, struct span *block) {
    if (block->block.extra) return block->block.extra;
    entry_set_flag(table_find(&blocks->table, block->addr), false);
    return block_new_extra(blocks, block);
}

void block_drop_extra(struct blocks *blocks, struct block_extra *extra) {
    for (uint32_t i = 0; i < extra->mark_count; i++)
        extra->marks[i].clock->refs--;
    if (extra->mark_capacity > INLINE_MARKS) host_free(extra->marks);
    slab_give(&blocks->extras, extra);
}

struct span *block_containing(const struct blocks *blocks, uint64_t addr) {
    struct span *block = table_get(&blocks->table, addr);
    if (block) return block;
    for (size_t cursor = 0; (block = table_next(&blocks->table, &cursor));)
        if (addr - block->addr < block_requested(block)) break;
    return block;
}

void block_count_asleep(struct blocks *blocks, const struct span *block, bool is_asleep) {
    uint64_t sign = is_asleep ? 1 : UINT64_MAX;
    blocks->asleep_count += sign;
    blocks->asleep_requested += sign * block_requested(block);
    blocks->requested -= sign * block_requested(block);
    blocks->allocated -= sign * block->size;
    blocks->low_water = min_u64(blocks->low_water, blocks->requested);
}
