"""Where chains begin: the variables of running functions, and those of modules."""

import sys
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from types import FrameType, ModuleType
from typing import Any

from .. import _frames
from .._blocks import USER, rank_of
from .._library import OWN_CODE
from .links import variables


class Standing(IntEnum):
    """Memory is put down to the first two, or else to the first of the others that holds it."""

    USERS = 0
    LIBRARY_GLOBAL = 1
    LIBRARY_LOCAL = 2
    UNSEEN = 3
    GARBAGE = 4


@dataclass
class Root:
    """One object, with those of its names that have the best standing."""

    values: list[object]
    standing: Standing
    names: list[tuple[str, str]] = field(default_factory=list)
    """Each as a chain begins with it, and as it is told from others."""


def running_frames() -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            if not frame.f_code.co_filename.startswith(OWN_CODE):
                yield frame
            frame = frame.f_back


class Scopes:
    """All that holds variables. Through these everything leads to everything, so no chain does."""

    def __init__(self, more_frames: Iterable[FrameType]) -> None:
        self.frames = list(dict.fromkeys([*running_frames(), *more_frames]))
        modules = [
            each for each in sys.modules.copy().values() if issubclass(type(each), ModuleType)
        ]
        spaces = [*map(_frames.attributes, modules), *(frame.f_globals for frame in self.frames)]
        self.spaces = list({id(each): each for each in spaces}.values())
        self.stops: list[object] = [*self.spaces, *modules, *self.frames]
        # The collector cannot see a running function's variables.
        self.stops.append([value for frame in self.frames for _, value in variables(frame)])

    def _locals(self, wanted: Container[int]) -> Iterator[tuple[object, Standing, str, str]]:
        for frame in self.frames:
            is_users = rank_of(frame.f_code.co_filename) == USER
            standing = Standing.USERS if is_users else Standing.LIBRARY_LOCAL
            for name, value in variables(frame):
                if id(value) in wanted:
                    yield value, standing, name, f"{name} in {frame.f_code.co_name}()"

    def _globals(self, wanted: Container[int]) -> Iterator[tuple[object, Standing, str, str]]:
        for space in self.spaces:
            found = [pair for pair in list(dict.items(space)) if id(pair[1]) in wanted]
            module, file = (_text(space, key) for key in ("__name__", "__file__"))
            is_main = module in ("__main__", "__mp_main__", "")
            is_users = found and (rank_of(file) == USER if file else is_main)
            standing = Standing.USERS if is_users else Standing.LIBRARY_GLOBAL
            for name, value in found:
                if type(name) is str:
                    whole = name if is_main else f"{module}.{name}"
                    yield value, standing, whole, whole

    def roots(self, wanted: Container[int]) -> list[Root]:
        found: dict[int, Root] = {}
        for value, standing, *name in (*self._locals(wanted), *self._globals(wanted)):
            root = found.setdefault(id(value), Root([value], standing))
            if standing < root.standing:
                root.standing, root.names = standing, []
            # A library's class is imported under many names, and the user can drop none of them.
            if standing == root.standing and (standing == Standing.USERS or not root.names):
                root.names.append((name[0], name[1]))
        return sorted(found.values(), key=lambda root: root.standing)


def _text(space: dict[Any, Any], key: str) -> str:
    value = dict.get(space, key)
    return value if type(value) is str else ""
