// Allocates through the header's typed overload, in a lambda that the standard library calls. It
// prints the line that the report should name.
#include <cstdio>
#include <functional>
#include <kintsu/kintsu.h>

extern "C" {
#include "internal.h"
}

int main() {
    if (core_reset(sim_driver(sim_create(nullptr)))) return 2;
    std::function<int()> grow = [] {
        float *numbers = nullptr;
        return kintsu_malloc(&numbers, 1 << 20) == KINTSU_OK ? __LINE__ : 0;
    };
    return std::printf("%d\n", grow()) < 0;
}
