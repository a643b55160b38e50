/* The public calls, and the order of the stages. */
#include "run.h"

#include "base/host_room.h"
#include "base/timing.h"
#include "numbers.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define SLIGHT_DAMPING 0.01

double clock_seconds(void) {
    return (double)timing_steady_ns() / 1e9;
}

void report_progress(struct run *run, kintsu_progress progress) {
    const kintsu_attribution *job = &run->request.job;
    progress.struct_size = sizeof progress;
    progress.device = run->device.facts.device;
    if (job->on_progress && !job->on_progress(&progress, job->user)) run->is_cancelled = true;
}

void report_note(struct run *run, const char *format, ...) {
    char text[FAILURE_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    report_progress(run, (kintsu_progress){.note = text});
}

size_t equal_layers(const struct run *run, const struct group *group, size_t layer) {
    const struct layer *layers = run->request.train.layers;
    size_t end = layer + 1;
    while (end < group->first_layer + group->layer_count &&
           layers[end].width == layers[layer].width)
        end++;
    return end - layer;
}

/* ---- Setting up ---- */

static kintsu_status open_device(struct run *run) {
    const kintsu_attribution *job = &run->request.job;
    bool by_rank = job->team && job->device == KINTSU_CURRENT_DEVICE;
    struct backend_setup setup = {by_rank ? (int)run->request.team.local_rank : job->device,
                                  by_rank, job->threads * BUFFERS_PER_THREAD + 1, job->precision};
    return device_open(&run->device, &setup);
}

/* Where float64 is as fast, it makes the Gram matrices of the exact mode both better and sooner. */
static kintsu_status make_plan(struct run *run, uint64_t budget, bool has_fast_doubles) {
    struct request *request = &run->request;
    bool in_doubles = has_fast_doubles && request->job.precision == KINTSU_PRECISION_FP32;
    request->gram_dtype = in_doubles ? KINTSU_FLOAT64 : request->work_dtype;
    return plan_make(&run->plan, request, min_u64(budget, STORE_MAX_ELEMENTS));
}

/* What is free varies, and a plan that does not fit at once follows its budget. So this keeps only
 * the three highest bits. */
static uint64_t usual_budget(const struct run *run) {
    const struct request *request = &run->request;
    uint64_t bytes = host_room_read("").available / 2 / request->team.size;
    kintsu_stats stats = {.struct_size = sizeof stats};
    if (request->job.device != KINTSU_DEVICE_CPU) {
        bytes = run->device.facts.free_bytes;
        if (kintsu_get_stats(run->device.facts.device, &stats) == KINTSU_OK) {
            bytes += stats.now.idle;
            if (stats.limit)
                bytes = min_u64(bytes, excess(stats.limit, stats.now.reserved - stats.now.idle));
        }
        bytes -= bytes / 10;
    }
    return bytes < 8 ? bytes : round_down(bytes, bit(highest_bit(bytes) - 2));
}

static kintsu_status open_request(struct run *run, const kintsu_attribution *job) {
    CHECK(request_open(&run->request, job));
    const kintsu_attribution *own = &run->request.job;
    bool is_slight = false;
    for (size_t i = 0; i < own->damping_count; i++)
        is_slight |= own->dampings[i] < SLIGHT_DAMPING;
    if (is_slight && own->precision != KINTSU_PRECISION_FP32 &&
        !(own->flags & KINTSU_ATTRIBUTE_ABSOLUTE_DAMPING))
        report_note(run,
                    "a damping under %g magnifies the rounding of tf32 and bf16 until it can swamp "
                    "the results",
                    SLIGHT_DAMPING);
    const struct store *stores[] = {&run->request.train, &run->request.queries};
    for (int i = 0; i < 2; i++)
        if (stores[i]->has_holes)
            report_note(
                run,
                "%s has rows that were never written, and read as zeros: was its writer cut off?",
                stores[i]->name);
    return KINTSU_OK;
}

static kintsu_status set_up(struct run *run) {
    struct request *request = &run->request;
    CHECK(request_check_team(request));
    CHECK(files_check(request));
    CHECK(files_claim(&run->files, request));
    CHECK(open_device(run));
    uint64_t budget = request->job.memory ? request->job.memory : checkpoint_budget(run);
    budget = min_u64(budget ? budget : usual_budget(run), STORE_MAX_ELEMENTS);
    CHECK(team_least(&request->team, &budget));
    uint64_t has_fast_doubles = run->device.facts.has_fast_doubles;
    CHECK(team_least(&request->team, &has_fast_doubles));
    CHECK(make_plan(run, budget, has_fast_doubles));
    CHECK(io_threads_start(&run->io, &run->device, request->job.threads));
    files_describe(&run->files, request, &run->plan);
    CHECK(files_open(&run->files, &request->team));
    CHECK(checkpoint_find(run));
    return run->checkpoints.serial ? KINTSU_OK : files_start_afresh(&run->files, &request->team);
}

/* ---- The stages ---- */

static kintsu_status work_on_group(struct run *run, size_t index) {
    const struct request *request = &run->request;
    const struct group *group = &run->plan.groups[index];
    bool solves = request->preconditions && gram_phase(index) >= run->checkpoints.resumed.phase;
    CHECK(device_trim(&run->device));
    if (solves) {
        CHECK(
            scope_open(&run->device, &run->grams, (uint64_t[SCOPE_MAX_BLOCKS]){gram_bytes(group)}));
        CHECK(gather_grams(run, index));
        CHECK(device_trim(&run->device));
    }
    CHECK(scope_open(&run->device, &run->inverses,
                     (uint64_t[SCOPE_MAX_BLOCKS]){inverse_bytes(request, group)}));
    if (solves) CHECK(solve_group(run, index));
    scope_close(&run->device, &run->grams);
    return request->has_ifvp_pass ? apply_inverses(run, index) : KINTSU_OK;
}

static kintsu_status work(struct run *run) {
    for (size_t i = 0; i < run->plan.group_count; i++) {
        if (gram_phase(i) + 1 < run->checkpoints.resumed.phase) continue;
        kintsu_status status = work_on_group(run, i);
        device_settle(&run->device);
        scope_close(&run->device, &run->grams);
        scope_close(&run->device, &run->inverses);
        CHECK(status);
    }
    if (run->request.needs_self) CHECK(sum_self_influence(run));
    if (run->request.probes) CHECK(score_all(run));
    CHECK(request_check_inputs(&run->request));
    return files_publish(&run->files, &run->request.team);
}

static void destroy(struct run *run, bool removes_files) {
    io_threads_stop(&run->io);
    device_close(&run->device);
    files_close(&run->files, &run->request.team, removes_files);
    store_close(&run->probes);
    store_close(&run->request.train);
    store_close(&run->request.queries);
    free(run->plan.groups);
    free(run);
}

kintsu_status kintsu_attribute(const kintsu_attribution *job) {
    struct run *run = calloc(1, sizeof *run);
    if (!run) return FAIL_NO_HOST_MEMORY();
    kintsu_status status = open_request(run, job);
    if (status == KINTSU_OK) status = set_up(run);
    if (status == KINTSU_OK) status = work(run);
    destroy(run, status == KINTSU_OK || !checkpoint_exists(run));
    return status;
}

kintsu_status kintsu_attribute_plan(const kintsu_attribution *job, kintsu_attribution_plan *plan) {
    struct run *run = calloc(1, sizeof *run);
    if (!run) return FAIL_NO_HOST_MEMORY();
    const kintsu_attribution *own = &run->request.job;
    kintsu_status status = open_request(run, job);
    if (status == KINTSU_OK && !own->memory && own->device != KINTSU_DEVICE_CPU)
        status = open_device(run);
    /* A GPU that has not been seen is taken for one that needs the more. */
    bool has_fast_doubles =
        run->device.backend ? run->device.facts.has_fast_doubles : own->device != KINTSU_DEVICE_CPU;
    if (status == KINTSU_OK)
        status = make_plan(run, own->memory ? own->memory : usual_budget(run), has_fast_doubles);
    if (status == KINTSU_OK) {
        kintsu_attribution_plan described;
        plan_describe(&run->plan, &run->request, &described);
        status = write_sized(plan, &described, sizeof described, "kintsu_attribution_plan");
    }
    destroy(run, false);
    return status;
}
