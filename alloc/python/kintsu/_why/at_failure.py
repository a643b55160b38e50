"""Saying who holds the memory, when a lack of it ends the program.

Programs catch that error to search for a batch size, so the search waits until one has not.
"""

import functools
import sys
import traceback
from types import FrameType, TracebackType

from .._blocks import live_blocks
from .._library import lib
from . import obstacle, search

SHOWN, RECORDED = 5, 2


def _failed_frames(error: BaseException | None) -> list[FrameType]:
    """Of the error and its causes. None unless one of those is PyTorch's lack of GPU memory."""
    errors: dict[int, BaseException] = {}
    while error is not None and id(error) not in errors:
        errors[id(error)] = error
        error = error.__cause__ or error.__context__
    if not any(isinstance(each, sys.modules["torch"].OutOfMemoryError) for each in errors.values()):
        return []
    return [frame for each in errors.values() for frame, _ in traceback.walk_tb(each.__traceback__)]


def explain_uncaught_failures() -> None:
    earlier = sys.excepthook

    @functools.wraps(earlier)
    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        if (frames := _failed_frames(error)) and not obstacle():
            answer = search(live_blocks(), frames)
            if lines := answer.lines(SHOWN):
                print("kintsu: who holds the memory:", *lines, sep="\n", file=sys.stderr)
                head = "When memory ran out, these variables held it:"
                text = "\n".join([head, *answer.lines(RECORDED)])
                lib.kintsu_framework_record_holders(text.encode(errors="replace"), 0)

    sys.excepthook = hook
