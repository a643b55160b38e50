/* The report on out-of-memory messages. */
#ifndef KINTSU_TOOLS_OOM_OUTPUT_H
#define KINTSU_TOOLS_OOM_OUTPUT_H

#include "input/oom_log.h"
#include "json_writer.h"
#include "printable.h"

/* The first message with a clear cause in full, and a line for each cause. There is a message. */
void oom_print_text(FILE *to, const struct oom_log *log);

void oom_put_json(struct writer to, const struct oom_log *log);

#endif
