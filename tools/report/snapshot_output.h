/* The report on one device of a snapshot. */
#ifndef KINTSU_TOOLS_SNAPSHOT_OUTPUT_H
#define KINTSU_TOOLS_SNAPSHOT_OUTPUT_H

#include "findings.h"
#include "json_writer.h"

struct device_report {
    const char *file;
    uint32_t index;
    struct analysis analysis;
};

/* For a site that is not simply a line of Python. NULL for one that is. */
const char *site_label_text(const struct site *site);

void device_print_text(const struct device_report *report);

/* Appends to those two arrays. */
void device_put_json(struct writer devices, struct writer findings,
                     const struct device_report *report);

#endif
