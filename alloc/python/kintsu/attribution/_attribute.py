"""One call from a model, a dataset and queries to the samples that mattered most."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._gradients import Loss, Rows
from ._losses import balanced_token_loss, next_token_loss
from ._resumable import Made, SharedStore
from ._samples import Samples, recipe_of, same_recipe
from ._score import Progress, score
from ._spool import Spool
from ._store import RECORDS_FILE, StoreWriter
from ._team import Team

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True)
class Match:
    """A training sample, and how much it helped one query."""

    index: int
    """In the dataset."""
    score: float
    text: str | None
    sample: Any = field(repr=False)


@contextlib.contextmanager
def _bar(is_shown: bool, title: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes how much is done."""
    if not (is_shown and total and importlib.util.find_spec("tqdm")):
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=total) as bar:
        yield lambda done: bar.update(done - bar.n)


class Gradients:
    """A model's rows, and for a causal model the records of its embeddings, which go with them."""

    def __init__(self, model: Module, loss: Loss, may_record: bool, options: Any) -> None:
        from ._embeddings import Recorder

        self.rows = Rows(model, loss, **options)
        self.recorder = Recorder(model, options.get("seed", 0))
        is_known = loss in (balanced_token_loss, next_token_loss) and options.get("layers") is None
        self.sides = self.recorder.sides if may_record and is_known else []
        self.has_records = any(self.sides)

    def __call__(self, batch: Any) -> Any:
        with self.recorder.watching(batch) if self.has_records else contextlib.nullcontext():
            return self.rows(batch)


def _cache(
    gradients: Gradients, samples: Samples, store: SharedStore, team: Team, progress: bool
) -> Any:
    """Gives each sample's number of records."""
    from ._embeddings import RECORD

    digest, lengths = samples.survey()
    lengths *= gradients.has_records
    # The two may agree on the first sample.
    loss = [gradients.rows.loss is each for each in (balanced_token_loss, next_token_loss)]
    recipe = recipe_of(gradients.rows, samples, store.dtype, digest, gradients.sides, loss)
    if not all(same_recipe(recipe, other) for other in team.each(lambda: recipe)):
        raise ValueError("kintsu: the ranks differ in their model, their dataset or their options")
    store.rows = len(samples)
    starts, size = lengths.cumsum() - lengths, int(lengths.sum()) * RECORD.itemsize
    missing = team.first(
        lambda: store.open(len(samples), size, lambda known: same_recipe(known, recipe), recipe)
    )
    parts = [part for gap in missing for part in samples.parts(gap)]
    own = parts[len(parts) * team.rank // team.size : len(parts) * (team.rank + 1) // team.size]

    def add_records(part: range, arrived: Callable[[], Any]) -> None:
        if len(records := arrived()) != lengths[part.start : part.stop].sum():
            raise ValueError(f"kintsu: a sample in {part} changes when it is read again")
        if len(records):
            store.write_records(records, int(starts[part.start]))

    def write() -> None:
        with _bar(progress, "Gradients", sum(map(len, own))) as show, gradients.rows:
            done = 0

            def make(part: range) -> Made:
                nonlocal done
                made = gradients(samples.batch(part))
                show(done := done + len(part))
                return made, partial(add_records, part, gradients.recorder.records)

            if own:
                store.write(own, make)

    team.each(write)
    team.first(store.finish)
    return lengths


def _score(
    gradients: Gradients,
    queries: Samples,
    train: Path,
    lengths: Any,
    progress: bool,
    **options: Any,
) -> Any:
    """Each query's best rows, with their scores."""
    import numpy as np
    import torch

    from ._embeddings import Records

    rows, records, counts = gradients.rows, [], []
    with tempfile.TemporaryDirectory(dir=train.parent) as folder:
        with StoreWriter(folder, rows.widths, rows.projector) as store, rows, Spool() as spool:
            for part in queries.parts(range(len(queries))):
                spool.put(store.stage(gradients(batch := queries.batch(part))))
                if gradients.has_records:
                    records.append(gradients.recorder.records())
                    counts.append(batch["attention_mask"].sum(1).numpy())
        with _bar(progress, "Scores", 100) as show:

            def follow(now: Progress) -> None:
                if now.stage != "solve":
                    show(
                        100 * ((now.number - 1) * now.total + now.done) // (now.passes * now.total)
                    )

            if options["cosine"] or not gradients.has_records:
                return score(train, folder, progress=follow, **options).tolist()
            del options["cosine"]
            linear = score(
                train, folder, f"{folder}/scores.npy", progress=follow, **options | {"top": None}
            )
        asked = np.concatenate(records), np.concatenate(counts)
        with torch.device("cpu"), torch.autocast(options["device"].type, enabled=False):
            return Records(train / RECORDS_FILE, lengths).best(linear, *asked, **options)


def attribute(
    model: Module,
    dataset: Sequence[Any],
    queries: Sequence[Any],
    folder: str | os.PathLike[str] = "gradients",
    *,
    tokenizer: Any = None,
    loss: Loss = balanced_token_loss,
    collate: Callable[[list[Any]], Any] | None = None,
    top: int = 5,
    batch_size: int = 16,
    damping: float = 0.1,
    cosine: bool = False,
    dtype: Any = "float32",
    progress: bool = True,
    **options: Any,
) -> list[list[Match]]:
    """For each query, the `top` samples of `dataset` that helped it most, the best first.

    For a Hugging Face causal model, a sample or a query is a text, a pair (prompt, completion), or
    a dict with `input_ids` or `text`. Any other model needs `loss`, as in `cache_gradients`, whose
    `options` these are. The dataset's gradients stay in `folder`: a call that was killed goes on
    there, and a later one with the same model and dataset reuses them. Under torch.distributed, all
    ranks make the same call, share the dataset's rows, and get the answer.
    """
    if top < 1 or batch_size < 1:
        raise ValueError("kintsu: top and batch_size must be above zero")
    team, path = Team(), Path(folder).absolute()
    train, asked = (Samples(each, batch_size, tokenizer, collate) for each in (dataset, queries))
    gradients = Gradients(model, loss, train.are_tokens and asked.are_tokens, options)
    store = SharedStore(path, gradients.rows.widths, gradients.rows.projector, dtype=dtype)
    is_shown = progress and team.rank == 0
    choices = {"top": min(top, len(train)), "damping": damping, "cosine": cosine}
    choices["device"] = next(model.parameters()).device  # type: ignore[assignment]
    with contextlib.closing(store):
        lengths = _cache(gradients, train, store, team, is_shown)
        best = team.first(lambda: _score(gradients, asked, path, lengths, is_shown, **choices))
    return [
        [Match(row, value, train.text(row), dataset[row]) for row, value in pairs] for pairs in best
    ]
