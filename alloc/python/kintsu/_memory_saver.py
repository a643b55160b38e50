"""Serving torch_memory_saver's regions from kintsu's tags.

Its own way gives each region to PyTorch's allocator, which cannot stitch. That way still serves
what kintsu lacks: backups on disk, and TMS_INIT_ENABLE, which makes a whole process a region.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from . import _sleep
from ._install import is_installed
from ._library import lib

DEFAULT_TAG = "default"

_tags: dict[tuple[str, bool], str] = {}  # kintsu's, by its tag and whether the contents are kept.
_thread = threading.local()


def _is_on(variable: str) -> bool:
    return os.getenv(variable, "").lower() in ("1", "true", "yes")


def _tagged(tag: str, keeps: bool) -> contextlib.AbstractContextManager[None]:
    """It decides for each block whether to keep the contents, and kintsu for each tag."""
    name = _tags.setdefault((tag, bool(keeps)), f"{tag} ({'kept' if keeps else 'dropped'})")
    return _sleep.tagged(name)


def _in_its_own_region() -> bool:
    return bool(getattr(_thread, "depth", 0))


@contextlib.contextmanager
def _its_own(scope: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """All that is nested in such a region has to be its own too."""
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        with scope:
            yield
    finally:
        _thread.depth -= 1


def _meant(tag: str | None) -> list[tuple[str, bool]]:
    return [(name, keeps) for (its, keeps), name in list(_tags.items()) if not tag or tag == its]


class _Methods:
    """They replace those of TorchMemorySaver, which `_before` then has."""

    _before: Any
    _impl: object
    retain_cpu_backup: bool

    def region(
        self, tag: str = DEFAULT_TAG, enable_cpu_backup: bool = False, *args: Any, **kwargs: Any
    ) -> contextlib.AbstractContextManager[None]:
        if (args and args[0]) or kwargs.get("enable_disk_backup") or _in_its_own_region():
            return _its_own(self._before.region(self, tag, enable_cpu_backup, *args, **kwargs))
        return _tagged(tag, enable_cpu_backup)

    @contextlib.contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = DEFAULT_TAG,
        enable_cpu_backup: bool = False,
        cpu_backup_backend: object = None,
    ) -> Iterator[None]:
        del cpu_backup_backend
        graph = (cuda_graph, pool, stream, capture_error_mode)
        if _in_its_own_region():
            with self._before.cuda_graph(self, *graph, tag, enable_cpu_backup):
                yield
        else:
            with torch.cuda.graph(*graph), _tagged(tag, enable_cpu_backup):
                yield

    def disable(self) -> contextlib.AbstractContextManager[None]:
        scope: contextlib.AbstractContextManager[None]
        scope = self._before.disable(self) if _in_its_own_region() else _sleep.tagged(None)
        return scope

    def pause(self, tag: str | None = None) -> None:
        for name, keeps in _meant(tag):
            _sleep.sleep(name, keep=keeps)
        if self._impl:
            self._before.pause(self, tag)

    def resume(self, tag: str | None = None) -> None:
        # Setting the property initialises the library, and before that only the variable can be on.
        retains = self._impl and getattr(self, "retain_cpu_backup", False)
        retains = retains if self._impl else _is_on("TMS_RETAIN_CPU_BACKUP")
        for name, _ in _meant(tag):
            _sleep.wake(name, keep_backup=bool(retains))
        if self._impl:
            self._before.resume(self, tag)

    def get_cpu_backup(self, x: Any, zero_copy: bool = False) -> Any:
        if not x.is_contiguous():
            raise ValueError("only a contiguous tensor has its backup in one piece")
        address = ctypes.c_void_p()
        if not lib.kintsu_framework_find_backup(x.data_ptr(), x.nbytes, address):
            return self._before.get_cpu_backup(self, x, zero_copy)
        if not address.value:
            return None
        raw = (ctypes.c_char * x.nbytes).from_address(address.value)
        backup = torch.frombuffer(raw, dtype=x.dtype).view(x.shape)
        return backup if zero_copy else backup.clone()


def serve(module: Any) -> None:
    """`module` is torch_memory_saver, which has just been imported."""
    saver = module.TorchMemorySaver
    if not is_installed() or _is_on("TMS_INIT_ENABLE") or "_before" in vars(saver):
        return
    _sleep.untag_generator_states()
    names = [name for name in vars(_Methods) if name[0] != "_" and name in vars(saver)]
    saver._before = type("Before", (), {name: vars(saver)[name] for name in names})
    for name in names:
        setattr(saver, name, vars(_Methods)[name])
