from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

def add_rule(text: bytes, rank: int, /) -> None: ...
def source() -> int: ...
def lines(stack: int, /) -> tuple[tuple[str, int, str], ...]: ...
def set_module_call(code: CodeType, /) -> None:
    """The method through which modules are called. Its `self` must be no closure's variable."""

def set_module_path(address: int, path: bytes, /) -> None:
    """An empty path forgets the module."""

def referrers(
    stops: list[object],
    list_objects: Callable[[], list[object]],
    kind: type,
    choose: Callable[[list[object]], list[object]],
    seconds: float,
    /,
) -> tuple[list[object], list[object], bool]:
    """Finds the instances of `kind`, and has `choose` pick some.

    Gives the objects that lead to those without passing a stop, the garbage among them, and whether
    there was time to see every object.
    """

def variable(frame: FrameType, name: str, /) -> object:
    """None if it has no value."""

def attributes(instance: object, /) -> dict[Any, Any]:
    """Its own `__dict__`, whatever its class would answer, or else an empty one."""
