"""Deciding when a job that is being recorded is worth a search for who holds its memory.

By the job's end its functions' variables are gone, so the search has to come between steps. It can
take a second, so it comes only after growth, and at ever longer intervals. The graphs of a small
model pile up with no growth to speak of, so one search comes in any case.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

from .._blocks import live_blocks
from . import next_node_number, obstacle, search
from .answer import NODE_BYTES, Answer, Hold

FIRST_LOOK, SURE_LOOK = 8, 32  # In steps.
LEAST_GRAPH_STEPS = 16
SECONDS = 2.0
SECONDS_BETWEEN_SAMPLES = 0.02
JUMP_FACTOR, JUMP_BYTES = 1.25, 16 << 20
HOST_BYTES = 4 << 20
SHOWN = 3


def _host_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Lookout:
    """`keep` gets the text for the report, and the bytes of the graphs that are piling up."""

    def __init__(self, live_bytes: Callable[[], int], keep: Callable[[str, int], None]) -> None:
        self._live_bytes, self._keep = live_bytes, keep
        self._steps = 0
        self._next_look = FIRST_LOOK // 2
        self._sampled_at = 0.0
        self._most = 0  # The live bytes at the last look, or after the second step.
        self._before: tuple[int, int] | None = None  # Live and host bytes, an interval ago.
        self._sizes: dict[tuple[bool, tuple[str, ...]], int] = {}
        self._has_graph = False
        self._old_nodes = 0  # Those with lower numbers date from an earlier look.

    def step(self) -> None:
        self._steps += 1
        is_due = self._steps >= self._next_look
        now = time.monotonic()
        if self._steps < 2 or not (is_due or now - self._sampled_at >= SECONDS_BETWEEN_SAMPLES):
            return
        self._sampled_at = now
        live = self._live_bytes()
        self._most = self._most or live
        has_grown = live > max(JUMP_FACTOR * self._most, self._most + JUMP_BYTES)
        if is_due:
            host = _host_bytes()
            if self._before:
                has_grown |= live > self._before[0] or host > self._before[1] + HOST_BYTES
            has_grown |= self._has_graph or self._steps == SURE_LOOK
            self._next_look, self._before = 2 * self._steps, (live, host)
        if has_grown and not obstacle():
            self._most = max(self._most, live)
            self._tell(search(live_blocks(), (), SECONDS))
        if is_due:
            self._old_nodes = next_node_number()

    def _gain(self, hold: Hold) -> int:
        return hold.size - self._sizes.get((hold.is_garbage, hold.names), 0)

    def _tell(self, answer: Answer) -> None:
        long = max(LEAST_GRAPH_STEPS, self._steps // 4)
        old = (hold for hold in answer.holds if hold.graph_began < self._old_nodes)
        graphs = [hold for hold in old if hold.graph_steps >= long]
        grown = [hold for hold in answer.holds if self._gain(hold) > 0 and hold not in graphs]
        if not self._sizes:  # Libraries' workspaces are no news.
            grown = [hold for hold in grown if hold.names or hold.is_garbage]
        shown = [*graphs[:SHOWN], *sorted(grown, key=self._gain, reverse=True)[:SHOWN]]
        what = "had grown the most" if self._sizes else "held the most"
        if shown or self._has_graph:
            lines = [line for hold in shown for line in hold.lines(answer.is_whole)]
            head = [f"After step {self._steps:,}, these variables {what}:"] if lines else []
            self._keep("\n".join(head + lines), sum(h.graph_nodes for h in graphs) * NODE_BYTES)
        self._sizes = {(hold.is_garbage, hold.names): hold.size for hold in answer.holds}
        self._has_graph = bool(graphs)
