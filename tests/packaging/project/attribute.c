/* Writes the inner products of two rows to scores.npy: on the CPU, or with an argument the GPU. */
#include <kintsu/attribution.h>

#include <stdio.h>

int main(int argc, char **argv) {
    (void)argv;
    const float values[] = {1, 2, 3, 4};
    kintsu_gradients rows = {.struct_size = sizeof rows, .data = values, .rows = 2, .width = 2};
    kintsu_attribution job = {.struct_size = sizeof job,
                              .flags = KINTSU_ATTRIBUTE_NO_PRECONDITIONER,
                              .train = &rows,
                              .queries = &rows,
                              .layers = &rows.width,
                              .layer_count = 1,
                              .scores_path = "scores.npy",
                              .device = argc > 1 ? 0 : KINTSU_DEVICE_CPU};
    if (kintsu_attribute(&job) == KINTSU_OK) return 0;
    (void)puts(kintsu_compute_last_error());
    return 1;
}
