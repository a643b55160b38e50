#include "elements.h"

#include <math.h>
#include <string.h>

const char *dtype_name(kintsu_dtype dtype) {
    static const char *const names[] = {[KINTSU_FLOAT32] = "float32",
                                        [KINTSU_BFLOAT16] = "bfloat16",
                                        [KINTSU_FLOAT16] = "float16",
                                        [KINTSU_FLOAT64] = "float64"};
    return names[dtype];
}

static float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Moved into a float32's fields, a finite float16 is 2^112 times too small, subnormal or not. */
static float from_float16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16;
    uint32_t fields = (half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00) return float_of_bits(sign | 0x7f800000 | fields);
    return float_of_bits(sign | fields) * 0x1p112F;
}

static uint16_t to_float16(float value) {
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000;
    float size = fabsf(value);
    if (isnan(value)) return (uint16_t)(sign | 0x7e00);
    if (size >= 65520) return (uint16_t)(sign | 0x7c00);
    if (size < 0x1p-14F) return (uint16_t)(sign | (uint32_t)nearbyintf(size * 0x1p24F));
    uint32_t bits = bits_of_float(size) - (112U << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

static uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of_float(value);
    if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

double element_get(const void *elements, kintsu_dtype dtype, size_t index) {
    if (dtype == KINTSU_FLOAT32) return ((const float *)elements)[index];
    if (dtype == KINTSU_FLOAT64) return ((const double *)elements)[index];
    uint32_t bits = ((const uint16_t *)elements)[index];
    return dtype == KINTSU_BFLOAT16 ? float_of_bits(bits << 16) : from_float16(bits);
}

void element_set(void *elements, kintsu_dtype dtype, size_t index, double value) {
    if (dtype == KINTSU_FLOAT32)
        ((float *)elements)[index] = (float)value;
    else if (dtype == KINTSU_FLOAT64)
        ((double *)elements)[index] = value;
    else
        ((uint16_t *)elements)[index] =
            dtype == KINTSU_BFLOAT16 ? to_bfloat16((float)value) : to_float16((float)value);
}
