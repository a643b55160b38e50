"""Writing a store of gradients. docs/file-formats.md has the format."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import operator
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ._spool import to_host

NPY_TYPES = {"float32": "<f4", "bfloat16": "<u2", "float16": "<f2"}
# Room for any number of rows, and aligned for direct reads.
HEADER_BYTES = 4096
# A small store is read faster from the file cache. Beyond this size, a store is kept out of it.
CACHED_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
DROP_EVERY_BYTES = 16 << 20
LIBC, SYNC_FILE_RANGE_WRITE = ctypes.CDLL(None), 2
IDS_FILE, RECIPE_FILE, RECORDS_FILE = "ids.json", "recipe.json", "embeddings.bin"


def npy_header(dtype: str, rows: int, columns: int) -> bytes:
    fields = {"descr": NPY_TYPES[dtype], "fortran_order": False, "shape": (rows, columns)}
    start = b"\x93NUMPY\x01\x00" + struct.pack("<H", HEADER_BYTES - 10)
    return (start + repr(fields).encode()).ljust(HEADER_BYTES - 1) + b"\n"


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(path.name + ".new")
    with draft.open("w") as file:
        file.write(json.dumps(value, indent=indent) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def sample_ids(store: str | os.PathLike[str]) -> list[int | str] | None:
    """The id of each row's sample, or None if the store has none."""
    path = Path(store) / IDS_FILE
    if not path.is_file():
        return None
    rows = json.loads((path.parent / "store.json").read_bytes())["rows"]
    ids = json.loads(path.read_bytes())
    if not isinstance(ids, list) or len(ids) != rows:
        raise ValueError(f"kintsu: {path} does not have an id for each of the store's {rows} rows")
    return ids


def _plain_ids(ids: Any) -> list[int | str]:
    if isinstance(ids, str):
        raise TypeError("kintsu: ids must be a list with one for each sample, not one string")
    return [each if isinstance(each, str) else operator.index(each) for each in ids]


class StoreWriter:
    """Appends rows to a new store, inside a `with` block.

    `layers` gives each layer's width, in column order. `projector` must differ whenever the tables
    do. The store is finished when the block ends. After an exception, its files are removed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        layers: Mapping[str, int],
        projector: str,
        *,
        dtype: Any = "float32",
        overwrite: bool = False,
    ) -> None:
        if not isinstance(layers, Mapping):
            raise TypeError('kintsu: `layers` maps each name to a width, as in {"fc1": 4096}')
        self.path = Path(path)
        # NumPy's integers would do until the end, when neither file's header can hold them.
        self.layers = {name: operator.index(width) for name, width in layers.items()}
        self.projector = str(projector)
        self.dtype = str(dtype).removeprefix("torch.")
        self.rows = 0
        if self.dtype not in NPY_TYPES:
            raise ValueError(f"kintsu: a store holds float32, bfloat16 or float16, not {dtype}")
        if not self.layers or min(self.layers.values()) < 1:
            raise ValueError("kintsu: a store needs at least one layer, and no width below 1")
        self._overwrite = overwrite
        self._columns = sum(self.layers.values())
        self._data = self.path / "gradients.npy"
        self._index = self.path / "store.json"
        self._ids: list[int | str] = []
        self._end = self._dropped = HEADER_BYTES
        self._file = self._folder = -1

    def __enter__(self) -> StoreWriter:
        self.rows, self._end, self._dropped = 0, HEADER_BYTES, HEADER_BYTES
        self._ids = []
        self.path.mkdir(parents=True, exist_ok=True)
        self._folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._lock()
            if self._index.exists():
                if not self._overwrite:
                    raise FileExistsError(
                        f"kintsu: {self.path} holds a finished store. Pass overwrite=True"
                    )
                # No crash may leave the old description beside new rows.
                self._index.unlink()
                os.fsync(self._folder)
            self._remove_files()
            self._file = os.open(self._data, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        finished = False
        try:
            if kind is None:
                self._finish()
                finished = True
        finally:
            if not finished:
                with contextlib.suppress(OSError):
                    self._remove_files()
            self._close()

    def _remove_files(self) -> None:
        for name in (self._index.name, RECIPE_FILE, self._data.name, IDS_FILE, RECORDS_FILE):
            for suffix in ("", ".new"):
                (self.path / (name + suffix)).unlink(missing_ok=True)

    def append(self, rows: Any, ids: Iterable[int | str] | None = None) -> None:
        """Write [samples, all layers' columns], a tensor or an array, in the store's type.

        `ids` name the samples. Either all rows of a store have one, or none has.
        """
        self.stage(rows, ids, waits=True)()

    def stage(
        self, rows: Any, ids: Iterable[int | str] | None = None, *, waits: bool = False
    ) -> Callable[[], None]:
        """Queues the device's share of `append`, and gives the rest, which any thread may do."""
        import torch

        if self._file < 0:
            raise ValueError("kintsu: a StoreWriter takes rows only inside its `with` block")
        rows = rows.detach() if torch.is_tensor(rows) else torch.tensor(rows)
        if rows.dim() != 2 or rows.shape[1] != self._columns:
            raise ValueError(
                f"kintsu: rows has shape {tuple(rows.shape)}, not (samples, {self._columns})"
            )
        names = [] if ids is None else _plain_ids(ids)
        if not len(rows):
            return lambda: self._check_ids(0, names)
        stored = rows.to(getattr(torch, self.dtype)).contiguous()
        is_finite, place = stored.isfinite().view(-1).view(torch.uint8).min(0)
        # Not every type can be indexed.
        given = rows if rows.is_floating_point() and rows.element_size() > 1 else rows.double()
        tensors = stored, is_finite, place, given.take(place)
        if waits:  # This pins no memory, of which a caller's large tensor would need much.
            return lambda: self._add(names, *(each.cpu() for each in tensors))
        arrived = to_host(*tensors)
        return lambda: self._add(names, *arrived())

    def _check_ids(self, count: int, names: list[int | str]) -> None:
        if len(self._ids) + len(names) not in (0, self.rows + count):
            raise ValueError(
                f"kintsu: {self.rows + count} rows would have {len(self._ids) + len(names)} ids"
            )

    def _add(self, names: list[int | str], *tensors: Any) -> None:
        import torch

        stored, is_finite, place, given = tensors
        self._check_ids(len(stored), names)
        if not is_finite:
            row, column = divmod(int(place), self._columns)
            raise ValueError(
                f"kintsu: row {self.rows + row} has {float(given)} in layer "
                f"{self._layer_at(column)!r}, which is not finite in {self.dtype}"
            )
        self._write(stored.view(-1).view(torch.uint8).numpy().data, self._end)
        self._end += stored.nbytes
        self.rows += len(stored)
        self._ids += names
        if self._end - self._dropped >= DROP_EVERY_BYTES:
            self._drop_pages()

    def _layer_at(self, column: int) -> str:
        for name, width in self.layers.items():
            if column < width:
                return name
            column -= width
        raise IndexError(column)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"kintsu: {self.path} is being written by another job") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _write(self, data: memoryview, offset: int) -> None:
        try:
            while data:
                written = os.pwrite(self._file, data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._data)) from None

    def _drop_pages(self) -> None:
        """Starts writing the dirty pages, so that the last fsync has little left to do."""
        if self._end > CACHED_BYTES:
            # This drops the clean ones too. The next call drops those that are dirty now.
            os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            whole = ctypes.c_int64(0)
            LIBC.sync_file_range(self._file, whole, whole, SYNC_FILE_RANGE_WRITE)
        self._dropped = self._end

    def _finish(self) -> None:
        if not self.rows:
            raise ValueError(f"kintsu: there were no samples for {self.path}")
        self._write(memoryview(npy_header(self.dtype, self.rows, self._columns)), 0)
        os.ftruncate(self._file, self._end)  # The caller may have survived a failed append.
        os.fsync(self._file)
        self._drop_pages()
        if self._ids:
            write_json(self.path / IDS_FILE, self._ids, None)
        self._describe()

    def _describe(self) -> None:
        description = {
            "format": "kintsu-gradients",
            "version": 1,
            "rows": self.rows,
            "dtype": self.dtype,
            "layers": [{"name": str(name), "width": width} for name, width in self.layers.items()],
            "projector": self.projector,
        }
        write_json(self._index, description)
        os.fsync(self._folder)

    def _close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        # A data loader's forked workers share the lock, so closing alone would not release it.
        with contextlib.suppress(OSError):
            fcntl.flock(self._folder, fcntl.LOCK_UN)
        os.close(self._folder)
        self._file = self._folder = -1
