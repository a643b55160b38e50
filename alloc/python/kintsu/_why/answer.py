"""What `kintsu.why` gives. It has only texts and figures, so it keeps nothing alive."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from .._blocks import Block, count_text, holders, size_text
from .._html import Preformatted

SHOWN_NAMES = 4
NODE_BYTES = 512  # The least that one of autograd's nodes takes on the host.


class Chain(NamedTuple):
    text: str
    size: int


@dataclass(frozen=True)
class Hold:
    """Memory that the same variables hold."""

    names: tuple[str, ...]
    """Dropping all of these frees it. There are none for garbage, or for what C++ holds."""
    size: int
    chains: tuple[Chain, ...]
    """The shortest ways to its larger parts."""
    is_garbage: bool
    graph_chain: str
    """The shortest way to autograd's graph, if they hold that of several steps."""
    graph_steps: int
    graph_nodes: int
    graph_began: int = field(repr=False)
    """The number of its oldest node. A recurrent model's one step looks like many, but is young."""
    blocks: tuple[Block, ...] = field(repr=False)

    def _who(self, is_whole: bool) -> str:
        if self.is_garbage:
            return "is garbage in reference cycles, which gc.collect() frees"
        if not self.names:
            return "is in no tensor that a variable leads to" if is_whole else "was not reached"
        if len(self.names) == 1:
            return f"is held {'only ' if is_whole else ''}by {self.names[0]}"
        names = list(self.names[:SHOWN_NAMES])
        for index, (name, following) in enumerate(itertools.pairwise(names)):
            if name.partition(" ")[2] == following.partition(" ")[2]:
                names[index] = name.partition(" ")[0]  # Their function is named once.
        if more := len(self.names[SHOWN_NAMES:]):
            names.append(f"{more:,} more")
        return f"is held by each of {', '.join(names[:-1])} and {names[-1]}"

    def graph_text(self) -> str:
        return (
            f"{self.graph_chain or 'grad_fn'} -> {self.graph_steps:,} steps of autograd's graph, "
            f"whose {count_text(self.graph_nodes, 'node')} take the host's memory"
        )

    def lines(self, is_whole: bool) -> list[str]:
        bare = {name.partition(" ")[0] for name in self.names}
        rows = [(chain.size, chain.text) for chain in self.chains if chain.text not in bare]
        if not self.names:
            rows = [(each.size, f"from {each.where}") for each in holders(self.blocks)[:3]]
        lines = [f"{size_text(size):>12}  {text}" for size, text in dict.fromkeys(rows)]
        if self.graph_steps > 1:
            lines.append(f"{'':12}  {self.graph_text()}")
        head = f"{size_text(self.size) if self.size else 'A graph'} {self._who(is_whole)}"
        return [head + (":" if lines else "."), *lines]


@dataclass(frozen=True)
class Answer(Preformatted):
    holds: tuple[Hold, ...]
    """The largest is first. Each block is in one."""
    is_whole: bool
    """False if the search ran out of time."""

    def lines(self, shown: int = 10) -> list[str]:
        # A graph's cost is not in its size.
        rest = [hold for hold in self.holds[shown:] if hold.graph_steps < 2]
        graphs = [hold for hold in self.holds[shown:] if hold.graph_steps > 1]
        holds = [*self.holds[:shown], *graphs[:shown]]
        lines = [line for hold in holds for line in hold.lines(self.is_whole)]
        if rest:
            size = size_text(sum(hold.size for hold in rest))
            lines.append(f"{size} is held in {count_text(len(rest), 'other way')}.")
        if not self.is_whole:
            lines.append("The search ran out of time, so other variables may hold this memory too.")
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines()) or "No GPU memory is held."
