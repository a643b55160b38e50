"""What tensors and autograd's nodes hold in C++, where the collector does not see it.

The caller has switched `__torch_function__` off. A subclass may have properties of the same names
as a tensor's, so those are read through the base class.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

TensorBase: Any = torch._C.TensorBase


def address_of(tensor: object) -> int:
    """Of its storage. Zero if it has none, as a sparse tensor or one that only wraps others."""
    try:
        return int(torch._C._data_address(tensor))
    except RuntimeError:
        return 0


def may_have_graph(tensor: object) -> bool:
    return bool(TensorBase.requires_grad.__get__(tensor))


def node_of(tensor: object) -> object:
    try:
        return TensorBase.grad_fn.__get__(tensor)
    except RuntimeError:  # It is a view whose base has been changed in place.
        return None


def gradient_of(tensor: object) -> object:
    has_one = TensorBase.is_leaf.__get__(tensor) or TensorBase.retains_grad.__get__(tensor)
    return TensorBase.grad.__get__(tensor) if has_one else None


def is_leaf_node(node: object) -> bool:
    return type(node) is torch._C._functions.AccumulateGrad


def number_of(node: Any) -> int:
    try:
        return int(node._sequence_nr())
    except RuntimeError:  # A custom function's context has outlived its node.
        return sys.maxsize


def nodes_after(node: Any) -> list[object]:
    try:
        return [each for each, _ in node.next_functions if each is not None]
    except RuntimeError:  # A custom function's context has outlived its node.
        return []


@functools.cache
def _saved_attributes(node_type: type) -> list[str]:
    """Reading the cooked ones would run the program's hooks, and recompute checkpoints."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[object]:
    """Tensors, or what the program's hooks have packed them into."""
    if is_leaf_node(node):
        yield node.variable
    node_type: type = type(node)
    # The cache must not keep a custom function's class alive.
    for name in ["_raw_saved_tensors"] if is_custom_node(node) else _saved_attributes(node_type):
        with contextlib.suppress(RuntimeError):  # The backward pass has freed it.
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else (saved,):
                yield getattr(each, "data", None)


def is_custom_node(each: object) -> bool:
    return issubclass(type(each), torch._C._FunctionBase)
