// A C++ program with typed pointers, on a machine with no visible GPU.
#include <kintsu/kintsu.h>

#include <cstdio>

int main() {
    float *values = nullptr;
    const int *constants = nullptr;
    void *bytes = nullptr;
    bool as_expected = kintsu_malloc(&values, 4) == KINTSU_ERR_NO_DRIVER &&
                       kintsu_malloc(&bytes, 4) == KINTSU_ERR_NO_DRIVER &&
                       kintsu_malloc_async(&constants, 4, nullptr) == KINTSU_ERR_NO_DRIVER &&
                       kintsu_free_async(values, nullptr) == KINTSU_OK;
    (void)std::puts(kintsu_last_error());
    return as_expected ? 0 : 1;
}
