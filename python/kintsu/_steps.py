"""Step marks."""

from collections.abc import Callable

from ._library import lib

listeners: list[Callable[[], None]] = []


def mark_step() -> None:
    """Mark the end of a step. `Optimizer.step` does this, unless it is inside `torch.compile`."""
    lib.kintsu_framework_mark_step()
    for listener in listeners.copy():
        listener()


def mark_optimizer_steps() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_step(optimizer: object, args: object, kwargs: object) -> None:
        # Tracing into ctypes would break the graph.
        if not torch.compiler.is_compiling():
            mark_step()

    register_optimizer_step_post_hook(after_step)
