#include "commands.h"
#include "input/text_trace.h"
#include "replay/arguments.h"
#include "replay/model_replay.h"
#include "replay/output.h"
#include "replay/target.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct trial {
    const struct trace *trace;
    struct replay_config config;
    struct problem *problem;
};

static bool run(const struct trace *trace, const struct replay_config *config,
                struct replay_result *result, struct problem *problem) {
    return config->allocator == ALLOCATOR_KINTSU ? replay_run(trace, config, result, problem)
                                                 : model_replay_run(trace, config, result, problem);
}

static bool try_limit(void *user, uint64_t limit, bool *finished) {
    struct trial *trial = user;
    struct replay_result result;
    trial->config.limit = limit;
    if (!run(trial->trace, &trial->config, &result, trial->problem)) return false;
    *finished = result.finished;
    replay_result_destroy(&result);
    return true;
}

static bool search_limits(const struct outcome *outcome, struct limit_answer *answer,
                          struct problem *problem) {
    struct trial trial = {outcome->trace, *outcome->config, problem};
    struct limit_question question = {.floor = outcome->trace->peak_requested,
                                      .ceiling = outcome->result.device.total_bytes,
                                      .step = outcome->result.device.granularity,
                                      .attempt = try_limit,
                                      .user = &trial};
    if (trial.config.allocator != ALLOCATOR_KINTSU)
        question.floor = model_replay_floor(trial.trace, &trial.config);
    return limit_search(&question, answer);
}

static void note_out_of_memory(const struct replay_result *result, struct problem *problem) {
    problem->line = result->failure.block->alloc_line;
    problem_set(problem, STATUS_OUT_OF_MEMORY, "in step %" PRIu32 ": %s", result->failure.step,
                result->failure.message);
}

static void replay_trace(const struct replay_arguments *arguments, const char *name,
                         const struct trace *trace, struct table *table, struct problem *problem) {
    struct limit_answer limits;
    struct outcome outcome = {.name = name,
                              .trace = trace,
                              .config = &arguments->config,
                              .limits = arguments->smallest_limit ? &limits : NULL,
                              .with_steps = arguments->with_steps};
    if (!run(trace, outcome.config, &outcome.result, problem)) return;
    if (!outcome.limits || search_limits(&outcome, &limits, problem)) {
        if (!arguments->json) table_add_row(table, &outcome);
        bool printed = !arguments->json || output_json(&outcome, problem);
        if (printed && !outcome.result.finished) note_out_of_memory(&outcome.result, problem);
    }
    replay_result_destroy(&outcome.result);
}

static enum exit_status replay_files(const struct replay_arguments *arguments) {
    struct table table = {0};
    for (int i = 0; i < arguments->path_count; i++)
        table_fit_name(&table, arguments->paths[i]);

    enum exit_status worst = STATUS_OK;
    for (int i = 0; i < arguments->path_count; i++) {
        const char *path = arguments->paths[i];
        struct problem problem = {0};
        struct trace trace = {0};
        if (text_trace_read(path, &trace, &problem))
            replay_trace(arguments, path, &trace, &table, &problem);
        trace_destroy(&trace);
        if (problem.status != STATUS_OK)
            (void)problem_print(&problem, strcmp(path, "-") == 0 ? "standard input" : path);
        if (problem.status > worst) worst = problem.status;
        (void)fflush(stdout);
    }
    table_end(&table);
    return worst;
}

static enum exit_status parse_and_replay(int argc, char **argv, const char **options) {
    struct problem problem = {0};
    struct replay_arguments arguments;
    if (!replay_parse_arguments(argc, argv, options, &arguments, &problem))
        return problem_print(&problem, NULL);
    if (arguments.help) {
        (void)fputs(replay_help, stdout);
        return STATUS_OK;
    }
    /* What would fail for every trace is said once. */
    if (!replay_apply_options(&arguments.config, &problem) ||
        !arguments.config.target->probe(&problem))
        return problem_print(&problem, NULL);
    return replay_files(&arguments);
}

enum exit_status command_replay(int argc, char **argv) {
    const char **options = calloc((size_t)argc, sizeof *options);
    if (!options) {
        struct problem problem = {0};
        (void)no_host_memory(&problem);
        return problem_print(&problem, NULL);
    }
    enum exit_status status = parse_and_replay(argc, argv, options);
    free(options);
    return status;
}
