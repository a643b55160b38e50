"""Getting one batch's results to disk while the model works on the next."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def to_host(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Queues their copies. The function that it gives waits for those, on any thread."""
    import torch

    copies = [each.to("cpu", non_blocking=each.is_cuda) for each in tensors]
    events = [
        torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
        for device in {each.device for each in tensors if each.is_cuda}
    ]

    def arrived() -> list[Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return arrived


class Spool:
    """Does one piece of work at a time on its own thread, inside a `with` block.

    A failure is raised by the next `put` or at the block's end, and no later work starts.
    """

    def __enter__(self) -> Spool:
        self._thread = ThreadPoolExecutor(1, "kintsu-spool")
        self._last: Future[object] | None = None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if self._last and not kind:
            self._last.result()

    def put(self, work: Callable[[], object]) -> None:
        if self._last:
            self._last.result()
        self._last = self._thread.submit(work)
