"""Fills 1.3 times the memory that is free, and then has CUDA's libraries work beside it."""

import cupy

PIECE = 1 << 26  # Words.

free = cupy.cuda.runtime.memGetInfo()[0]
count = int(1.3 * free) // (4 * PIECE) + 1
arrays = [cupy.full(PIECE, index, dtype=cupy.uint32) for index in range(count)]
for array in arrays:
    array *= 3
matrix = cupy.ones((512, 512), dtype=cupy.float32)
assert float((matrix @ matrix).sum()) == 512**3
assert abs(complex(cupy.fft.fft2(matrix)[0, 0]) - 512**2) < 1
for index, array in enumerate(arrays):
    assert int(array.min()) == int(array.max()) == 3 * index
assert (arrays[-1].get() == 3 * (count - 1)).all()
print("right")
