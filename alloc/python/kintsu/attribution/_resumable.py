"""Writing a store in parts, so that ranks can share it and a kill costs little.

Each rank writes its rows into the one file, and notes them in a file of its own once they are on
disk. All notes carry the recipe, which says what the rows are made from. The store has no
description until it is whole, so nothing reads it before. The embeddings' records go with their
rows, into a second file.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from ._spool import Spool
from ._store import HEADER_BYTES, RECIPE_FILE, RECORDS_FILE, StoreWriter, write_json

SECONDS_BETWEEN_NOTES = 30.0

# A part's rows, and a function that calls `write_records` if it has any.
Made = tuple[Any, Callable[[], None]]


class SharedStore(StoreWriter):
    """One rank calls `open` and `finish`, and in between all call `write`."""

    _is_in_doubt = False

    def open(
        self, rows: int, record_bytes: int, is_same: Callable[[Any], bool], recipe: object
    ) -> list[range]:
        """Locks the folder until `close`, and gives the rows that are missing."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self._lock()
        self.rows = rows
        known = self.path / RECIPE_FILE
        if not known.exists() and self._index.exists():
            raise FileExistsError(f"kintsu: {self.path} holds a store that was made in another way")
        sizes = {self._data: self._offset(rows), self.path / RECORDS_FILE: record_bytes}
        sizes = {path: size for path, size in sizes.items() if size}
        is_there = known.exists() and all(
            path.exists() and path.stat().st_size == size for path, size in sizes.items()
        )
        if is_there and is_same(json.loads(known.read_bytes())):
            return [] if self._index.exists() else self._missing()
        # No crash may leave old notes, or an old description, under the new recipe.
        self._remove_files()
        self._remove_notes()
        os.fsync(self._folder)
        write_json(known, recipe)
        for path, size in sizes.items():
            with path.open("wb") as file:
                file.truncate(size)
        return [range(rows)]

    def write(self, parts: list[range], make: Callable[[range], Made]) -> None:
        note = self.path / f"done-{uuid.uuid4().hex}.json"
        done: list[list[int]] = []
        noted_at = time.monotonic()

        def keep(
            part: range, add_rows: Callable[[], None], add_records: Callable[[], None]
        ) -> None:
            nonlocal noted_at
            self.rows, self._end = part.start, self._offset(part.start)
            self._dropped = min(self._dropped, self._end)
            add_records()
            add_rows()
            if done and done[-1][1] == part.start:
                done[-1][1] = part.stop
            else:
                done.append([part.start, part.stop])
            if time.monotonic() - noted_at >= SECONDS_BETWEEN_NOTES:
                self._note(note, done)
                noted_at = time.monotonic()

        rows = self.rows
        self._file = os.open(self._data, os.O_WRONLY)
        try:
            with Spool() as spool:
                for part in parts:
                    made, add_records = make(part)
                    if len(made) != len(part):
                        raise ValueError(f"kintsu: {len(part)} samples gave {len(made)} losses")
                    spool.put(partial(keep, part, self.stage(made), add_records))
                    del made  # The next part's rows can have its memory.
        finally:
            self.rows = rows
            try:
                self._note(note, done)
            finally:
                os.close(self._file)
                self._file = -1

    def write_records(self, records: Any, first: int) -> None:
        """`first` is the number of the first among all the records."""
        with (self.path / RECORDS_FILE).open("r+b") as file:
            file.seek(first * records.itemsize)
            file.write(records.tobytes())

    def finish(self) -> None:
        if self._index.exists():
            return
        if missing := self._missing():
            raise RuntimeError(
                f"kintsu: no rank's row {missing[0].start} has arrived in {self.path}. All ranks "
                "must see the same folder"
            )
        self._file, self._end = os.open(self._data, os.O_WRONLY), self._offset(self.rows)
        self._finish()
        self._remove_notes()

    def close(self) -> None:
        if self._folder >= 0:
            self._close()

    def _offset(self, row: int) -> int:
        return HEADER_BYTES + row * self._columns * (4 if self.dtype == "float32" else 2)

    def _note(self, note: Any, done: list[list[int]]) -> None:
        # Linux reports a failed sync only once, so what a second one says is not to be trusted.
        if self._is_in_doubt:
            return
        self._is_in_doubt = True
        os.fsync(self._file)
        with contextlib.suppress(FileNotFoundError), (self.path / RECORDS_FILE).open("r+b") as file:
            os.fsync(file)
        self._is_in_doubt = False
        write_json(note, done, None)

    def _remove_notes(self) -> None:
        for note in self.path.glob("done-*.json*"):
            note.unlink()

    def _missing(self) -> list[range]:
        notes = (json.loads(note.read_bytes()) for note in self.path.glob("done-*.json"))
        missing, reached = [], 0
        for start, stop in sorted([*(part for note in notes for part in note), [self.rows] * 2]):
            if start > reached:
                missing.append(range(reached, start))
            reached = max(reached, stop)
        return missing
