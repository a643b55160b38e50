"""Stages 2 to 4, through attribution.h, which the structs here mirror."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from dataclasses import dataclass
from typing import Any, TypeAlias

from ._library import DEVICE_CPU, DTYPES, check, lib
from ._store import sample_ids

Path: TypeAlias = "str | os.PathLike[str]"
Gradients: TypeAlias = Any
"""The path of a store or a .npy file, a NumPy array or a tensor."""

STAGES = ("gram", "solve", "ifvp", "score")
PRECISIONS = ("fp32", "tf32", "bf16")
FILE_CACHE_FLAGS = {"auto": 0, "keep": 16, "bypass": 32}
PLAN_COUNTS = ("rows", "queries", "width", "layers", "groups", "query_batches", "chunk_rows")
PLAN_SIZES = ("memory", "peak_bytes", "read_bytes", "written_bytes", "scratch_bytes")


@dataclass(frozen=True)
class Progress:
    """`done` and `total` count rows, or in the stage "solve" layers."""

    stage: str
    number: int
    passes: int
    done: int
    total: int
    bytes: int
    seconds: float


class CGradients(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("dtype", c_uint32),
        ("path", c_char_p),
        ("data", c_void_p),
        ("rows", c_uint64),
        ("width", c_uint64),
    )


class CProgress(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("stage", c_uint32),
        *((name, c_uint64) for name in ("number", "passes", "done", "total", "bytes")),
        ("seconds", c_double),
        ("device", c_int32),
        ("unused", c_uint32),
        ("note", c_char_p),
    )


Callback = ctypes.CFUNCTYPE(c_bool, POINTER(CProgress), c_void_p)


class CJob(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("train", POINTER(CGradients)),
        ("queries", POINTER(CGradients)),
        ("layers", POINTER(c_uint64)),
        ("layer_count", c_size_t),
        ("dampings", POINTER(c_double)),
        ("damping_count", c_size_t),
        ("scores_path", c_char_p),
        ("self_influence_path", c_char_p),
        ("ifvp_path", c_char_p),
        ("top", c_uint64),
        ("device", c_int32),
        ("precision", c_uint32),
        ("memory", c_uint64),
        ("chunk_rows", POINTER(c_uint64)),
        ("chunk_rows_count", c_size_t),
        ("threads", c_uint32),
        ("checkpoint_ms", c_uint32),
        ("team", c_void_p),
        ("on_progress", Callback),
        ("user", c_void_p),
    )


class CPlan(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("dtype", c_uint32),
        *((name, c_uint64) for name in PLAN_COUNTS + PLAN_SIZES),
        ("bypasses_cache", c_uint32),
        ("unused", c_uint32),
    )


def _describe(given: Gradients, kept: list[object]) -> CGradients:
    """An array's memory is put in `kept`, which must outlive the call."""
    import numpy as np

    size = ctypes.sizeof(CGradients)
    if isinstance(given, (str, os.PathLike)):
        return CGradients(size, path=os.fsencode(given))
    if hasattr(given, "data_ptr"):
        array = given.detach().cpu().contiguous()
        dtype, address = str(array.dtype).removeprefix("torch."), array.data_ptr()
    else:
        array = np.asarray(given)
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        dtype, address = array.dtype.name, array.ctypes.data
    if dtype not in DTYPES or array.ndim not in (1, 2):
        raise ValueError(
            "kintsu: gradients are floats with a row for each sample, "
            f"not {dtype} of shape {tuple(array.shape)}"
        )
    kept.append(array)
    rows, width = (1, *array.shape)[-2:]
    return CGradients(size, DTYPES[dtype], None, address, rows, width)


def _device_of(device: object) -> int:
    name, _, ordinal = str(device).partition(":")
    if name == "cpu":
        return DEVICE_CPU
    if name == "cuda" and (not ordinal or (ordinal.isdecimal() and int(ordinal) < 1 << 31)):
        return int(ordinal or -1)
    raise ValueError(f'kintsu: the device is "cuda", "cuda:N" or "cpu", not {device!r}')


def _listed(kind: Any, values: Any) -> tuple[Any, int]:
    if values is None:
        return None, 0
    items = list(values) if hasattr(values, "__iter__") else [values]
    if not items or (kind is c_uint64 and not all(0 <= item < 1 << 64 for item in map(int, items))):
        raise ValueError(f"kintsu: {values!r} is empty, or has a count that is negative or huge")
    return (kind * len(items))(*items), len(items)


class Job:
    """The options that every function here takes. docs/attribute.md explains them."""

    def __init__(
        self,
        train: Gradients,
        queries: Gradients | None = None,
        *,
        layers: Sequence[int] | None = None,
        damping: float | Sequence[float] | None = None,
        absolute_damping: bool = False,
        precondition: bool = True,
        cosine: bool = False,
        top: int | None = None,
        device: object = "cuda",
        precision: str = "fp32",
        memory: int | None = None,
        restart: bool = False,
        checkpoint: float | None = None,
        file_cache: str = "auto",
        chunk_rows: int | Sequence[int] | None = None,
        threads: int | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> None:
        if precision not in PRECISIONS or file_cache not in FILE_CACHE_FLAGS:
            raise ValueError(
                f"kintsu: precision is one of {PRECISIONS}, "
                f"and file_cache of {tuple(FILE_CACHE_FLAGS)}"
            )
        # ctypes would wrap a number that does not fit its field.
        for name, count, bits in (
            ("top", top, 64),
            ("memory", memory, 64),
            ("threads", threads, 32),
        ):
            if count is not None and not 1 <= count < 2.0**bits:
                raise ValueError(f"kintsu: {name} must be above zero and below 2^{bits}")
        if checkpoint is not None and not 0 <= checkpoint <= 1e6:
            raise ValueError("kintsu: checkpoint takes seconds from 0 to a million")
        self.kept: list[object] = []
        self.progress = progress
        self.failure: BaseException | None = None
        self.c = c = CJob(ctypes.sizeof(CJob))
        switches = (absolute_damping, not precondition, cosine, restart)
        c.flags = (
            sum(bool(on) << bit for bit, on in enumerate(switches)) | FILE_CACHE_FLAGS[file_cache]
        )
        c.train = ctypes.pointer(_describe(train, self.kept))
        if queries is not None:
            c.queries = ctypes.pointer(_describe(queries, self.kept))
        c.layers, c.layer_count = _listed(c_uint64, layers)
        c.dampings, c.damping_count = _listed(c_double, damping)
        c.chunk_rows, c.chunk_rows_count = _listed(c_uint64, chunk_rows)
        c.top, c.memory, c.threads = top or 0, int(memory or 0), threads or 0
        c.device, c.precision = _device_of(device), PRECISIONS.index(precision)
        c.checkpoint_ms = 0 if checkpoint is None else max(1, round(checkpoint * 1000))
        self.is_sweep = hasattr(damping, "__iter__")

    def _on_progress(self, pointer: Any, _: object) -> bool:
        try:
            now = pointer.contents
            if now.note:
                warnings.warn("kintsu: " + os.fsdecode(now.note), stacklevel=4)
            elif self.progress:
                counts = (now.number, now.passes, now.done, now.total, now.bytes)
                self.progress(Progress(STAGES[now.stage], *counts, now.seconds))
        except BaseException as error:
            self.failure = self.failure or error
        return self.failure is None

    @contextlib.contextmanager
    def _hearing_ctrl_c(self) -> Iterator[None]:
        """An interrupt that was raised on the way into a callback would be lost there."""

        def interrupt(*_: object) -> None:
            self.failure = self.failure or KeyboardInterrupt()

        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(self, field: str, out: Path | None) -> Any:
        import numpy as np

        with contextlib.ExitStack() as stack:
            folder = "" if out else stack.enter_context(tempfile.TemporaryDirectory())
            path = out or f"{folder}/result.npy"
            setattr(self.c, field, os.fsencode(path))
            self.c.on_progress = Callback(self._on_progress)
            with self._hearing_ctrl_c():
                status = lib.kintsu_attribute(ctypes.byref(self.c))
            if self.failure:
                raise self.failure
            check(status)
            result = np.load(path, mmap_mode="r" if out else None)
        return result[None] if self.is_sweep and self.c.damping_count == 1 else result


def score(train: Gradients, queries: Gradients, out: Path | None = None, **options: Any) -> Any:
    """The scores as [train, queries], or with `top` as [queries, top] records of row and score.

    With `out` they go to that .npy file, which is given mapped, and a run that was cut off goes on.
    If the store `train` has ids, records also have `id`, and are then a copy of the file's.
    """
    import numpy as np

    found = Job(train, queries, **options).run("scores_path", out)
    ids = sample_ids(train) if found.dtype.names and isinstance(train, (str, os.PathLike)) else None
    if ids is None:
        return found
    named = np.empty(found.shape, [*found.dtype.descr, ("id", object)])
    named["row"], named["score"] = found["row"], found["score"]
    named["id"] = np.array(ids, object)[found["row"]]
    return named


def self_influence(train: Gradients, out: Path | None = None, **options: Any) -> Any:
    """Each training sample's score with itself."""
    return Job(train, **options).run("self_influence_path", out)


def ifvp(train: Gradients, out: Path | None = None, **options: Any) -> Any:
    """The preconditioned training gradients. Score against them with `precondition=False`."""
    return Job(train, **options).run("ifvp_path", out)


def plan(train: Gradients, queries: Gradients, **options: Any) -> dict[str, int]:
    """Checks the inputs, and says what `score` would take."""
    job, described = Job(train, queries, **options), CPlan(ctypes.sizeof(CPlan))
    job.c.scores_path = b"scores.npy"
    check(lib.kintsu_attribute_plan(ctypes.byref(job.c), ctypes.byref(described)))
    return {
        name: getattr(described, name) for name in (*PLAN_COUNTS, *PLAN_SIZES, "bypasses_cache")
    }
