"""Putting kintsu under PyTorch."""

import ctypes
import functools
import multiprocessing
import os
import threading
import warnings
from typing import Any

from . import _cupy, _spill
from ._annotate import annotate_recordings
from ._blocks import record_lines
from ._library import PACKAGE, configure
from ._module_paths import note_module_paths
from ._neighbours import meet_neighbours
from ._steps import mark_optimizer_steps
from ._why.at_failure import explain_uncaught_failures

PLUGGABLE = PACKAGE / "lib" / "libkintsu_torch.so"
PLAIN_HOOKS = {
    "set_reset_fn": "reset",
    "set_memory_fraction_fn": "memory_fraction",
    "set_base_alloc_fn": "base_alloc",
    "set_record_stream_fn": "record_stream",
    "set_begin_allocate_to_pool": "begin_allocate_to_pool",
    "set_end_allocate_to_pool_fn": "end_allocate_to_pool",
    "set_release_pool": "release_pool",
}
TOO_LATE = (
    "kintsu.install() was called after CUDA had started, and PyTorch cannot change its allocator "
    "then. Move the call to the top of the program: above the first CUDA tensor or model, any "
    "torch.cuda call such as set_device, and any import that makes one. Or start the program with "
    "`kintsu run python ...`. In a notebook, restart the kernel."
)

_lock = threading.RLock()
_installed: bool | None = None  # None until it has been tried.


class NotInstalledWarning(RuntimeWarning):
    """PyTorch stays on its own allocator. The message says why."""


def install(*, plain: bool = False) -> bool:
    """Make kintsu PyTorch's CUDA allocator, here and in children that `multiprocessing` starts.

    For a PyTorch that the package has no adapter for, the first call compiles one. If that cannot
    be done, this warns once and returns False, and the program goes on with PyTorch's allocator.
    `plain` needs no adapter, but loses PyTorch's memory statistics, `cudnn.benchmark` and more.

    Raises RuntimeError if CUDA has started, and ValueError for a mistake in KINTSU_CONF.
    """
    import torch  # noqa: F401 (Under `kintsu run` this switches, so it must precede the lock.)

    with _lock:
        if _installed is False and not plain:
            return False
        if obstacle := switch(plain):
            message = f"kintsu is not in use, and PyTorch keeps its own allocator: {obstacle}"
            warnings.warn(message, NotInstalledWarning, stacklevel=2)
        return not obstacle


def switch(plain: bool = False) -> str | None:
    """What `install` does, for callers that tell the user themselves. Gives why it could not."""
    global _installed
    import torch

    with _lock:
        if _installed:
            return None
        if torch.cuda.is_initialized():
            raise RuntimeError(TOO_LATE)
        configure("")
        obstacle = _obstacle() or (_take_pluggable_route() if plain else _take_full_route())
        _installed = not obstacle
        if not obstacle:
            meet_neighbours()
            record_lines()
            note_module_paths()
            mark_optimizer_steps()
            explain_uncaught_failures()
            annotate_recordings()
            _pass_on_to_children(plain)
        return obstacle


def is_installed() -> bool:
    """Whether kintsu is PyTorch's allocator."""
    return bool(_installed)


def require_in_use(what: str) -> None:
    """A check for leaks that sees no blocks would always pass."""
    if not (_installed or _cupy.installed):
        raise RuntimeError(f"kintsu.{what} sees only kintsu's memory: call kintsu.install() first")


def _obstacle() -> str | None:
    import torch

    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "") not in ("", "0"):
        return "PYTORCH_NO_CUDA_MEMORY_CACHING is set"
    return None


def _take_full_route() -> str | None:
    from .build import ADAPTER, BuildError, library

    try:
        adapter = ctypes.CDLL(str(library(ADAPTER)))
    except (BuildError, OSError) as error:
        hint = "\nWithout `kintsu run`, `kintsu.install(plain=True)` needs no compiler."
        return f"{error}{hint if PLUGGABLE.exists() else ''}"
    adapter.kintsu_adapter_install.restype = ctypes.c_char_p
    refusal = adapter.kintsu_adapter_install()
    if refusal and b"started" in refusal:
        raise RuntimeError(TOO_LATE)
    if refusal:
        return str(refusal.decode())
    _sign_snapshots()
    _spill.serve(adapter)
    return None


def _sign_snapshots() -> None:
    """Nothing else in a snapshot tells kintsu's heaps from expandable segments."""
    import torch

    bindings: Any = torch._C
    take = bindings._cuda_memorySnapshot

    @functools.wraps(take)
    def take_signed(*args: Any, **kwargs: Any) -> Any:
        snapshot = take(*args, **kwargs)
        snapshot.setdefault("allocator_settings", {})["backend"] = "kintsu"
        return snapshot

    bindings._cuda_memorySnapshot = take_signed


def _take_pluggable_route() -> str | None:
    from torch.cuda.memory import CUDAPluggableAllocator, change_current_allocator

    if not PLUGGABLE.exists():
        return "this kintsu was built without a C++ compiler: install g++, and build it again"
    path = str(PLUGGABLE)
    allocator = CUDAPluggableAllocator(path, "kintsu_torch_alloc", "kintsu_torch_free")
    library = ctypes.CDLL(path)
    for setter, hook in PLAIN_HOOKS.items():
        address = ctypes.cast(getattr(library, "kintsu_torch_" + hook), ctypes.c_void_p).value
        getattr(allocator.allocator(), setter)(address)
    change_current_allocator(allocator)
    return None


class _Inheritance:
    """Installs kintsu in the process that unpickles it."""

    def __init__(self, plain: bool) -> None:
        self.plain = plain

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.plain,)


def _inherit(plain: bool) -> _Inheritance:
    try:
        install(plain=plain)
    except RuntimeError as error:
        warnings.warn(str(error), NotInstalledWarning, stacklevel=1)
    return _Inheritance(plain)


def _pass_on_to_children(plain: bool) -> None:
    """A child needs kintsu to open our tensors. It unpickles this dict before its arguments."""
    process: Any = multiprocessing.current_process()
    process._config["kintsu"] = _Inheritance(plain)
