#include "base/bits.h"
#include "base/units.h"
#include "common/wrapped.h"
#include "parts.h"

#include <inttypes.h>

/* What is left when figures with two decimals are taken from each other. */
#define ROUNDING_NOISE (32 * MIB)

/* A process that has only a context takes up to about this much. */
#define LARGEST_CONTEXT (3 * GIB / 2)

#define SIZE_OF_A_GPU (16 * GIB)

enum {
    STRIKING_PERCENT = 20,
    ALIKE_PERCENT = 10
};

static void print_line(FILE *to, uint64_t bytes, const char *meaning) {
    if (oom_known(bytes)) SAY("  %11s  %s\n", units(bytes).text, meaning);
}

static void print_request(FILE *to, const struct oom_message *m) {
    bool has_device = oom_known(m->device) && m->form != OOM_HOST;
    if (m->form == OOM_ABSURD && !oom_known(m->requested)) SAY("Asked for more than 1 EiB.\n");
    if (oom_is_table(m) && has_device) SAY("On GPU %" PRIu64 ":\n", m->device);
    if (!oom_known(m->requested)) return;
    SAY(m->form == OOM_KV_BUDGET ? "One request of full length needs a KV cache of %s"
                                 : "Asked for %s",
        units(m->requested).text);
    if (has_device) SAY(" on GPU %" PRIu64, m->device);
    if (m->allowed < m->total) SAY(", under a cap of %s", units(m->allowed).text);
    SAY(".\n");
}

/* ---- The figures ---- */

static void print_processes(FILE *to, const struct oom_message *m) {
    const struct oom_processes *list = &m->others;
    if (list->largest)
        SAY("  %11s  process %" PRIu64 ", %s\n", units(list->largest).text, list->pid,
            printable(list->name, FOR_TERMINAL).text);
    if (list->bytes > list->largest)
        print_line(to, list->bytes - list->largest, "the other listed processes");
    uint64_t rest = oom_known(m->total) ? excess(m->total - m->free, list->bytes) : 0;
    bool has_list = list->count || oom_has(m, CLUE(LISTS_PROCESSES));
    if (rest > ROUNDING_NOISE)
        print_line(to, rest, has_list ? "in use, but charged to no listed process" : "in use");
}

static void print_allocator(FILE *to, const struct oom_message *m,
                            const struct oom_verdict *verdict) {
    print_line(to, verdict->live, verdict->unmapped ? "live tensors, at most" : "live tensors");
    print_line(to, verdict->pooled, "free, but kept for CUDA graphs and MemPools");
    if (m->form == OOM_SUMMARY && oom_known(m->rest) && oom_known(verdict->idle)) {
        print_line(to, m->rest, "free, between live tensors (non-releasable)");
        print_line(to, excess(verdict->idle, m->rest), "free, in unused segments");
        print_line(to, m->reserved, "reserved in all");
        return;
    }
    print_line(to, verdict->idle,
               m->form == OOM_CACHING ? "reserved by PyTorch, but in pieces that it could not use"
                                      : "in the allocator's pool, but not in use");
    if (!oom_known(verdict->live)) print_line(to, m->reserved, "in the pool, live or idle");
    if (m->form == OOM_MPS) print_line(to, m->rest, "Metal's other memory for this process");
    if (oom_known(m->program)) {
        print_line(to, m->program, "what the compiled program needs in all");
        print_line(to, m->rest, "of that, its temporaries");
    }
}

static void print_foreign(FILE *to, const struct oom_message *m,
                          const struct oom_verdict *verdict) {
    if (!oom_known(verdict->foreign) && m->form == OOM_CACHING) {
        print_line(to, verdict->own, "this process");
        if (!oom_known(verdict->own) && m->others.count)
            print_line(to, m->others.bytes, "the listed processes, perhaps with this one");
    }
    print_line(to, verdict->outside, "this process's context and other libraries");
    if (verdict->others > ROUNDING_NOISE) print_line(to, verdict->others, "other processes");
    if (!oom_known(verdict->others) && verdict->foreign)
        print_line(to, verdict->foreign, "contexts, other libraries and other processes");
}

static void print_figures(FILE *to, const struct oom_message *m,
                          const struct oom_verdict *verdict) {
    static const char *const free_in[OOM_FORMS] = {[OOM_GGML] = "free before the model was loaded",
                                                   [OOM_KV_BUDGET] = "left for the KV cache",
                                                   [OOM_ONNX] = "left under gpu_mem_limit",
                                                   [OOM_START_BUDGET] = "free at the start"};
    if (m->form == OOM_SMI) print_processes(to, m);
    print_allocator(to, m, verdict);
    print_foreign(to, m, verdict);
    print_line(to, m->free, free_in[m->form] ? free_in[m->form] : "free");
    print_line(to, m->total, m->form == OOM_MPS || m->form == OOM_XLA ? "the limit" : "in all");
}

/* ---- Remarks on them ---- */

static void remark_on_counts(FILE *to, const struct oom_message *m,
                             const struct oom_verdict *verdict) {
    if (verdict->unmapped)
        say_wrapped(to,
                    "PyTorch counts %s as reserved, but at least %s of that is not on the GPU. It "
                    "is unmapped, as the pool of a sleeping vLLM or SGLang is, and is left out "
                    "above.",
                    units(m->reserved).text, units(verdict->unmapped).text);
    if (verdict->overflows)
        say_wrapped(
            to,
            "More is reserved than is in use on the GPU, so some has spilled into host memory.");
    if (verdict->bound == BOUND_LIKELY_CAP)
        say_wrapped(to,
                    "The GPU had room, but the request would have passed %u%% of it. This release "
                    "does not print a cap, so look for `set_per_process_memory_fraction()`.",
                    share_of(verdict->room, m->total));
    if (verdict->cause == CAUSE_OTHER_PROCESS && oom_known(verdict->foreign) &&
        !oom_known(verdict->others))
        say_wrapped(
            to,
            "The message does not tell what this process uses, so the two cannot be told apart.");
    if (m->form == OOM_SUMMARY && oom_known(m->peak_allocated) && m->peak_allocated > m->allocated)
        say_wrapped(to, "Live tensors took %s at their peak.", units(m->peak_allocated).text);
    if (m->form == OOM_XLA && oom_known(m->total))
        say_wrapped(to, "If the GPU is much larger than that limit, a memory fraction set it, or "
                        "another process held the rest when this one started.");
}

static void remark_on_ranks(FILE *to, const struct oom_message *m,
                            const struct oom_verdict *verdict) {
    const struct oom_processes *list = &m->others;
    uint64_t own = verdict->own;
    bool like_this_one = oom_known(own) && list->count &&
                         gap_between(own, list->largest) < percent_of(own, ALIKE_PERCENT / 2);
    if (list->alike >= 2 && list->alike_bytes <= LARGEST_CONTEXT)
        say_wrapped(to,
                    "%" PRIu32 " other processes hold about %s each. They look like the contexts "
                    "of other ranks or workers on this GPU. Call "
                    "`torch.cuda.set_device(local_rank)` before any other use of the GPU, and load "
                    "checkpoints with `map_location=\"cpu\"`.",
                    list->alike, units(list->alike_bytes).text);
    else if (verdict->cause == CAUSE_OTHER_PROCESS && (list->alike >= 2 || like_this_one))
        say_wrapped(to, "Several processes are of one size, so they may be ranks or workers that "
                        "each put a copy of the model on this GPU.");
}

static void remark_on_request(FILE *to, const struct oom_message *m,
                              const struct oom_verdict *verdict) {
    bool is_own = verdict->cause == CAUSE_LIVE_MEMORY_FULL || verdict->cause == CAUSE_FRAGMENTATION;
    if (!oom_known(m->requested) || !(is_own || !verdict->cause)) return;
    if (!oom_known(verdict->room)) {
        if (m->requested >= SIZE_OF_A_GPU && m->form != OOM_GGML)
            say_wrapped(to,
                        "That one request is as large as many a GPU, so look at its shape first.");
        return;
    }
    if (is_own && verdict->room == m->total && oom_known(m->free) && m->free >= m->requested)
        say_wrapped(to, "The driver does not hand out the very last of what it calls free.");
    unsigned share = share_of(m->requested, verdict->room);
    if (share >= STRIKING_PERCENT)
        say_wrapped(to,
                    "This one request is %u%% of the %s. Start with that one tensor, which the "
                    "traceback's last line makes.",
                    share, verdict->room == m->total ? "GPU" : "cap");
    if (share >= STRIKING_PERCENT && oom_known(verdict->live) &&
        gap_between(m->requested, verdict->live) < percent_of(verdict->live, ALIKE_PERCENT))
        say_wrapped(to, "It is as large as all that is live, so it may be a second copy of the "
                        "model, or a flat buffer for its gradients.");
}

void oom_print_sheet(FILE *to, const struct oom_message *m, const struct oom_verdict *verdict) {
    print_request(to, m);
    print_figures(to, m, verdict);
    remark_on_counts(to, m, verdict);
    remark_on_ranks(to, m, verdict);
    remark_on_request(to, m, verdict);
}
