#include "harness.h"
#include "internal.h"
#include "program.h"

#include <stdio.h>

static struct sim *sim;

static uint32_t *word_at(uint64_t addr) {
    return (uint32_t *)(uintptr_t)addr;
}

static void set_context(enum program_context context) {
    sim_set_device(sim, context == CONTEXT_NONE ? -1 : 0);
    if (context == CONTEXT_PRIVATE) sim_use_private_context(sim);
}

static const struct driver *start(void) {
    sim = sim_create(&(struct sim_config){.device_count = 2, .backed = true});
    ck_assert_ptr_nonnull(sim);
    set_context(CONTEXT_PRIMARY);
    return sim_driver(sim);
}

static const char *finish(void) {
    static char text[512];
    const char *violation = sim_violation(sim);
    (void)snprintf(text, sizeof text, "%s", violation ? violation : "");
    sim_destroy(sim);
    return text[0] ? text : NULL;
}

static bool has_context(int device) {
    return sim_counts(sim).context_mask >> device & 1;
}

static void reset_device(void) {
    sim_device_reset(sim, 0);
}

static kintsu_stream stream_create(bool blocking) {
    return sim_stream_create(sim, 0, blocking);
}

static void stream_destroy(kintsu_stream stream) {
    sim_stream_destroy(sim, stream);
}

static void stream_wait(kintsu_stream waiter, kintsu_stream other) {
    sim_stream_wait(sim, waiter, other);
}

/* Simulated work moves no data, so the host does it at once. */
static void increment(kintsu_stream stream, uint64_t from, uint64_t to, enum program_pace pace) {
    sim_launch(sim, stream, word_at(from), sizeof(uint32_t), 1);
    sim_launch(sim, stream, word_at(to), sizeof(uint32_t), 1);
    if (pace == PACE_GATED) sim_stall(sim, stream, true);
    *word_at(to) = *word_at(from) + 1;
}

static void open_gate(void) {
    sim_finish_all(sim);
}

static void write_word(uint64_t addr, uint32_t word) {
    sim_finish_all(sim);
    *word_at(addr) = word;
}

static uint32_t read_word(uint64_t addr) {
    sim_finish_all(sim);
    return *word_at(addr);
}

static bool can_access(int device, uint64_t addr) {
    struct sim_place place;
    return sim_translate(sim, word_at(addr), &place) && (place.access_mask >> device & 1);
}

static void capture_begin(kintsu_stream stream) {
    sim_capture_begin(sim, stream);
}

static bool capture_end(kintsu_stream stream) {
    struct sim_graph *graph = sim_capture_end(sim, stream);
    bool valid = graph != NULL;
    sim_graph_destroy(graph);
    return valid;
}

const struct program program_on_sim = {
    .start = start,
    .finish = finish,
    .set_context = set_context,
    .has_context = has_context,
    .reset_device = reset_device,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_wait = stream_wait,
    .increment = increment,
    .open_gate = open_gate,
    .write = write_word,
    .read = read_word,
    .can_access = can_access,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
};
