#include "bits.h"
#include "oom_cause.h"
#include "oom_output.h"
#include "printable.h"
#include "units.h"

#include <inttypes.h>
#include <stdio.h>

/* What is left when figures with two decimals are taken from each other. */
#define ROUNDING_NOISE (32 * MIB)

static const char *const headlines[CAUSE_COUNT] = {
    [CAUSE_UNCLEAR] = "The message does not tell why memory ran out",
    [CAUSE_REQUEST_TOO_LARGE] = "One request is larger than all the memory there is",
    [CAUSE_LIVE_MEMORY_FULL] = "Live tensors fill the memory",
    [CAUSE_FRAGMENTATION] = "Fragmentation: there is enough free memory, but not in one piece",
    [CAUSE_OTHER_PROCESS] = "Other processes hold the memory",
    [CAUSE_OUTSIDE_PYTORCH] = "This process holds the memory, but outside PyTorch's allocator"};

static const char *const remedies[CAUSE_COUNT] = {
    [CAUSE_REQUEST_TOO_LARGE] =
        "No allocator setting helps. Check the shapes on the traceback's last line for a "
        "broadcast,\n"
        "an attention matrix or a size that has overflowed, or do that operation in chunks.",
    [CAUSE_LIVE_MEMORY_FULL] = "No allocator setting helps much. If it fails in the first steps, "
                               "use a smaller batch, mixed\n"
                               "precision or activation checkpointing, and torch.no_grad() for "
                               "evaluation. If it fails only\n"
                               "later, something may be kept from each step, such as a loss that "
                               "is summed without .item():\n"
                               "kintsu.assert_no_growth() names the line.",
    [CAUSE_FRAGMENTATION] = "Start the job with `kintsu run`, which joins the free pieces, or set\n"
                            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. empty_cache() does "
                            "not help: PyTorch had\n"
                            "emptied its cache before it gave up.",
    [CAUSE_OTHER_PROCESS] = "Look in nvidia-smi for old notebook kernels, the workers of a killed "
                            "job, or ranks that all\n"
                            "use the same GPU. Or choose another GPU with CUDA_VISIBLE_DEVICES.",
    [CAUSE_OUTSIDE_PYTORCH] =
        "Look for another library that keeps GPU memory, such as JAX or TensorFlow (which take "
        "most\n"
        "of it at start-up), CuPy, ONNX Runtime, llama.cpp or NCCL, and limit its share."};

static const char *remedy_for(const struct oom_message *m, const struct oom_verdict *verdict) {
    if (verdict->cause == CAUSE_FRAGMENTATION && m->from_kintsu)
        return "The job is on kintsu already, so this memory is kept for CUDA graphs or shares "
               "pages\n"
               "with small tensors. The sheet below the message says which.";
    if (verdict->cause != CAUSE_UNCLEAR) return remedies[verdict->cause];
    if (m->form == OOM_CUDA_CALL)
        return "A call of CUDA's failed, not PyTorch's allocator. At start-up, that means that "
               "other\n"
               "processes fill the GPU: see nvidia-smi. Later, it may be pinned host memory, or a\n"
               "library that finds no room beside PyTorch's cache.";
    if (m->form == OOM_REJECTED)
        return "PyTorch turned the request away because throw_on_cudamalloc_oom is set.";
    if (verdict->bound == BOUND_HIDDEN)
        return "Check the host's memory, `ulimit -v`, and on Windows the size of the page file.";
    if (m->form == OOM_ASYNC)
        return "cudaMallocAsync does not say what its pool holds. Run once without that back end.";
    return "It is cut short. Give the whole message; PyTorch 2.3.0 ends it after \"GPU\" itself.";
}

static void print_line(uint64_t bytes, const char *meaning) {
    if (oom_known(bytes)) (void)printf("  %11s  %s\n", units(bytes).text, meaning);
}

static void print_request(const struct oom_message *m) {
    if (m->form == OOM_ABSURD) (void)puts("Asked for more than 1 EiB.");
    if (oom_known(m->requested)) {
        (void)printf("Asked for %s", units(m->requested).text);
        if (oom_known(m->device)) (void)printf(" on GPU %" PRIu64, m->device);
        if (oom_known(m->allowed) && m->allowed < m->total)
            (void)printf(", under a cap of %s", units(m->allowed).text);
        (void)puts(".");
    }
}

static void print_sheet(const struct oom_message *m, const struct oom_verdict *verdict) {
    bool pools = oom_known(m->private_pools) && oom_known(m->allocated);
    print_line(pools ? excess(m->allocated, m->private_pools) : m->allocated, "live tensors");
    print_line(m->private_pools, "free, but kept for CUDA graphs and MemPools");
    print_line(verdict->idle, "reserved by PyTorch, but in pieces that it could not use");
    print_line(verdict->outside, "this process's context and other libraries");
    if (verdict->others > ROUNDING_NOISE) print_line(verdict->others, "other processes");
    if (!oom_known(verdict->outside))
        print_line(verdict->foreign, "contexts, other libraries and other processes");
    print_line(m->free, "free");
    print_line(m->total, "in all");
}

static void print_caveats(const struct oom_message *m, const struct oom_verdict *verdict) {
    if (verdict->bound == BOUND_HIDDEN)
        (void)puts(
            "The GPU had room, so something else set the limit, such as a memory fraction that\n"
            "this release does not print.");
    if (oom_known(m->allocated) && m->allocated > m->total)
        (void)puts(
            "More is allocated than the GPU has, so the driver has spilled into host memory.");
    if (verdict->cause == CAUSE_OTHER_PROCESS && !oom_known(verdict->others))
        (void)puts(
            "The message does not say what this process uses, so it may be a library in it.");
    if (verdict->cause == CAUSE_FRAGMENTATION)
        (void)puts(
            "One message shows only that this request would have fitted. If live memory was\n"
            "still growing, the job would fail a little later.");
}

static void print_place(const struct oom_message *message) {
    (void)printf("%s:%" PRIu32, printable(message->file, FOR_TERMINAL).text, message->line);
}

static void print_all_causes(const struct oom_log *log) {
    const struct oom_message *first[CAUSE_COUNT] = {0};
    size_t counts[CAUSE_COUNT] = {0};
    for (size_t i = 0; i < oom_log_kept(log); i++) {
        enum oom_cause cause = oom_judge(&log->messages[i]).cause;
        if (!counts[cause]++) first[cause] = &log->messages[i];
    }
    (void)printf("\nThere are %" PRIu64 " messages", log->found);
    if (log->found > oom_log_kept(log)) (void)printf(". Of the first %zu", oom_log_kept(log));
    (void)puts(":");
    for (enum oom_cause cause = 0; cause < CAUSE_COUNT; cause++) {
        if (!first[cause]) continue;
        const char *name = oom_cause_name(cause);
        (void)printf("  %4zu %s, first at ", counts[cause], name ? name : "unclear");
        print_place(first[cause]);
        (void)puts("");
    }
}

void oom_print_text(const struct oom_log *log) {
    const struct oom_message *message = log->messages;
    for (size_t i = oom_log_kept(log); i--;)
        if (oom_judge(&log->messages[i]).cause != CAUSE_UNCLEAR) message = &log->messages[i];
    struct oom_verdict verdict = oom_judge(message);
    (void)printf("%s (", headlines[verdict.cause]);
    print_place(message);
    (void)puts(").\n");
    print_request(message);
    print_sheet(message, &verdict);
    print_caveats(message, &verdict);
    if (message->form != OOM_CUDA_CALL) (void)puts("");
    (void)puts(remedy_for(message, &verdict));
    if (log->found > 1) print_all_causes(log);
}
