"""What outlives a scope, and what grows from step to step."""

import contextlib
import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import overload

from . import _steps, _why
from ._blocks import Block, Holder, blocks_between, count_text, holders, holders_text, size_text
from ._html import Preformatted
from ._install import require_in_use
from ._library import lib
from ._why.answer import NODE_BYTES

MIN_STEPS = 5


class Generation(Preformatted):
    """The blocks that any thread allocated during a `with kintsu.generation(...)`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.survivors: list[Block] = []
        """Those that were still live at its end, oldest first."""
        self._after: int = lib.kintsu_framework_last_serial()
        self._last: int | None = None

    def alive(self) -> list[Block]:
        """Those that are live now."""
        last = lib.kintsu_framework_last_serial() if self._last is None else self._last
        return blocks_between(self._after, last)

    def _close(self) -> None:
        self._last = lib.kintsu_framework_last_serial()
        self.survivors = self.alive()

    def __str__(self) -> str:
        blocks = self.alive() if self._last is None else self.survivors
        verb = "live so far in" if self._last is None else "survived"
        if not blocks:
            return f"Nothing {verb} {self.name!r}."
        size = size_text(sum(block.size for block in blocks))
        head = f"{size} in {count_text(len(blocks), 'block')} {verb} {self.name!r}:"
        return "\n".join([head, *holders_text(holders(blocks)), *_why.explain(blocks)])


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


@contextlib.contextmanager
def generation(name: str = "generation") -> Iterator[Generation]:
    """Find the blocks that are allocated inside the `with` and outlive it. Frees nothing."""
    require_in_use("generation")
    scope = Generation(name)
    depth = _nesting.depth = _nesting.depth + 1
    try:
        yield scope
    finally:
        _nesting.depth -= 1
        lib.kintsu_framework_mark_generation(depth)
        scope._close()


class _GraphGrowth:
    """Looks for a variable that keeps the graph of more and more steps.

    After its backward pass a graph holds nothing on the GPU, but it stays on the host. Each look
    takes as long as the graph is large, so they come at ever longer intervals.
    """

    def __init__(self) -> None:
        self.next_look = self.first_steps = 0
        self.old_nodes = 0  # Those with lower numbers date from the look before.
        self.size = 0
        self.lines: list[str] = []

    def step(self, step: int) -> None:
        if step < self.next_look or _why.obstacle():
            return
        self.next_look = max(2 * step, MIN_STEPS)
        answer = _why.search(())
        old = [hold for hold in answer.holds if not step or hold.graph_began < self.old_nodes]
        self.old_nodes = _why.next_node_number()
        longest = max(old, key=lambda hold: hold.graph_steps, default=None)
        steps = longest.graph_steps if longest else 0
        if not step:
            self.first_steps = steps
        elif longest and 2 * (gain := steps - self.first_steps) > step:
            self.size = longest.graph_nodes * gain // steps * NODE_BYTES
            self.lines = [
                f"The host's memory grew by at least {size_text(self.size)} in {step} steps:",
                f"  {longest.graph_text()}",
                "Call .item() or .detach() on what is kept.",
            ]
        elif answer.is_whole:
            self.size, self.lines = 0, []


class _Growth:
    """Follows each line's live blocks and bytes over steps, in constant memory.

    A line grows if its blocks never fall and end higher, or if its bytes never fall and rise in
    MIN_STEPS steps. So one more small tensor a step is found however large the others are, and
    shapes that vary from step to step are not growth.
    """

    def __init__(self, warmup: int) -> None:
        self.steps = -warmup
        self.first: dict[str, Holder] = {}
        self.last: dict[str, Holder] = {}
        self.lost_blocks: set[str] = set()
        self.lost_bytes: set[str] = set()
        self.rises: Counter[str] = Counter()
        self.graph = _GraphGrowth()
        self.first_serial = 0
        if not warmup:
            self._sample()

    def step(self) -> None:
        self.steps += 1
        if self.steps >= 0:
            self._sample()

    def _sample(self) -> None:
        gc.collect()
        self.graph.step(self.steps)
        now = {holder.where: holder for holder in holders()}
        for where, before in self.last.items():
            after = now.get(where, Holder(where, 0, 0))
            if after.blocks < before.blocks:
                self.lost_blocks.add(where)
            if after.size < before.size:
                self.lost_bytes.add(where)
        if self.steps:
            nothing = Holder("", 0, 0)
            self.rises.update(at for at in now if now[at].size > self.last.get(at, nothing).size)
        self.last = now
        if not self.steps:
            self.first = now
            self.first_serial = lib.kintsu_framework_last_serial()

    def _grown(self) -> Iterator[Holder]:
        for where, last in self.last.items():
            first = self.first.get(where, Holder(where, 0, 0))
            gain = Holder(where, last.size - first.size, last.blocks - first.blocks)
            if (gain.blocks > 0 and where not in self.lost_blocks) or (
                self.rises[where] >= MIN_STEPS and where not in self.lost_bytes
            ):
                yield gain._replace(size=max(gain.size, gain.blocks))

    def judge(self, tolerance: int) -> None:
        if self.steps < MIN_STEPS:
            raise AssertionError(
                f"kintsu.assert_no_growth needs {MIN_STEPS} steps after the warm-up, but saw "
                f"{max(self.steps, 0)}. Call kintsu.mark_step() where no optimizer marks them."
            )
        grown = sorted(self._grown(), key=lambda holder: -holder.size)
        total = sum(holder.size for holder in grown)
        if total + self.graph.size <= tolerance:
            return
        lines = []
        if total:
            lines.append(
                f"GPU memory grew by {size_text(total)} in {self.steps} steps, "
                f"{size_text(total / self.steps)} a step:"
            )
            lines += [
                f"  +{size_text(h.size)}, {h.blocks:+,} blocks from {h.where}" for h in grown[:20]
            ]
            sites = {holder.where for holder in grown}
            new = blocks_between(self.first_serial, lib.kintsu_framework_last_serial())
            lines += _why.explain(block for block in new if block.where in sites)
        raise AssertionError("\n".join(lines + self.graph.lines))


@contextlib.contextmanager
def _watch_steps(growth: _Growth, tolerance: int) -> Iterator[None]:
    _steps.listeners.append(growth.step)
    try:
        yield
    finally:
        _steps.listeners.remove(growth.step)
    growth.judge(tolerance)


@overload
def assert_no_growth(
    step: Callable[[], object], *, steps: int = ..., warmup: int = ..., tolerance: int = ...
) -> None: ...
@overload
def assert_no_growth(
    *, warmup: int = ..., tolerance: int = ...
) -> AbstractContextManager[None]: ...
def assert_no_growth(
    step: Callable[[], object] | None = None,
    *,
    steps: int = 10,
    warmup: int = 2,
    tolerance: int = 0,
) -> AbstractContextManager[None] | None:
    """Raise AssertionError if live GPU memory or autograd's graphs grow by over `tolerance` bytes.

    Given `step`, calls it `warmup` times and then `steps` times. Without, use it in a `with`
    around a training loop, whose optimizer marks the steps. Garbage is collected after each step.
    """
    require_in_use("assert_no_growth")
    if warmup < 0 or tolerance < 0 or steps < MIN_STEPS:
        raise ValueError(f"`steps` must be {MIN_STEPS} or more, `warmup` and `tolerance` 0 or more")
    growth = _Growth(warmup)
    if step is None:
        return _watch_steps(growth, tolerance)
    for _ in range(warmup + steps):
        step()
        growth.step()
    growth.judge(tolerance)
    return None
