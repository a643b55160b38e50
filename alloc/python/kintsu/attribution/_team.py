"""Doing a step on every rank, or on the first, with no rank left waiting."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Team:
    """The ranks of torch.distributed, or this process alone."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self._dist = dist if dist.is_available() and dist.is_initialized() else None
        self.rank: int = dist.get_rank() if self._dist else 0
        self.size: int = dist.get_world_size() if self._dist else 1

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If one fails, all do, so that none is left waiting."""
        if not self._dist:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            own = work()
        except Exception as error:
            self._dist.all_gather_object(outcomes, (None, f"rank {self.rank} failed: {error}"))
            raise
        self._dist.all_gather_object(outcomes, (own, None))
        if failure := next((failure for _, failure in outcomes if failure), None):
            raise RuntimeError(f"kintsu: {failure}")
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], Result]) -> Result:
        found: Any = self.each(lambda: work() if self.rank == 0 else None)[0]
        return found  # type: ignore[no-any-return]
