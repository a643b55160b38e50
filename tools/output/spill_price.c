/* The price of spilling, as text and as JSON. */
#include "common/wrapped.h"
#include "snapshot_output.h"

#include <inttypes.h>

/* Recomputing a forward pass adds about a third to a step. */
#define CHECKPOINTING_SLOWDOWN (4.0 / 3)

static void print_amounts(FILE *to, const struct spill_price *price) {
    const struct {
        uint64_t bytes;
        const char *name;
    } kinds[] = {{price->saved_tensors, "saved activations"},
                 {price->state, "optimizer state"},
                 {price->weights, "weights"},
                 {price->requests, "whatever is asked for next"}};
    const size_t count = sizeof kinds / sizeof *kinds;
    size_t only = 0;
    while (only < count && kinds[only].bytes != price->moved)
        only++;
    SAY("\nWith spilling: in %s, `kintsu run --spill` would move %s%s", units(price->capacity).text,
        price->is_least || price->requests ? "at least " : "", units(price->moved).text);
    if (only < count) SAY(" of %s", kinds[only].name);
    SAY(only < count ? ".\n" : ":\n");
    for (size_t i = 0; only == count && i < count; i++)
        if (kinds[i].bytes) SAY("  %11s  %s\n", units(kinds[i].bytes).text, kinds[i].name);
}

void spill_price_print_text(FILE *to, const struct spill_price *price) {
    print_amounts(to, price);
    if (price->requests) {
        SAY("No time can be given: a matrix product on the host's memory can be 100 times "
            "slower.\n");
        return;
    }
    const char *bus = price->bus ? "that bus" : "PCIe 5";
    if (price->step == 0) {
        say_wrapped(to, "Over %s that takes %.2g s a step, some of it beside the computation.", bus,
                    price->on_the_bus);
        return;
    }
    double slowdown = price->expected / price->step;
    /* Checkpointing slows every pass, and spilling only those that do not fit. */
    double share = price->passes ? (double)price->passes_over / price->passes : 1;
    bool is_dearer = 1 + share * (slowdown - 1) > CHECKPOINTING_SLOWDOWN;
    say_wrapped(to, "Over %s, a step of %.3g s would take %s %.3g s, or %.2f times as long.%s", bus,
                price->step, price->is_least ? "at least" : "about", price->expected, slowdown,
                is_dearer && price->saved_tensors == price->moved
                    ? " Checkpointing is likely to be faster."
                    : "");
    if (price->passes_over < price->passes / 2 && price->saved_tensors == price->moved)
        SAY("Only %" PRIu32 " of the %" PRIu32 " passes would spill.\n", price->passes_over,
            price->passes);
}

static void put_seconds(struct writer to, const char *key, double seconds) {
    if (seconds > 0)
        put_decimal(to, key, seconds);
    else
        put_null(to, key);
}

void spill_price_put_json(struct writer to, const struct spill_price *price) {
    put_count(to, "bytes", price->moved);
    put_flag(to, "at_least", price->is_least || price->requests);
    put_count(to, "activations", price->saved_tensors);
    put_count(to, "optimizer_state", price->state);
    put_count(to, "weights", price->weights);
    put_count(to, "other", price->requests);
    put_seconds(to, "bus_seconds", price->on_the_bus);
    put_seconds(to, "step_seconds", price->step);
    put_seconds(to, "fastest_seconds", price->fastest);
    put_seconds(to, "expected_seconds", price->expected);
}
