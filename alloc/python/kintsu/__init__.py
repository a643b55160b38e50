"""A CUDA allocator that stitches free fragments back together, for PyTorch and CuPy.

Call `kintsu.install()` before the first use of CUDA, or in a notebook `%load_ext kintsu`.
"""

from ._blocks import Block, Frame, Holder, holders, live_blocks
from ._cupy import install_cupy
from ._install import NotInstalledWarning, install, is_installed
from ._leaks import Generation, assert_no_growth, generation
from ._library import version as _version
from ._modules import ModuleMemory, ModuleWatch, watch_modules
from ._recording import Recording, record, snapshot
from ._report import Report, report
from ._sleep import region, sleep, wake
from ._spill import configure
from ._stats import stats, summary
from ._steps import mark_step
from ._why import why

__version__ = _version()

__all__ = [
    "Block",
    "Frame",
    "Generation",
    "Holder",
    "ModuleMemory",
    "ModuleWatch",
    "NotInstalledWarning",
    "Recording",
    "Report",
    "assert_no_growth",
    "configure",
    "generation",
    "holders",
    "install",
    "install_cupy",
    "is_installed",
    "live_blocks",
    "mark_step",
    "record",
    "region",
    "report",
    "sleep",
    "snapshot",
    "stats",
    "summary",
    "wake",
    "watch_modules",
    "why",
]


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext kintsu` calls."""
    from . import _notebook

    _notebook.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """What `%unload_ext kintsu` calls. PyTorch cannot go back to its own allocator."""
    from . import _notebook

    _notebook.unload(shell)
