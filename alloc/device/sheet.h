/* The balance sheet: which line each reserved byte counts under. It leaves out the heap on the
 * host and sleeping ones, which only sheet_walk visits. */
#ifndef KINTSU_DEVICE_SHEET_H
#define KINTSU_DEVICE_SHEET_H

#include "device.h"
#include "interface/framework.h"

/* Part of a region. A live one is `span`; free ones may cover several spans or part of one. */
struct sheet_range {
    const struct heap *heap;
    const struct span *span;
    kintsu_range_kind kind;
    uint64_t start, end;
};

typedef void (*sheet_visitor)(const struct sheet_range *range, void *user);

/* Visits all mapped bytes, heap by heap and in address order. */
void sheet_walk(const struct heaps *heaps, sheet_visitor visit, void *user);

struct sheet_count {
    kintsu_sheet sheet;
    uint64_t stitched_blocks, inactive_blocks, split_blocks, pending_blocks;
};

/* By walking; only `reserved` comes from a running total. */
struct sheet_count sheet_count(const struct device *dev);

/* The same sheet from running totals and the large holes, without visiting every block. */
kintsu_sheet sheet_now(struct device *dev);

/* Keeps the sheet if `reserved` is at a new peak. */
void sheet_note_peak(struct device *dev);

/* What would be idle and split if all queued work ended. */
kintsu_spare sheet_spare(const struct device *dev);

#endif
