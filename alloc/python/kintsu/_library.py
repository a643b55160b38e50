"""libkintsu through ctypes. The structs mirror kintsu.h and framework.h."""

import ctypes
import importlib.util
import os
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
OWN_CODE = __file__.removesuffix("_library.py")
"""How the file names in kintsu's own frames begin. Python resolves no links in those."""
SONAME = "libkintsu.so.0"
BAD_ARGUMENT = 1
NO_MEMORY = 2
BAD_OPTION = 10
BAD_FILE = 14

SHEET_LINES = ("reserved", "requested", "rounding", "pooled", "pending", "idle", "split")
SIZES = ("peak_requested", "peak_allocated", "limit", "device_total", "device_free", "outside")
COUNTS = (
    "live_blocks",
    "peak_live_blocks",
    "stitched_blocks",
    "inactive_blocks",
    "split_blocks",
    "pending_blocks",
    "pages",
    "cached_views",
    "allocations",
    "frees",
    "out_of_memory_errors",
    "waits",
    "wait_timeouts",
    "views_built",
    "views_reused",
    "create_calls",
    "release_calls",
    "map_calls",
    "unmap_calls",
    "set_access_calls",
    "event_records",
)
SPILL_SIZES = ("spilled", "peak_spilled", "pinned", "peak_pinned")
SPILL_COUNTS = ("spilled_blocks", "spills")
HOST_SIZES = ("reserved", "requested", "pending", "peak_reserved", "peak_requested")


def _words(*names: str) -> list[tuple[str, type[c_uint64]]]:
    return [(name, c_uint64) for name in names]


class Sheet(Structure):
    _fields_ = _words(*SHEET_LINES)


class Stats(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("device", c_int32),
        ("now", Sheet),
        ("at_peak", Sheet),
        *_words(*SIZES, *COUNTS, *SPILL_SIZES, *SPILL_COUNTS, "spill_wait_ns"),
        *_words("asleep", "asleep_blocks", "to_wake", "backup"),
    )


class HostStats(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("unused", c_uint32),
        *_words(*HOST_SIZES, "live_blocks", "allocations", "pins", "unpins"),
    )


class DeviceStream(Structure):
    _fields_ = (("handle", c_void_p), ("device", c_int32), ("lasting", c_bool))


class PoolName(Structure):
    _fields_ = _words("first", "second")


class Piece(Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("device", c_int32),
        *_words("address", "size"),
        ("pool", PoolName),
        ("stream", c_void_p),
        *_words("requested", "serial", "step", "host_bytes"),
        ("site", c_void_p),
        ("stack", c_void_p),
        ("in_small_heap", c_bool),
        ("stitched", c_bool),
        ("on_host", c_bool),
    )


class Spare(Structure):
    _fields_ = _words("in_whole_pages", "split_bytes", "split_runs", "headroom")


class LabelBytes(Structure):
    _fields_ = _words("held", "peak", "at_peak")


def folders_of(package: str) -> list[Path]:
    """Where a package is installed, without importing it."""
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _load() -> ctypes.CDLL:
    # A process has one heap, so a copy of the library that is loaded already wins.
    try:
        library = ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD)
    except OSError:
        if not (PACKAGE / "lib").is_dir():
            raise ImportError(
                f"{PACKAGE} is kintsu's source, without its library: run `pip install .` in the "
                "clone, and start Python in another folder than this one's parent"
            ) from None
        library = ctypes.CDLL(str(PACKAGE / "lib" / SONAME))
    # The adapter needs that one by name, but like all compiled code calls the preload library's.
    if hasattr(everyones := ctypes.CDLL(None), "kintsu_framework_allocate"):
        library = everyones
    for name, (result, *arguments) in {
        "version": (c_char_p,),
        "last_error": (c_char_p,),
        "configure": (c_int, c_char_p),
        "get_option": (c_int, c_char_p, POINTER(c_uint64)),
        "get_stats": (c_int, c_int, POINTER(Stats)),
        "describe_site": (c_char_p, c_void_p, c_char_p, c_size_t),
        "host_get_stats": (c_int, POINTER(HostStats)),
        "set_tag": (c_int, c_char_p, POINTER(c_char_p)),
        "sleep": (c_int, c_char_p, c_uint32),
        "wake": (c_int, c_char_p, c_uint32),
        "recording_start": (c_int, c_char_p),
        "recording_stop": (c_int,),
        "recording_snapshot": (c_int,),
        "recording_path": (c_char_p, c_char_p, c_size_t),
        "framework_allocate": (c_int, POINTER(c_void_p), c_size_t, POINTER(DeviceStream), PoolName),
        "framework_free": (c_int, c_void_p),
        "framework_enter": (None,),
        "framework_meet_neighbours": (c_bool,),
        "framework_list": (c_int, c_uint64, POINTER(Piece), c_size_t, POINTER(c_size_t)),
        "framework_spare": (Spare, c_int),
        "framework_find_backup": (c_bool, c_void_p, c_size_t, POINTER(c_void_p)),
        "framework_devices": (c_uint64,),
        "framework_set_site_source": (None, c_void_p),
        "framework_last_serial": (c_uint64,),
        "framework_mark_step": (None, c_uint64),
        "framework_mark_generation": (None, c_uint32),
        "framework_recording": (c_uint64,),
        "framework_live_bytes": (c_uint64,),
        "framework_record_holders": (None, c_char_p, c_uint64),
        "framework_record_process_bytes": (None, c_int, c_uint64),
        "framework_steps": (c_uint64,),
        "framework_labels_begin": (c_int, POINTER(c_uint32), c_uint32),
        "framework_labels_end": (None,),
        "framework_set_label": (c_uint32, c_uint32),
        "framework_read_labels": (c_int, POINTER(LabelBytes), c_uint32),
    }.items():
        function = getattr(library, "kintsu_" + name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()


def last_error() -> str:
    return str(lib.kintsu_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status:
        kinds: dict[int, type[Exception]] = {BAD_OPTION: ValueError, BAD_FILE: OSError}
        raise kinds.get(status, RuntimeError)("kintsu: " + last_error())


def version() -> str:
    return str(lib.kintsu_version().decode())


def configure(options: str) -> None:
    check(lib.kintsu_configure(options.encode()))
