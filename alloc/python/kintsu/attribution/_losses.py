"""What the gradients of a Hugging Face causal model are taken of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

IGNORED_LABEL = -100
LEAST_DOUBT = 1e-4  # Below this, 1 - p is mostly rounding.


def _token_losses(model: Module, batch: Mapping[str, Tensor]) -> Tensor:
    """The cross-entropies as [samples, tokens]."""
    from torch.nn.functional import cross_entropy

    if not hasattr(batch, "items") or "input_ids" not in batch:
        raise TypeError(
            "kintsu: the default loss is for a Hugging Face causal model, whose batches have "
            "`input_ids`. For any other, pass loss=lambda model, batch: one loss for each sample"
        )
    device = next(model.parameters()).device
    # A batch on the host is prepared there, where reading its mask does not wait for the GPU.
    inputs = dict(batch.items())
    targets = inputs.pop("labels", inputs["input_ids"])[:, 1:]
    mask = inputs.get("attention_mask")
    if mask is not None:
        is_padding = (mask[:, 1:] == 0) | (mask[:, :-1] == 0)
        targets = targets.masked_fill(is_padding.to(targets.device), IGNORED_LABEL)
        if not mask[:, 0].all():
            inputs.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
    inputs = {name: value.to(device) for name, value in inputs.items()}
    targets = targets.to(device)
    logits = model(**inputs, use_cache=False).logits[:, :-1]
    flat = logits.float().flatten(0, 1), targets.to(logits.device).flatten()
    return cross_entropy(*flat, reduction="none").view(targets.shape)


def next_token_loss(model: Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Each sample's cross-entropy, summed over its tokens, for a Hugging Face causal model.

    The batch has `input_ids`, and may have `attention_mask` and `labels`, where -100 leaves a token
    out. Padding counts for nothing, on either side.
    """
    return _token_losses(model, batch).sum(1)


def balanced_token_loss(model: Module, batch: Mapping[str, Tensor]) -> Tensor:
    """As `next_token_loss`, but each token's gradient is divided by the square root of 1 - p.

    Cross-entropy's gradient fades by 1 - p as the model learns a token, which hides the samples
    that taught it. Undoing all of that would give boilerplate its full weight too.
    """
    losses = _token_losses(model, batch)
    doubts = -(-losses.detach()).expm1()
    return (losses * doubts.clamp(min=LEAST_DOUBT).rsqrt()).sum(1)
