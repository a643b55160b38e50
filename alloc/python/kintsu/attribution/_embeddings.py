"""The gradients of a causal model's two embeddings, which are kept token by token.

A sample touches few rows of an embedding, and a rare token's row says most about it. A dense
projection would drown that row among the frequent ones. So each token of each sample has a
*record*: the gradient of its row in the input embedding, and that of its label's row in the output
embedding. Each row of an embedding is preconditioned by itself, with its mean square as the Fisher.
The input embedding's columns are also whitened, by one matrix for all its rows. Unlike the rest,
this needs torch.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._spool import to_host
from ._taps import tap

WIDTHS = (128, 16)
# A layer weighs in with its width. A heavier output side predicts retraining better, but puts all
# samples with a query's answer on a par with those that have its whole fact.
WEIGHTS = (128, 8)
RECORD = np.dtype(
    [("tokens", "<i4", len(WIDTHS)), ("values", "<i2", sum(WIDTHS))]  # The values are bfloat16.
)
RECORDS_AT_ONCE, SCORES_AT_ONCE, TILE = 1 << 16, 1 << 22, 2048


class Fold:
    """Adds up the values in `width` columns, with random signs. The columns are orthogonal."""

    def __init__(self, size: int, width: int, seed: int) -> None:
        bits = hashlib.shake_256(f"{seed}:{width}".encode()).digest(size)
        self._signs, self._width = (
            torch.tensor([1.0 if b & 1 else -1.0 for b in bits], device="cpu"),
            width,
        )

    def __call__(self, values: Tensor) -> Tensor:
        self._signs = self._signs.to(values.device)
        padding = (0, -len(self._signs) % self._width)
        padded = torch.nn.functional.pad(values.float() * self._signs, padding)
        return padded.unflatten(-1, (-1, self._width)).sum(-2)


class Recorder:
    """Inside `watching`, a forward and a backward pass on `batch` leave its records."""

    def __init__(self, model: Any, seed: int) -> None:
        trains = any(each.requires_grad for each in model.parameters())
        found = (
            getattr(model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")
        )
        self._modules = [
            each if isinstance(each, kind) and (each.weight.requires_grad or not trains) else None
            for each, kind in zip(found, (torch.nn.Embedding, torch.nn.Linear), strict=True)
        ]
        self._seed = seed
        self._folds: dict[int, Fold] = {}
        self.sides = [each is not None for each in self._modules]
        #: Gives the last batch's records, once they have arrived from the device.
        self.records: Callable[[], Any] = lambda: np.empty(0, RECORD)

    def _fold(self, side: int, values: Tensor) -> Tensor:
        if side not in self._folds:
            self._folds[side] = Fold(values.shape[-1], WIDTHS[side], self._seed)
        return self._folds[side](values)

    @contextlib.contextmanager
    def watching(self, batch: dict[str, Tensor]) -> Iterator[None]:
        ids, is_there = batch["input_ids"], batch["attention_mask"].bool()
        labels = batch["labels"].roll(-1, 1)
        labels[:, -1] = -1
        found: dict[int, Tensor] = {}

        def at_input(_: Tensor, gradients: Tensor) -> None:
            found[0] = self._fold(0, gradients).bfloat16()

        def at_output(inputs: Tensor, gradients: Tensor) -> None:
            places = labels.to(gradients.device, non_blocking=True)[..., None]
            own = gradients.gather(2, places.clamp(min=0)) * (places >= 0)
            found[1] = (self._fold(1, inputs) * own).bfloat16()

        def hook(module: Any, args: Any, output: Tensor) -> Any:
            if output.shape[:-1] != ids.shape or not torch.is_grad_enabled():
                return None
            if module is self._modules[0]:
                return tap(output, output.new_empty(0), at_input)
            return tap(output, args[0], at_output)

        with contextlib.ExitStack() as scope:
            for module in filter(None, self._modules):
                scope.callback(module.register_forward_hook(hook).remove)
            yield
        tokens, arrived = torch.stack([ids, labels.clamp(min=0)], 2), to_host(*found.values())
        self.records = partial(_records, tokens.numpy(), is_there.numpy(), list(found), arrived)


def _records(tokens: Any, is_there: Any, sides: list[int], arrived: Callable[[], Any]) -> Any:
    records = np.zeros(is_there.sum(), RECORD)
    records["tokens"] = tokens[is_there]
    columns = np.split(records["values"], WIDTHS[:1], 1)
    for side, values in zip(sides, arrived(), strict=True):
        columns[side][:] = values.view(torch.int16).numpy()[is_there]
    return records


class Side(NamedTuple):
    """One embedding's part of some records, sorted by token. The tokens stay on the CPU."""

    tokens: Tensor
    samples: Tensor
    values: Tensor


def _sides(records: Any, lengths: Any, device: Any) -> list[Side]:
    """`lengths` says how many of the records each sample has."""
    samples = torch.repeat_interleave(torch.as_tensor(lengths).to(device))
    words = torch.from_numpy(records.view(np.int16).reshape(len(records), -1)).to(device)
    tokens, *values = words.split([2 * len(WIDTHS), *WIDTHS], 1)
    sides = []
    for own, part in zip(tokens.view(torch.int32).T, values, strict=True):
        ordered, order = own.long().sort(stable=True)
        sides.append(Side(ordered.cpu(), samples[order], part.view(torch.bfloat16)[order].float()))
    return sides


def _add_scores(scores: Tensor, train: Side, asked: Side) -> None:
    """A tile of the records meets only the queries' records that lie between its tokens."""
    tokens, wanted = train.tokens.to(scores.device), asked.tokens.to(scores.device)
    for start in range(0, len(tokens), TILE):
        rows = slice(start, start + TILE)
        bounds = train.tokens[rows][[0, -1]] + torch.tensor([0, 1])
        first, end = torch.searchsorted(asked.tokens, bounds).tolist()
        for at in range(first, end, TILE):
            columns = slice(at, min(at + TILE, end))
            products = asked.values[columns] @ train.values[rows].T
            products *= wanted[columns, None] == tokens[rows]
            by_query = products.new_zeros(scores.shape[1], products.shape[1])
            by_query.index_add_(0, asked.samples[columns], products)
            scores.index_add_(0, train.samples[rows], by_query.T)


def _whiten(side: Side, gram: Tensor, damping: float) -> Side:
    mean = gram.diagonal().mean()
    gram.diagonal().add_(damping * mean)
    inverse = mean * torch.linalg.pinv(gram, hermitian=True)
    return side._replace(values=side.values.double() @ inverse.to(side.values.device))


class Records:
    """Those of a whole dataset, in a file. They are read a few samples at a time."""

    def __init__(self, path: Path, lengths: Any) -> None:
        self._path, self._lengths = path, lengths
        self._starts = np.concatenate([[0], np.cumsum(lengths)])

    def _parts(self, most_rows: int, device: Any) -> Iterator[tuple[slice, list[Side]]]:
        first = 0
        while first < len(self._lengths):
            start = int(self._starts[first])
            end = int(np.searchsorted(self._starts, start + RECORDS_AT_ONCE, "right")) - 1
            end = min(max(end, first + 1), first + most_rows)
            count = int(self._starts[end]) - start
            records = np.fromfile(self._path, RECORD, count, offset=start * RECORD.itemsize)
            yield slice(first, end), _sides(records, self._lengths[first:end], device)
            first = end

    def _precondition(self, asked: list[Side], damping: float) -> list[Side]:
        device, count = asked[0].values.device, len(self._lengths)
        squares = [torch.zeros(int(side.tokens[-1]) + 1, dtype=torch.float64) for side in asked]
        gram = torch.zeros(WIDTHS[0], WIDTHS[0], dtype=torch.float64, device=device)
        for _, sides in self._parts(count, device):
            gram.addmm_((inputs := sides[0].values.double()).T, inputs)
            for number, side in enumerate(sides):
                own = torch.bincount(
                    side.tokens, side.values.double().square().sum(1).cpu(), len(squares[number])
                )
                own[: len(squares[number])] += squares[number]
                squares[number] = own
        asked = [_whiten(asked[0], gram.cpu(), damping), asked[1]]
        weighted = []
        for side, sums, weight in zip(asked, squares, WEIGHTS, strict=True):
            # The mean would be that of the most frequent tokens, and would flatten all the others.
            damped = sums + damping * sums[sums > 0].median()
            weights = torch.where(sums > 0, count * weight / damped, 0)[side.tokens, None]
            weighted.append(side._replace(values=(side.values * weights.to(device)).float()))
        return weighted

    def best(
        self, scores: Any, queries: Any, lengths: Any, *, top: int, damping: float, device: Any
    ) -> list[list[tuple[int, float]]]:
        """Adds to the linear layers' `scores`, and gives each query's best rows with their sums."""
        asked = self._precondition(_sides(queries, lengths, device), damping)
        values = torch.empty(0, len(lengths), device=device)
        rows = values.long()
        for part, sides in self._parts(max(SCORES_AT_ONCE // len(lengths), 1), device):
            total = torch.tensor(scores[part], device=device)
            for train, wanted in zip(sides, asked, strict=True):
                _add_scores(total, train, wanted)
            numbers = torch.arange(part.start, part.stop, device=device)[:, None].expand_as(total)
            values, rows = torch.cat([values, total]), torch.cat([rows, numbers])
            values, places = values.topk(min(top, len(values)), 0)
            rows = rows.gather(0, places)
        return [
            list(zip(*pair, strict=True))
            for pair in zip(rows.T.tolist(), values.T.tolist(), strict=True)
        ]
