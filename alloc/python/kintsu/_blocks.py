"""Live blocks, and the Python lines that allocated them."""

import atexit
import ctypes
import functools
import os
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import _cells, _native
from ._html import table
from ._library import OWN_CODE, Piece, check, folders_of, lib

PLUMBING, LIBRARY, USER = 0, 1, 2


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Block:
    """One allocation: for PyTorch, one tensor's storage."""

    address: int
    size: int
    """In bytes, as requested."""
    device: int
    step: int
    """How many steps had been marked when it was allocated."""
    where: str
    """The user's innermost line, and inside that the library's line, package and module."""
    _stack: int | tuple[Frame, ...] = field(repr=False)
    spilled: bool = field(default=False, repr=False)
    """Whether it is in the host's memory, under the option `spill`."""

    @property
    def stack(self) -> tuple[Frame, ...]:
        """The Python frames that allocated it, innermost first and at most 128."""
        if isinstance(self._stack, tuple):
            return self._stack
        if not self._stack:
            return ()
        from . import _frames

        return tuple(Frame(*line) for line in _frames.lines(self._stack))


class Holder(NamedTuple):
    where: str
    size: int
    blocks: int

    def __str__(self) -> str:
        return f"{size_text(self.size)} in {count_text(self.blocks, 'block')} from {self.where}"


class Holders(list[Holder]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        rows = [(size_text(each.size), f"{each.blocks:,}", each.where) for each in self]
        return table(("Size", "Blocks", "Allocated at"), rows)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.{0 if unit == 'B' else 2}f} {unit}"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@functools.cache
def _rules() -> list[tuple[str, int]]:
    """A file has the rank of the first text that is in its name, or else is the user's."""
    plumbing = [OWN_CODE, "/torchinductor_", "<frozen ", "<eval_with_key>"]
    plumbing += [f"{folder}/" for name in ("torch", "cupy") for folder in folders_of(name)]
    rules = [(text, PLUMBING) for text in plumbing]
    rules += [("/site-packages/", LIBRARY), ("/dist-packages/", LIBRARY)]
    return [*rules, (sysconfig.get_path("stdlib") + "/", PLUMBING)]


@functools.cache
def record_lines() -> None:
    """From now on, each block notes the Python stack that allocates it."""
    try:
        from . import _frames
    except ImportError:
        warnings.warn(
            "kintsu was not built for this Python, so blocks will not name their lines. "
            "Install it with this Python's pip, where its headers (python3-dev) are present.",
            stacklevel=3,
        )
        return
    for text, rank in _rules():
        _frames.add_rule(os.fsencode(text), rank)
    lib.kintsu_framework_set_site_source(_frames.source())
    # Other threads' frames are freed under them when the interpreter ends.
    atexit.register(lib.kintsu_framework_set_site_source, None)
    # Before that, and before the interpreter's end frees what the program had leaked.
    atexit.register(lib.kintsu_recording_stop)


@functools.cache
def _describe(site: int) -> str:
    text = ctypes.create_string_buffer(4096)
    lib.kintsu_describe_site(site, text, len(text))
    return text.value.decode(errors="replace")


def blocks_between(after_serial: int, last_serial: int) -> list[Block]:
    count = ctypes.c_size_t(256)
    while True:
        pieces = (Piece * (count.value + count.value // 8))()
        check(lib.kintsu_framework_list(after_serial, pieces, len(pieces), ctypes.byref(count)))
        if count.value <= len(pieces):
            break
    found = sorted(pieces[: count.value], key=lambda piece: piece.serial)
    where = {site: _cells.name_in(_describe(site)) for site in {piece.site for piece in found}}
    return [
        Block(p.address, p.requested, p.device, p.step, where[p.site], p.stack or 0, p.on_host)
        for p in found
        if p.serial <= last_serial
    ]


@functools.cache
def rank_of(file: str) -> int:
    return next((rank for text, rank in _rules() if text in file), USER)


def _describe_stack(stack: tuple[Frame, ...]) -> str:
    """As frames/sites.c describes those of kintsu's own blocks."""
    if not stack:
        return "an unrecorded line"
    ranks = [rank_of(frame.file) for frame in stack]
    index = ranks.index(max(ranks))
    text = "{}:{} in {}".format(*stack[index])
    if ranks[index] == USER and LIBRARY in ranks[:index]:
        file, line, function = stack[ranks.index(LIBRARY)]
        text += f", through {Path(file).name}:{line} in {function}"
        _, is_installed, below = file.rpartition("-packages/")
        if is_installed and "/" in below:
            text += f" ({below.partition('/')[0]})"
    return _cells.name_in(text)


def _native_blocks() -> list[Block]:
    describe = functools.cache(_describe_stack)
    blocks = []
    for device, block in _native.live_blocks():
        stack = tuple(Frame(f["filename"], f["line"], f["name"]) for f in block["frames"][:128])
        size = block["requested_size"]
        blocks.append(Block(block["address"], size, device, 0, describe(stack), stack))
    return blocks


def live_blocks() -> list[Block]:
    """Every block that PyTorch and CuPy hold, on all devices, oldest first.

    On PyTorch's own allocator they come by address, and have lines only while its history is on.
    """
    if _native.is_in_use():
        return _native_blocks()
    return blocks_between(0, lib.kintsu_framework_last_serial())


def holders(blocks: Iterable[Block] | None = None) -> list[Holder]:
    """Add up `blocks`, or all live ones, by the line that allocated them. The largest is first."""
    sizes = defaultdict(list)
    for block in live_blocks() if blocks is None else blocks:
        sizes[block.where].append(block.size)
    found = [Holder(where, sum(each), len(each)) for where, each in sizes.items()]
    return Holders(sorted(found, key=lambda holder: -holder.size))


def holders_text(found: list[Holder], shown: int = 10) -> list[str]:
    lines = [f"  {holder}" for holder in found[:shown]]
    if rest := found[shown:]:
        size = size_text(sum(holder.size for holder in rest))
        lines.append(f"  {size} from {count_text(len(rest), 'more line')}")
    return lines
