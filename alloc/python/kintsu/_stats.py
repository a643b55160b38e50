"""The balance sheet, as numbers and as text."""

import ctypes
import sys
from typing import Any

from . import _leftovers, _native
from ._blocks import holders, holders_text, live_blocks, size_text
from ._html import Text
from ._library import (
    COUNTS,
    HOST_SIZES,
    SHEET_LINES,
    SIZES,
    SPILL_COUNTS,
    SPILL_SIZES,
    HostStats,
    Stats,
    check,
    lib,
)
from ._spill import collect_waits

MEANINGS = {
    "requested": "live blocks, as asked for",
    "rounding": "their padding to 512 bytes",
    "pooled": "free, but kept for CUDA graphs and MemPools",
    "pending": "free, and cached for the stream that freed it",
    "idle": "free, in whole pages",
    "split": "free, but sharing a page with a block",
}
NATIVE_MEANINGS = {
    "requested": "live tensors, as asked for",
    "rounding": "their padding",
    "pending": "freed, but still in use on another stream",
    "idle": "free, in unused or expandable segments",
    "split": "free, but sharing a segment with a tensor",
}


def index_of(device: Any) -> int:
    """Never starts CUDA, which would make a later fork useless."""
    text = str(device).lower()
    if device is not None and text != "cuda":
        number = text.removeprefix("cuda:")
        if not (number.isdecimal() and int(number) < 64):
            raise ValueError(f"{device!r} is not a CUDA device")
        return int(number)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    used = lib.kintsu_framework_devices()
    return int((used & -used).bit_length() - 1) if used else 0


def stats(device: Any = None) -> dict[str, float]:
    """A flat dict of numbers for `device`: an index, a `torch.device`, or None for the current one.

    reserved_bytes = requested_bytes + rounding_bytes + pooled_bytes + pending_bytes + idle_bytes
    + split_bytes. `fragmentation` is the share of the reserved bytes that is free, but that no
    large request can use because it shares pages with live blocks. Cached memory does not count,
    and work in flight does not change it. Blocks on the host count in `spilled_bytes` instead,
    and sleeping ones in `asleep_bytes`.

    On PyTorch's own allocator the figures are PyTorch's, and those that it lacks are 0.
    """
    index = index_of(device)
    if _native.is_in_use():
        raw = _native.read_stats(index)
        split = raw.now.split
    else:
        collect_waits()
        raw = Stats(struct_size=ctypes.sizeof(Stats))
        if lib.kintsu_framework_devices() >> index & 1:
            check(lib.kintsu_get_stats(index, ctypes.byref(raw)))
        split = lib.kintsu_framework_spare(index).split_bytes
    host = HostStats(struct_size=ctypes.sizeof(HostStats))
    lib.kintsu_host_get_stats(ctypes.byref(host))  # In a forked child it leaves zeros.
    return {
        **{f"{line}_bytes": getattr(raw.now, line) for line in SHEET_LINES},
        "fragmentation": split / raw.now.reserved if raw.now.reserved else 0.0,
        "peak_reserved_bytes": raw.at_peak.reserved,
        **{f"{name}_bytes": getattr(raw, name) for name in SIZES + SPILL_SIZES},
        **{name: getattr(raw, name) for name in COUNTS + SPILL_COUNTS},
        "spill_wait_seconds": raw.spill_wait_ns / 1e9,
        **{f"{name}_bytes": getattr(raw, name) for name in ("asleep", "to_wake", "backup")},
        "asleep_blocks": raw.asleep_blocks,
        **{f"host_{name}_bytes": getattr(host, name) for name in HOST_SIZES},
        "steps": lib.kintsu_framework_steps(),
    }


def summary(device: Any = None) -> str:
    """The balance sheet of `device`, and the lines that hold the most."""
    index = index_of(device)
    found = stats(index)
    is_native = _native.is_in_use()
    who, meanings = ("PyTorch's allocator", NATIVE_MEANINGS) if is_native else ("kintsu", MEANINGS)
    if not found["device_total_bytes"]:
        return Text(f"{who} holds no memory on device {index}.")
    size = {key.removesuffix("_bytes"): size_text(value) for key, value in found.items()}
    limit = f", under a limit of {size['limit']}" if found["limit_bytes"] else ""
    lines = [f"{who} has reserved {size['reserved']} on device {index}{limit}:"]
    lines += [f"  {line:<9} {size[line]:>11}  {meaning}" for line, meaning in meanings.items()]
    lines += [
        f"Peak: {size['peak_requested']} requested, {size['peak_reserved']} reserved. "
        f"Fragmentation: {found['fragmentation']:.2%}.",
        f"The device has {size['device_total']}: {size['device_free']} free, and "
        f"{size['outside']} used by contexts, other libraries and other processes.",
    ]
    can_list = not is_native or _native.has_snapshots()
    blocks = [block for block in live_blocks() if block.device == index] if can_list else []
    if largest := holders(block for block in blocks if not block.spilled):
        lines += ["Largest holders:", *holders_text(largest)]
    if is_native and blocks and not _native.has_history():
        lines.append(
            "To have the lines of later tensors named, use `%load_ext kintsu`, `kintsu record` or "
            "torch.cuda.memory._record_memory_history()."
        )
    if found["spills"]:
        lines += [
            f"Spilled to the host: {size['spilled']} in {size['pinned']} of pinned memory, and "
            f"{size['peak_spilled']} at the peak. Requests waited "
            f"{found['spill_wait_seconds']:.2f} s for it.",
            *holders_text(holders(block for block in blocks if block.spilled)),
        ]
    if found["host_reserved_bytes"]:
        lines.append(
            f"Pinned on the host, for all devices: {size['host_requested']} of live blocks in "
            f"{size['host_reserved']}."
        )
    if found["to_wake_bytes"] or found["backup_bytes"]:
        lines.append(
            f"Asleep, and not on the device: {size['asleep']}, which takes {size['to_wake']} to "
            f"wake. Backups have {size['backup']} of the host's memory."
        )
    return Text("\n".join([*lines, *_leftovers.describe()]))
