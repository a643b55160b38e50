"""A dataset as `attribute` takes it: its batches, its texts, and what tells it from another."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._gradients import Rows
from ._losses import IGNORED_LABEL

# Kernels may round differently from run to run.
LOSS_TOLERANCE = 1e-2
CHECKSUM_VALUES = 1 << 24  # At a time.


def as_array(values: Any) -> Any:
    import numpy as np

    return values.numpy(force=True) if hasattr(values, "detach") else np.asarray(values)


def _is_pair(sample: object) -> bool:
    return isinstance(sample, (tuple, list)) and [type(each) for each in sample] == [str, str]


def _is_tokens(sample: object) -> bool:
    has_them = isinstance(sample, Mapping) and ("input_ids" in sample or "text" in sample)
    return has_them or isinstance(sample, str) or _is_pair(sample)


class Samples:
    def __init__(
        self,
        items: Sequence[Any],
        batch_size: int,
        tokenizer: Any,
        collate: Callable[[list[Any]], Any] | None,
    ) -> None:
        if isinstance(items, str) or not hasattr(items, "__getitem__") or not len(items):
            raise ValueError(
                "kintsu: the dataset and the queries must each be a list, or something else with "
                f"a length and an index, and not be empty. One is a {type(items).__name__}"
            )
        self._items, self._batch_size = items, batch_size
        self._tokenizer, self._collate = tokenizer, collate
        self.are_tokens = not collate and _is_tokens(items[0])

    def __len__(self) -> int:
        return len(self._items)

    def parts(self, rows: range) -> list[range]:
        return [rows[at : at + self._batch_size] for at in range(0, len(rows), self._batch_size)]

    def batch(self, part: range) -> Any:
        from torch.utils.data import default_collate

        samples = [self._items[index] for index in part]
        if self._collate:
            return self._collate(samples)
        return self._pad(samples) if self.are_tokens else default_collate(samples)

    def text(self, index: int) -> str | None:
        sample = self._items[index]
        if isinstance(sample, Mapping) and "text" in sample:
            sample = sample["text"]
        elif isinstance(sample, Mapping) and "input_ids" in sample and self._tokenizer:
            return str(self._tokenizer.decode(self._tokens(sample)[0]))
        return "".join(sample) if isinstance(sample, str) or _is_pair(sample) else None

    def _tokens(self, sample: Any) -> tuple[Any, Any]:
        """With their labels, and without any padding."""
        import numpy as np
        import torch

        if isinstance(sample, Mapping) and "input_ids" in sample:
            tokens = labels = as_array(sample["input_ids"]).astype(np.int64).ravel()
            if "labels" in sample:
                labels = as_array(sample["labels"]).astype(np.int64).ravel()
            if "attention_mask" not in sample:
                return tokens, labels
            is_there = as_array(
                torch.as_tensor(sample["attention_mask"], device="cpu") != 0
            ).ravel()
            return tokens[is_there], labels[is_there]
        if not self._tokenizer:
            raise ValueError("kintsu: a sample is a text, so pass tokenizer=")
        sample = sample["text"] if isinstance(sample, Mapping) else sample
        first, *rest = [sample] if isinstance(sample, str) else sample
        prompt = self._tokenizer.encode(first)
        end = self._tokenizer.encode(rest[0], add_special_tokens=False) if rest else []
        tokens = np.array(prompt + end, np.int64)
        labels = tokens.copy()
        labels[: len(prompt) if rest else 0] = IGNORED_LABEL
        return tokens, labels

    def _pad(self, samples: list[Any]) -> dict[str, Any]:
        import numpy as np
        import torch

        pairs = [self._tokens(sample) for sample in samples]
        shape = len(pairs), max(2, *(len(tokens) for tokens, _ in pairs))
        ids, mask = np.zeros((2, *shape), np.int64)
        labels = np.full_like(ids, IGNORED_LABEL)
        for row, (tokens, wanted) in enumerate(pairs):
            ids[row, : len(tokens)], labels[row, : len(tokens)] = tokens, wanted
            mask[row, : max(len(tokens), 1)] = 1  # Attention over nothing gives NaNs.
        arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def survey(self) -> tuple[str, Any]:
        """A digest of all that the model is given, and each sample's number of tokens or zero."""
        import numpy as np

        digest, lengths = hashlib.sha256(), np.zeros(len(self), np.int64)
        for index in range(len(self)):
            if not self.are_tokens:
                _feed(digest, self.batch(range(index, index + 1)))
                continue
            tokens, labels = self._tokens(self._items[index])
            lengths[index] = max(len(tokens), 1)
            digest.update(b"%d:" % len(tokens))
            digest.update(tokens.tobytes() + labels.tobytes())
        return digest.hexdigest(), lengths


def _bytes_of(tensor: Any) -> Any:
    import torch

    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _feed(digest: Any, value: Any) -> None:
    """An object whose `repr` has its address makes the digest differ, which costs only time."""
    import numpy as np
    import torch

    if isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(repr((value.shape, value.dtype)).encode() + value.tobytes())
    elif torch.is_tensor(value):
        digest.update(repr((value.shape, value.dtype)).encode())
        digest.update(_bytes_of(value).cpu().numpy())
    elif isinstance(value, (Mapping, list, tuple, np.ndarray)):
        digest.update(b"[%d" % len(value))
        for each in value.items() if isinstance(value, Mapping) else value:
            _feed(digest, each)
    else:
        digest.update(ascii(value).encode())


def _checksum(model: Any) -> str:
    """Summed where the weights are, since copying and hashing them would take minutes."""
    import torch

    sums = []
    for name, tensor in model.state_dict().items():
        if not torch.is_tensor(tensor):
            continue
        for piece in _bytes_of(tensor).split(CHECKSUM_VALUES):
            places = torch.arange(1, len(piece) + 1, device=piece.device)
            sums.append((name, (piece * places).sum()))
    return hashlib.sha256("".join(f"{name} {int(n)}" for name, n in sums).encode()).hexdigest()


def recipe_of(rows: Rows, samples: Samples, *facts: object) -> dict[str, Any]:
    """The first sample's loss stands for the loss function, whose code cannot be compared."""
    import torch

    with torch.no_grad():
        first = float(rows.loss(rows.model, samples.batch(range(1))).sum())
    exact = [rows.projector, list(rows.widths), _checksum(rows.model), *facts]
    return {"exact": exact, "first_loss": first}


def same_recipe(one: Any, other: dict[str, Any]) -> bool:
    return bool(one["exact"] == other["exact"]) and math.isclose(
        one["first_loss"], other["first_loss"], rel_tol=LOSS_TOLERANCE
    )
