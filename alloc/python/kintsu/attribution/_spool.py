"""Getting one batch's results to disk while the model works on the next."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def to_host(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Queues their copies. The function that it gives waits for those, on any thread."""
    import torch

    copies = [each.to("cpu", non_blocking=each.is_cuda) for each in tensors]
    events = {
        device: torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
        for device in {each.device for each in tensors if each.is_cuda}
    }

    def arrived() -> list[Tensor]:
        for device, event in events.items():
            with torch.cuda.device(device):  # A new thread would make a context on GPU 0.
                event.synchronize()
        return copies

    return arrived


class Spool:
    """Does one piece of work at a time on its own thread, inside a `with` block.

    A failure is raised by the next `put` or at the block's end, and no later work starts. No work
    outlasts the block, even after Ctrl-C. An executor would refuse work once the main thread ends.
    """

    def __enter__(self) -> Spool:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._is_free, self._has_ended = threading.Semaphore(), threading.Event()
        self._failure: BaseException | None = None
        threading.Thread(target=self._work, name="kintsu-spool", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        interrupt = None
        while not self._has_ended.is_set():
            try:
                self._queue.put(None)
                self._has_ended.wait()
            except BaseException as raised:
                interrupt = raised
        if interrupt:
            raise interrupt
        # It came before any other error, and may be the cause.
        if self._failure and self._failure is not error and isinstance(error, Exception | None):
            raise self._failure

    def put(self, work: Callable[[], object]) -> None:
        self._is_free.acquire()
        if self._failure:
            self._is_free.release()
            raise self._failure
        self._queue.put(work)

    def _work(self) -> None:
        for work in iter(self._queue.get, None):
            try:
                work()
            except BaseException as failure:
                self._failure = failure
            del work
            self._is_free.release()
        self._has_ended.set()
