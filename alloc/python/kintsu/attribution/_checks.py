"""Ways to tell whether scores are any good."""

from collections.abc import Sequence
from typing import Any


def _ranks(values: Any) -> Any:
    """Equal values share the mean of their ranks."""
    import numpy as np

    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def _array(values: Any) -> Any:
    import numpy as np

    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def lds(scores: Any, subsets: Sequence[Any], losses: Any) -> float:
    """The linear datamodeling score: how well `scores` predict the effect of retraining.

    `scores` is [train, queries]. Each of `subsets` has the rows that one model was trained on, as
    numbers or as a mask. `losses` is [subsets, queries], where lower is better. The result is the
    mean over the queries of Spearman's correlation, which is 1 at best and 0 for a guess. A query
    whose losses or predictions are all equal counts as 0.
    """
    import numpy as np

    scores, losses = _array(scores), _array(losses)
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
    rows = _array(subset)
    is_mask = rows.shape == (count,) and count > 2 and ((rows == 0) | (rows == 1)).all()
    if is_mask:
        return rows.astype(bool)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= count)).any():
        raise ValueError(f"kintsu: a subset is neither a mask of {count} rows nor their numbers")
    return rows
