"""Seeing a layer's inputs and output gradients together. Unlike the rest, this needs torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Receiver = Callable[[Tensor, Tensor], None]


class Tap(torch.autograd.Function):
    """Passes a layer's output on, and in the backward pass hands over both factors.

    Autograd keeps the inputs, so they are freed, recomputed and checked as in training. The anchor
    requires a gradient, so that the output does even when nothing before it does.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, _: Any, receive: Receiver) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.receive = receive
        return output.detach()  # Unlike a view, this may be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.receive(*ctx.saved_tensors, gradients[0])
        return gradients[0], None, None, None


def tap(output: Tensor, inputs: Tensor, receive: Receiver) -> Any:
    anchor = None if output.requires_grad else output.new_empty(0, requires_grad=True)
    # Under autocast, the layer multiplied its inputs in the output's type.
    return Tap.apply(output, inputs.detach().to(output.dtype), anchor, receive)


@contextlib.contextmanager
def frozen(model: torch.nn.Module) -> Iterator[None]:
    """Autograd then spends nothing on parameters' gradients, and leaves their `grad` alone."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
