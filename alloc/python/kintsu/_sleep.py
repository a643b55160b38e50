"""Giving memory back to the driver for a while, and getting it back at the same addresses."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._install import require_in_use
from ._library import BAD_ARGUMENT, NO_MEMORY, check, last_error, lib

DISCARD, KEEP_BACKUP = 1, 2  # As in kintsu.h.


def _encode(tag: str | None) -> bytes | None:
    if tag is None:
        return None
    if not isinstance(tag, str):
        raise TypeError(f"a tag is a str, not {type(tag).__name__}")
    if "\0" in tag:
        raise ValueError("a tag cannot have a null character")
    return tag.encode()


def _check(status: int, no_memory: type[Exception] = MemoryError) -> None:
    if status in (BAD_ARGUMENT, NO_MEMORY):
        raise (ValueError if status == BAD_ARGUMENT else no_memory)("kintsu: " + last_error())
    check(status)


@contextlib.contextmanager
def tagged(tag: str | None) -> Iterator[None]:
    """Tags the requests of this thread alone."""
    previous = ctypes.c_char_p()
    _check(lib.kintsu_set_tag(_encode(tag), previous))
    try:
        yield
    finally:
        _check(lib.kintsu_set_tag(previous, None))


@functools.cache
def untag_generator_states() -> None:
    """The first capture allocates state for the random number generator, which all graphs share."""
    from torch.cuda import CUDAGraph

    for name in ("capture_begin", "register_generator_state"):
        if method := getattr(CUDAGraph, name, None):
            setattr(CUDAGraph, name, _untagged(method))


def _untagged(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with tagged(None):
            return method(*args, **kwargs)

    return call


@contextlib.contextmanager
def region(tag: str | None) -> Iterator[None]:
    """Tag what this thread allocates inside, for `sleep` and `wake`. The innermost tag counts, and
    None means no tag. Backward passes inside run on this thread, so that gradients get the tag too.
    """
    require_in_use("region")
    if torch := sys.modules.get("torch"):
        untag_generator_states()
    one_thread = torch.autograd.set_multithreading_enabled if torch else contextlib.nullcontext
    with tagged(tag), one_thread(False):
        yield


def _refuse_in_capture(what: str) -> None:
    """The core knows of another library's capture only once it has allocated in it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"kintsu: cannot {what}: a CUDA graph is being captured")


def sleep(tag: str | None = None, *, keep: bool = True) -> None:
    """Give the memory of `tag`, or all memory, back to the driver until `wake`.

    The contents go to the host, or with `keep=False` are lost. Tensors keep their addresses and may
    be deleted, but must not be used. Raises ValueError for a tag that no region has had,
    MemoryError if the host has no room, and RuntimeError if something cannot sleep safely.
    """
    require_in_use("sleep")
    _refuse_in_capture("sleep")
    _check(lib.kintsu_sleep(_encode(tag), 0 if keep else DISCARD))


def wake(tag: str | None = None, *, keep_backup: bool = False) -> None:
    """Bring back the memory of `tag`, or all memory. Captured graphs are valid again.

    `keep_backup` keeps the host's buffer, which makes the next sleep faster. If the GPU has no
    room, this raises torch.OutOfMemoryError, or without PyTorch MemoryError. Try again then.
    """
    require_in_use("wake")
    _refuse_in_capture("wake")
    torch = sys.modules.get("torch")
    status = lib.kintsu_wake(_encode(tag), KEEP_BACKUP if keep_backup else 0)
    _check(status, torch.OutOfMemoryError if torch else MemoryError)
