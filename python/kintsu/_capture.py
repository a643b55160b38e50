"""CUDA graph captures that PyTorch does not make."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._library import check, lib
from ._stats import index_of


@contextlib.contextmanager
def foreign_capture(device: Any = None) -> Iterator[None]:
    """Put this around a capture that another library makes on a stream of its own.

    kintsu cannot see such a capture, and would break it by fencing the device. Inside the `with`,
    freed memory stays on its stream instead.
    """
    index = index_of(device)
    check(lib.kintsu_framework_foreign_capture_begin(index))
    try:
        yield
    finally:
        check(lib.kintsu_framework_foreign_capture_end(index))
