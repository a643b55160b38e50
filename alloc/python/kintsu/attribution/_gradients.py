"""From a PyTorch model and its batches to a store of compressed per-sample gradients."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ._layers import Layer, Method, choose_layers, make_projector
from ._losses import next_token_loss
from ._projectors import LayerProjector
from ._spool import Spool
from ._store import StoreWriter

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

Layout = Literal["samples_first", "tokens_first", "flattened"]
Reduction = Literal["mean", "sum"]
Loss = Callable[[Any, Any], "Tensor"]


def check_mode(model: Module) -> None:
    from torch.nn.modules import batchnorm, dropout

    for name, module in model.named_modules():
        if isinstance(module, batchnorm._BatchNorm) and (
            module.training or not module.track_running_stats
        ):
            raise ValueError(
                f"kintsu: {name!r} normalises by the batch, so samples have no gradients of their "
                "own. Call model.eval()"
            )
    if any(
        isinstance(each, dropout._DropoutNd) and each.training and each.p
        for each in model.modules()
    ):
        warnings.warn("kintsu: dropout makes the gradients random. Call model.eval()", stacklevel=3)


def check_order(batches: Iterable[Any]) -> None:
    """A row's number would name no sample that the user can find again."""
    from torch.utils.data import DataLoader, IterableDataset, RandomSampler

    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, IterableDataset):
        return
    order = batches.sampler if batches.batch_sampler is None else batches.batch_sampler
    inner = getattr(order, "sampler", order)
    is_random = isinstance(inner, RandomSampler) or getattr(inner, "shuffle", False) is True
    can_repeat = not isinstance(order, Iterator) and not isinstance(inner, Iterator)
    if is_random or (can_repeat and pickle.dumps(list(order)) != pickle.dumps(list(order))):
        raise ValueError(
            "kintsu: the loader shuffles, so a row's number would not name its sample. Use "
            "shuffle=False, or pass ids=lambda batch: one id for each sample"
        )


class Collector:
    """Turns one batch at a time into rows. Its `hook` must be on each layer's modules."""

    def __init__(self, projectors: dict[Layer, Any], layout: Layout, loss_scale: float) -> None:
        self.projectors, self.layout, self.loss_scale = projectors, layout, loss_scale
        self.columns: dict[Layer, slice] = {}
        self.width = 0
        for layer, projector in projectors.items():
            self.columns[layer] = slice(self.width, self.width + projector.width)
            self.width += projector.width
        self.ever_reached: set[Layer] = set()
        # The rest are about the batch in hand.
        self.rows: dict[Any, Tensor] = {}  # By device.
        self.reached: set[Layer] = set()
        self.unrecorded: set[Layer] = set()  # They ran with autograd off.
        self.samples = 0

    def hook(self, layer: Layer, _: Module, args: Any, kwargs: Any, output: Tensor) -> Any:
        import torch

        from ._taps import tap

        inputs = args[0] if args else next(iter(kwargs.values()))
        if not self.samples and inputs.dim() > 1:
            self.samples = inputs.shape[int(self.layout == "tokens_first" and inputs.dim() > 2)]
        if torch.is_grad_enabled():
            return tap(output, inputs, partial(self.receive, layer))
        self.unrecorded.add(layer)
        return None

    def by_sample(self, layer: Layer, factor: Tensor) -> Tensor:
        """As [samples, tokens, values]."""
        samples, shape = self.samples, factor.shape
        if self.layout == "tokens_first" and len(shape) > 2:
            factor = factor.transpose(0, 1)
        if len(shape) == 3 and factor.shape[0] == samples:
            return factor
        if (
            samples == 1
            or (len(shape) > 1 and len(factor) == samples)
            or (self.layout == "flattened" and len(shape) == 2 and shape[0] % samples == 0)
        ):
            tokens = factor.numel() // (samples * shape[-1])
            return factor.reshape(samples, tokens, shape[-1])
        raise ValueError(
            f"kintsu: layer {layer.name!r} has inputs of shape {tuple(shape)}, which do not belong "
            f"to {samples} samples. Set `layout`, leave it out of `layers`, or use batches of one"
        )

    def receive(self, layer: Layer, inputs: Tensor, gradients: Tensor) -> None:
        import torch

        projector = self.projectors[layer]
        inputs, gradients = self.by_sample(layer, inputs), self.by_sample(layer, gradients)
        if inputs.dtype == torch.float64:
            inputs, gradients = inputs.float(), gradients.float()
        out = self.rows[projector.device][:, self.columns[layer]]
        options: dict[str, Any] = {"scale": 1 / self.loss_scale, "add": True}
        self.reached.add(layer)
        if isinstance(projector, LayerProjector):
            projector(inputs, gradients, out, **options)
            return
        # One sample's full gradient at a time.
        for sample in range(self.samples):
            left, right = gradients[sample].float(), inputs[sample].float()
            if layer.bias:
                right = torch.nn.functional.pad(right, (0, 1), value=1)
            with torch.autocast(right.device.type, enabled=False):
                whole = left.T @ right
            projector(whole.view(1, -1), out[sample : sample + 1], **options)

    def collect(self, forward: Callable[[], Tensor], reduction: Reduction | None) -> Tensor:
        import torch

        self.samples, self.rows, self.reached, self.unrecorded = 0, {}, set(), set()
        losses = forward()
        if losses.dim() == 1 and not reduction:
            self.samples = len(losses)
        elif losses.dim() or not reduction or self.layout == "flattened" or not self.samples:
            raise ValueError(
                f"kintsu: the loss has shape {tuple(losses.shape)}. Give one loss for each sample, "
                'or a scalar with reduction="mean" or "sum" if the layers show the batch size'
            )
        for device in {projector.device for projector in self.projectors.values()}:
            self.rows[device] = torch.zeros(
                self.samples, self.width, dtype=torch.float32, device=device
            )
        if losses.requires_grad and self.samples:
            factor = self.loss_scale * (self.samples if reduction == "mean" else 1)
            (losses.float().sum() * factor).backward()
        for layer in self.projectors:
            if self.samples and layer in self.unrecorded and layer not in self.reached:
                raise ValueError(
                    f"kintsu: layer {layer.name!r} ran only with autograd off. Leave it out of "
                    "`layers`, or if it is checkpointed, pass use_reentrant=False there"
                )
        self.ever_reached |= self.reached
        rows, *others = self.rows.values()
        self.rows = {}
        for other in others:
            rows += other.to(rows.device)
        return rows


class Rows:
    """Inside a `with` block, calling it with a batch gives that batch's rows."""

    def __init__(
        self,
        model: Module,
        loss: Loss,
        *,
        method: Method = "factgrass",
        width: int = 4096,
        seed: int = 0,
        layers: str | Iterable[str] | None = None,
        reduction: Reduction | None = None,
        layout: Layout = "samples_first",
        loss_scale: float = 1,
    ) -> None:
        if reduction not in (None, "mean", "sum"):
            raise ValueError(f'kintsu: reduction is {reduction!r}, not "mean" or "sum"')
        if layout not in ("samples_first", "tokens_first", "flattened"):
            raise ValueError(f"kintsu: there is no layout {layout!r}")
        if not loss_scale > 0:
            raise ValueError("kintsu: loss_scale must be positive")
        check_mode(model)
        self.model, self.loss, self._reduction = model, loss, reduction
        projectors = {
            layer: make_projector(layer, method, width, seed)
            for layer in choose_layers(model, layers)
        }
        fingerprints = " ".join(projector.fingerprint for projector in projectors.values())
        self.projector = hashlib.sha256(fingerprints.encode()).hexdigest()[:32]
        self.widths = {layer.name: projector.width for layer, projector in projectors.items()}
        self._collector = Collector(projectors, layout, loss_scale)
        self._scope = contextlib.ExitStack()
        self._has_samples = False

    def __enter__(self) -> Rows:
        import torch

        from ._taps import frozen

        with contextlib.ExitStack() as scope:
            scope.enter_context(frozen(self.model))
            scope.enter_context(torch.enable_grad())
            for layer in self._collector.projectors:
                hook = partial(self._collector.hook, layer)
                for module in layer.modules:
                    # First, so that it sees the output before any other hook changes it.
                    handle = module.register_forward_hook(hook, with_kwargs=True, prepend=True)
                    scope.callback(handle.remove)
            self._scope = scope.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._scope.close()
        reached = self._collector.ever_reached
        if kind or not self._has_samples:
            return
        if not reached:
            raise ValueError("kintsu: the loss depends on none of the layers")
        if idle := [layer.name for layer in self._collector.projectors if layer not in reached]:
            warnings.warn(f"kintsu: no sample reached {', '.join(idle)}", stacklevel=3)

    def __call__(self, batch: Any) -> Tensor:
        rows = self._collector.collect(partial(self.loss, self.model, batch), self._reduction)
        self._has_samples = self._has_samples or bool(len(rows))
        return rows


def cache_gradients(
    model: Module,
    batches: Iterable[Any],
    path: str | os.PathLike[str],
    loss: Loss = next_token_loss,
    *,
    ids: Callable[[Any], Iterable[int | str]] | None = None,
    dtype: Any = "float32",
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Write a row for each sample to the store at `path`, in order, and return how many.

    `loss(model, batch)` runs the model and gives one loss for each sample, or with `reduction`
    their mean or sum. `ids(batch)` names the samples, which a shuffled loader needs. Training
    samples and queries need the same `method`, `width`, `seed` and `layers`. The model is left as
    it was. docs/cache-gradients.md has the other arguments.
    """
    rows = Rows(model, loss, **options)
    if not ids:
        check_order(batches)
    store = StoreWriter(path, rows.widths, rows.projector, dtype=dtype, overwrite=overwrite)
    with store, rows, Spool() as spool:
        for batch in batches:
            names = ids(batch) if ids else None  # It may take them out of the batch.
            spool.put(store.stage(rows(batch), names))
    return store.rows
