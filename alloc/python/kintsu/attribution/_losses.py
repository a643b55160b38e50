"""What the gradients of a Hugging Face causal model are taken of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

IGNORED_LABEL = -100


def _predict(model: Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The logits as [samples, tokens, vocabulary], and the label that each is for."""
    if not hasattr(batch, "items") or "input_ids" not in batch:
        raise TypeError(
            "kintsu: the default loss is for a Hugging Face causal model, whose batches have "
            "`input_ids`. For any other, pass loss=lambda model, batch: one loss for each sample"
        )
    device = next(model.parameters()).device
    inputs = {name: value.to(device) for name, value in batch.items()}
    targets = inputs.pop("labels", inputs["input_ids"])[:, 1:]
    mask = inputs.get("attention_mask")
    if mask is not None:
        targets = targets.masked_fill((mask[:, 1:] == 0) | (mask[:, :-1] == 0), IGNORED_LABEL)
        if not mask[:, 0].all():
            inputs.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
    logits = model(**inputs, use_cache=False).logits[:, :-1]
    return logits.float(), targets.to(logits.device)


def next_token_loss(model: Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Each sample's cross-entropy, summed over its tokens, for a Hugging Face causal model.

    The batch has `input_ids`, and may have `attention_mask` and `labels`, where -100 leaves a token
    out. Padding counts for nothing, on either side.
    """
    from torch.nn.functional import cross_entropy

    logits, targets = _predict(model, batch)
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view(targets.shape).sum(1)


def next_token_margin(model: Module, batch: Mapping[str, Tensor]) -> Tensor:
    """As `next_token_loss`, but each token counts log(1 - p) - log(p).

    Cross-entropy's gradient fades by 1 - p as the model learns a token, which can hide the samples
    that taught it. This one's does not fade, but so neither does that of boilerplate.
    """
    logits, targets = _predict(model, batch)
    places = targets.clamp(min=0)[..., None]
    margins = (
        logits.scatter(2, places, float("-inf")).logsumexp(2) - logits.gather(2, places)[..., 0]
    )
    return margins.masked_fill(targets == IGNORED_LABEL, 0).sum(1)
