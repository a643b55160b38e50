"""Putting each block, and each of autograd's nodes, down to the roots that hold it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import median_low
from types import FrameType

import torch

from .._blocks import Block
from . import autograd
from .answer import SHOWN_NAMES, Answer, Chain, Hold
from .chains import Target, chains
from .graph import Graph
from .roots import Root, Standing

MOST_WITH_CHAINS = 10  # Once time has run out.


def _bits(graph: Graph, *standings: Standing) -> int:
    return sum(1 << bit for bit, root in enumerate(graph.roots) if root.standing in standings)


def _steps(graph: Graph, nodes: list[int]) -> int:
    """A step's graph leads to most weights once."""
    uses = Counter(
        other
        for node in nodes
        for other in graph.links[node]
        if autograd.is_leaf_node(graph.objects[other])
    )
    return median_low(uses.values()) if uses else 0


class _Grouping:
    """A group's key has the bits of its roots, which are all in one tier."""

    def __init__(self, graph: Graph, blocks: Mapping[int, Block]) -> None:
        self.graph = graph
        self.tiers = [_bits(graph, Standing.USERS, Standing.LIBRARY_GLOBAL)]
        self.tiers += [_bits(graph, each) for each in Standing if each > Standing.LIBRARY_GLOBAL]
        holders = dict.fromkeys(blocks, 0)
        for index, address in graph.tensors.items():
            holders[address] |= graph.holders[index]
        self.blocks: dict[int, list[Block]] = defaultdict(list)
        self.tensors: dict[int, dict[int, Target]] = defaultdict(dict)
        self.nodes: dict[int, list[int]] = defaultdict(list)
        for address, bits in holders.items():
            self.blocks[self._key(bits)].append(blocks[address])
        for index, address in graph.tensors.items():
            self.tensors[self._key(holders[address])][index] = Target(address, blocks[address].size)
        for index in graph.nodes:
            self.nodes[self._key(graph.holders[index])].append(index)

    def _key(self, bits: int) -> int:
        return next((bits & tier for tier in self.tiers if bits & tier), 0)

    def size(self, key: int) -> int:
        return sum(block.size for block in self.blocks[key])

    def _roots(self, key: int) -> list[Root]:
        return [root for bit, root in enumerate(self.graph.roots) if key >> bit & 1]

    def _chains(self, key: int, targets: Mapping[int, Target]) -> list[tuple[str, int]]:
        """Each holder has to be dropped, so each gets a chain."""
        others = sum(tier & ~key for tier in self.tiers if tier & key)
        roots = [root for root in self._roots(key) if root.names][:SHOWN_NAMES]
        share = 0.75 if roots[1:] else 0.25
        found = []
        for root in roots:
            start = self.graph.index_of(root.values[0])
            own = chains(self.graph, start, root.names[0][0], others, targets, share)
            found += sorted(own, key=lambda each: -each[1])
        return found

    def hold(self, key: int, steps: int, has_chains: bool) -> Hold:
        roots = self._roots(key)
        nodes = {index: Target(index, 1) for index in self.nodes[key]}
        to_blocks = self._chains(key, self.tensors[key]) if has_chains else []
        to_nodes = self._chains(key, nodes) if has_chains and steps > 1 else []
        made = (self.graph.objects[index] for index in (nodes if steps > 1 else ()))
        return Hold(
            names=tuple(dict.fromkeys(name for root in roots for _, name in root.names)),
            size=self.size(key),
            chains=tuple(Chain(*each) for each in to_blocks),
            is_garbage=bool(roots) and roots[0].standing == Standing.GARBAGE,
            graph_chain=to_nodes[0][0] if to_nodes else "",
            graph_steps=steps,
            graph_nodes=len(nodes),
            graph_began=min(map(autograd.number_of, made), default=0),
            blocks=tuple(self.blocks[key]),
        )

    def holds(self) -> Iterator[Hold]:
        keys = sorted({*self.blocks, *self.nodes}, key=lambda key: (-self.size(key), key))
        for count, key in enumerate(keys):
            steps = _steps(self.graph, self.nodes[key])
            if self.blocks[key] or steps > 1:
                yield self.hold(key, steps, count < MOST_WITH_CHAINS or not self.graph.is_late())


def find(blocks: Iterable[Block], frames: Iterable[FrameType], seconds: float) -> Answer:
    by_address = {block.address: block for block in blocks}
    with torch._C.DisableTorchFunction():
        graph = Graph(by_address, frames, seconds)
        holds = tuple(_Grouping(graph, by_address).holds())
    return Answer(holds, graph.is_whole)
