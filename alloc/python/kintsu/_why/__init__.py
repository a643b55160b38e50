"""Which of the program's variables hold GPU memory."""

import dataclasses
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType

from .. import _native
from .._blocks import Block, live_blocks
from .answer import Answer

SECONDS = 5.0


def obstacle() -> str | None:
    if not importlib.util.find_spec("kintsu._frames"):
        return "kintsu was not built for this Python"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "other threads of a free-threaded Python could change objects under it"
    if "torch" not in sys.modules:
        return "it follows PyTorch's tensors, and PyTorch has not been imported"
    if _native.backend() == "cudaMallocAsync":
        return "PyTorch's back end cudaMallocAsync does not list its blocks"
    return None


def next_node_number() -> int:
    """Each thread numbers autograd's nodes in the order in which it makes them."""
    torch = sys.modules.get("torch")
    return int(torch._C._autograd._get_sequence_nr()) if torch else 0


def search(
    blocks: Iterable[Block], frames: Iterable[FrameType] = (), seconds: float = SECONDS
) -> Answer:
    """For live blocks, and all graphs. The variables of `frames` count as if they still ran."""
    from .holds import find

    return find(blocks, frames, seconds)


def why(blocks: Iterable[Block] | None = None, *, seconds: float = SECONDS) -> Answer:
    """Find the variables that hold the GPU's memory, or only `blocks`. Print the result.

    It runs none of the program's code, frees nothing, and gives up after about `seconds`.
    """
    if not seconds > 0:
        raise ValueError(f"`seconds` must be more than 0, not {seconds}")
    if reason := obstacle():
        raise RuntimeError(f"kintsu.why cannot answer: {reason}")
    if blocks is None:
        return search(live_blocks(), (), seconds)
    wanted = set(blocks)
    if not all(isinstance(each, Block) for each in wanted):
        raise TypeError("`blocks` must come from kintsu.live_blocks() or from a generation")
    answer = search(wanted.intersection(live_blocks()), (), seconds)
    return dataclasses.replace(answer, holds=tuple(each for each in answer.holds if each.blocks))


def explain(blocks: Iterable[Block], shown: int = 3) -> list[str]:
    """Lines to add to another message, or none."""
    return [] if obstacle() else why(blocks).lines(shown)
