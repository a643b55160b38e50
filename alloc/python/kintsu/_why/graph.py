"""The objects that lead to GPU memory or to autograd's graphs, and which roots hold each."""

import gc
import time
from collections import deque
from collections.abc import Container, Iterable
from types import FrameType

from .. import _frames
from . import autograd
from .links import Link, link, links
from .roots import Root, Scopes, Standing

GRADIENT = link(".grad")
INTO_GRAPH = link(" -> grad_fn")
IN_GRAPH = link("")
OBJECTS_BETWEEN_CLOCKS = 256


class Graph:
    """It knows each object by its index in `objects`, which it keeps alive while it lives."""

    def __init__(
        self, addresses: Container[int], frames: Iterable[FrameType], seconds: float
    ) -> None:
        self._deadline = time.monotonic() + seconds
        self._addresses = addresses
        self._indexes: dict[int, int] = {}
        self.objects: list[object] = []
        self.links: list[dict[int, Link]] = []
        self.tensors: dict[int, int] = {}
        """With the address of each one's block."""
        self.nodes: set[int] = set()
        """Autograd's."""
        self.holders: list[int] = []
        """A bit for each of `roots` that leads to the object."""

        scopes = Scopes(frames)
        leading, garbage, self.is_whole = _frames.referrers(
            scopes.stops, gc.get_objects, autograd.TensorBase, self._choose, seconds / 2
        )
        self._leading = {id(each) for each in leading}
        self.roots = scopes.roots(self._leading)
        self._add_all(value for root in self.roots for value in root.values)
        if self.is_whole:
            known = self._indexes.keys() | map(id, garbage)
            unseen = [each for each in leading if id(each) not in known]
            self.roots += [Root(unseen, Standing.UNSEEN), Root(garbage, Standing.GARBAGE)]
            self._add_all(unseen + garbage)
        self._find_holders()

    def index_of(self, each: object) -> int:
        return self._indexes[id(each)]

    def is_late(self) -> bool:
        is_late = time.monotonic() > self._deadline
        self.is_whole = self.is_whole and not is_late
        return is_late

    def _choose(self, tensors: list[object]) -> list[object]:
        chosen = []
        for count, tensor in enumerate(tensors):
            if count % OBJECTS_BETWEEN_CLOCKS == 0 and time.monotonic() > self._deadline:
                break
            if autograd.address_of(tensor) in self._addresses or autograd.may_have_graph(tensor):
                chosen.append(tensor)
        return chosen

    def _add(self, each: object) -> int:
        index = self._indexes.setdefault(id(each), len(self.objects))
        if index == len(self.objects):
            self.objects.append(each)
        return index

    def _add_all(self, starts: Iterable[object]) -> None:
        """Breadth first. What is not reached in time has no links."""
        for each in starts:
            self._add(each)
        is_late = self.is_late()
        while (index := len(self.links)) < len(self.objects):
            is_late = is_late or (index % OBJECTS_BETWEEN_CLOCKS == 0 and self.is_late())
            self.links.append({} if is_late else self._links_of(index))

    def _links_of(self, index: int) -> dict[int, Link]:
        each = self.objects[index]
        found: dict[int, Link] = {}
        if issubclass(type(each), autograd.TensorBase):
            if (address := autograd.address_of(each)) in self._addresses:
                self.tensors[index] = address
            if (gradient := autograd.gradient_of(each)) is not None:
                found[self._add(gradient)] = GRADIENT
            if (node := autograd.node_of(each)) is not None:
                found[self._add(node)] = INTO_GRAPH
                self.nodes.add(self.index_of(node))
        elif index in self.nodes or autograd.is_custom_node(each):
            found = dict.fromkeys(map(self._add, autograd.nodes_after(each)), IN_GRAPH)
            self.nodes.update(found)
            for saved in autograd.saved_by(each):
                if issubclass(type(saved), autograd.TensorBase) or id(saved) in self._leading:
                    found[self._add(saved)] = IN_GRAPH
        if id(each) in self._leading:
            for label, other in links(each, self._leading):
                found.setdefault(self._add(other), label)
        return found

    def _find_holders(self) -> None:
        holders = self.holders = [0] * len(self.objects)
        for bit, root in enumerate(self.roots):
            for value in root.values:
                holders[self.index_of(value)] |= 1 << bit
        queue = deque(index for index, bits in enumerate(holders) if bits)
        waiting = set(queue)
        count = 0
        while queue:
            count += 1
            # One turn for each object is quick, and without it there would be no answer at all.
            if count > len(holders) and count % OBJECTS_BETWEEN_CLOCKS == 0 and self.is_late():
                return
            waiting.remove(index := queue.popleft())
            for other in self.links[index]:
                if holders[index] & ~holders[other]:
                    holders[other] |= holders[index]
                    if other not in waiting:
                        waiting.add(other)
                        queue.append(other)
