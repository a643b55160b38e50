"""Ways to tell whether scores are any good."""

import random
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from ._gradients import Loss, cache_gradients
from ._losses import balanced_token_loss
from ._samples import Samples, as_array
from ._score import score


def _ranks(values: Any) -> Any:
    """Equal values share the mean of their ranks."""
    import numpy as np

    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def lds(scores: Any, subsets: Sequence[Any], losses: Any) -> float:
    """The linear datamodeling score: how well `scores` predict the effect of retraining.

    `scores` is [train, queries]. Each of `subsets` has the rows that one model was trained on, as
    numbers or as a mask. `losses` is [subsets, queries], where lower is better. The result is the
    mean over the queries of Spearman's correlation, which is 1 at best and 0 for a guess. A query
    whose losses or predictions are all equal counts as 0.
    """
    import numpy as np

    scores, losses = as_array(scores), as_array(losses)
    if scores.ndim != 2 or losses.shape != (len(subsets), scores.shape[1]) or len(subsets) < 3:
        raise ValueError(
            f"kintsu: scores of shape {scores.shape} and losses of shape {losses.shape} are not "
            f"[train, queries] and [subsets, queries] for {len(subsets)} subsets, at least 3"
        )
    predicted = np.stack([scores[_rows(each, len(scores))].sum(0, np.float64) for each in subsets])
    if not (np.isfinite(predicted).all() and np.isfinite(losses).all()):
        raise ValueError("kintsu: a score or a loss is not finite")
    total = 0.0
    for ours, theirs in zip(predicted.T, -losses.T.astype(np.float64), strict=True):
        if np.ptp(ours) and np.ptp(theirs):
            total += np.corrcoef(_ranks(ours), _ranks(theirs))[0, 1]
    return float(total / scores.shape[1])


def _rows(subset: Any, count: int) -> Any:
    rows = as_array(subset)
    is_mask = rows.shape == (count,) and count > 2 and ((rows == 0) | (rows == 1)).all()
    if is_mask:
        return rows.astype(bool)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= count)).any():
        raise ValueError(f"kintsu: a subset is neither a mask of {count} rows nor their numbers")
    return rows


def width_agreement(
    model: Any,
    dataset: Sequence[Any],
    queries: Sequence[Any],
    *,
    tokenizer: Any = None,
    loss: Loss = balanced_token_loss,
    collate: Callable[[list[Any]], Any] | None = None,
    batch_size: int = 16,
    damping: float = 0.1,
    samples: int = 1000,
    seed: int = 0,
    **options: Any,
) -> float:
    """Whether the width is enough: how well the scores under two seeds agree, from 0 to 1.

    It scores the queries twice against so many `samples` of the dataset, and gives the mean over
    the queries of the correlation. That is about the share of a score's variance that is not the
    projection's noise. The other arguments are those of `attribute`.
    """
    import numpy as np

    if min(samples, len(dataset)) < 3:
        raise ValueError("kintsu: a correlation needs at least 3 samples")
    chosen = random.Random(seed).sample(range(len(dataset)), min(samples, len(dataset)))
    sets = {"train": [dataset[index] for index in chosen], "queries": queries}
    device, found = next(model.parameters()).device, []
    for own in (seed, seed + 1):
        with tempfile.TemporaryDirectory() as folder:
            for name, items in sets.items():
                each = Samples(items, batch_size, tokenizer, collate)
                batches = map(each.batch, each.parts(range(len(each))))
                cache_gradients(model, batches, f"{folder}/{name}", loss, seed=own, **options)
            scores = score(f"{folder}/train", f"{folder}/queries", damping=damping, device=device)
        found.append(scores.T.astype(np.float64))
    pairs = zip(*found, strict=True)
    each_query = [np.corrcoef(a, b)[0, 1] if np.ptp(a) and np.ptp(b) else 0 for a, b in pairs]
    return float(np.mean(each_query))
