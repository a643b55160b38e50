#include "log.h"

#include "base/bits.h"

enum {
    LOOK_BACK = 64,      /* Messages. Ranks print in turn. */
    REPRINT_LINES = 500, /* Chained tracebacks and a launcher's summary come within this. */
    RETRY_LINES = 100    /* From a warning to the error, with its traceback. */
};

void oom_message_absorb(struct oom_message *message, const struct oom_message *other) {
    for (int i = 0; i < OOM_FIGURES; i++)
        if (!oom_known(message->figures[i])) message->figures[i] = other->figures[i];
    if (other->others.count > message->others.count) message->others = other->others;
    message->clues |= other->clues;
}

/* One wording gives bytes, and another two decimals of a larger unit. */
static bool ask_alike(const struct oom_message *a, const struct oom_message *b) {
    if (oom_known(a->device) && oom_known(b->device) && a->device != b->device) return false;
    if (!oom_known(a->requested) || !oom_known(b->requested)) return true;
    return gap_between(a->requested, b->requested) <= max_u64(a->requested / 200, 256);
}

/* A reprint may be cut short, but two scraps with nothing in common need not be of one failure. */
static bool figures_agree(const struct oom_message *a, const struct oom_message *b) {
    int in_a = 0;
    int in_b = 0;
    int in_both = 0;
    for (int i = 0; i < OOM_FIGURES; i++) {
        bool both = oom_known(a->figures[i]) && oom_known(b->figures[i]);
        if (both && a->figures[i] != b->figures[i]) return false;
        in_a += oom_known(a->figures[i]);
        in_b += oom_known(b->figures[i]);
        in_both += both;
    }
    return in_both || !in_a || !in_b;
}

static size_t first_to_look_at(const struct oom_log *log, const struct oom_message *message) {
    size_t first = oom_log_kept(log);
    while (first && oom_log_kept(log) - first < LOOK_BACK &&
           log->messages[first - 1].file == message->file)
        first--;
    return first;
}

static struct oom_message *find_same(struct oom_log *log, const struct oom_message *message,
                                     bool follows) {
    size_t first = first_to_look_at(log, message);
    for (size_t i = oom_log_kept(log); i-- > first;) {
        struct oom_message *earlier = &log->messages[i];
        bool is_near = earlier->last_line + REPRINT_LINES >= message->line ||
                       (follows && i + 1 == oom_log_kept(log));
        if (is_near && earlier->form == message->form &&
            (follows ? ask_alike(earlier, message) : figures_agree(earlier, message)))
            return earlier;
    }
    return NULL;
}

/* The warnings on the way to a failure did not end well, and are part of it. Their figures are from
 * before the cache was emptied, so they serve only a failure that has none. */
static void absorb_warnings(struct oom_log *log, struct oom_message *failure) {
    if (log->found > OOM_LOG_MAX_MESSAGES) return;
    size_t first = first_to_look_at(log, failure);
    bool lacks_figures = !oom_known(failure->requested);
    if (lacks_figures && failure->form != OOM_NVML && failure->form != OOM_BARE) return;
    for (size_t i = log->found; i-- > first;) {
        struct oom_message *warning = &log->messages[i];
        if (warning->form != OOM_RETRY || warning->last_line + RETRY_LINES < failure->line ||
            !ask_alike(warning, failure))
            continue;
        if (lacks_figures) oom_message_absorb(failure, warning);
        memmove(warning, warning + 1, (--log->found - i) * sizeof *warning);
    }
}

void oom_log_add(struct oom_log *log, const struct oom_message *message, bool follows) {
    struct oom_message added = *message;
    if (oom_is_failure(&added)) absorb_warnings(log, &added);
    struct oom_message *same = find_same(log, &added, follows);
    if (same) {
        oom_message_absorb(same, &added);
        same->last_line = added.last_line;
        return;
    }
    struct oom_message *place = &log->messages[min_u64(log->found, OOM_LOG_MAX_MESSAGES - 1)];
    if (log->found++ < OOM_LOG_MAX_MESSAGES || oom_is_failure(&added) || !oom_is_failure(place))
        *place = added;
}
