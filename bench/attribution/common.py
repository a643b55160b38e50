"""What the engine's benchmarks share: made-up gradients, and the plain PyTorch way."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

DAMPING = 0.1
DIRECTIONS = 8


def write_gradients(path: Path, rows: int, layers: int, width: int, seed: int) -> None:
    """As real ones do, they share a mean and have a steep spectrum."""
    torch.manual_seed(1)
    scales = torch.arange(1, DIRECTIONS + 1, device="cuda")[:, None]
    directions = torch.randn(DIRECTIONS, layers * width, device="cuda") / scales
    torch.manual_seed(seed)
    at_once = max(1, (1 << 26) // (layers * width))
    staging = torch.empty(at_once, layers * width, pin_memory=True)
    with path.open("wb") as file:
        about = {"descr": "<f4", "fortran_order": False, "shape": (rows, layers * width)}
        np.lib.format.write_array_header_1_0(file, about)
        for first in range(0, rows, at_once):
            count = min(at_once, rows - first)
            weights = torch.randn(count, DIRECTIONS, device="cuda")
            weights[:, 0] += 1
            staging[:count] = weights @ directions + torch.randn_like(
                staging[:count], device="cuda"
            )
            file.write(staging[:count].numpy().data)
    torch.cuda.empty_cache()


def exact_scores(train: Path, queries: Path, width: int) -> Any:
    """In float64, layer by layer."""
    rows, probes = np.load(train, mmap_mode="c"), torch.from_numpy(np.load(queries)).cuda()
    whole = torch.from_numpy(rows).cuda()
    scores = torch.zeros(len(rows), len(probes), dtype=torch.float64, device="cuda")
    for layer, layer_probes in zip(whole.split(width, 1), probes.split(width, 1), strict=True):
        exact = layer.double()
        gram = exact.T @ exact / len(rows)
        gram.diagonal().add_(DAMPING * gram.trace() / width)
        scores += exact @ torch.cholesky_solve(layer_probes.double().T, torch.linalg.cholesky(gram))
    return scores.cpu().numpy()


def error(found: Any, wanted: Any) -> float:
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def chunks_of(rows: Any, sizes: Iterable[int]) -> Iterator[tuple[slice, torch.Tensor]]:
    first = 0
    for size in sizes:
        if first >= len(rows):
            return
        yield slice(first, first + size), torch.from_numpy(rows[first : first + size]).cuda()
        first += size


def plain_inverses(
    train: Any, width: int, sizes: Iterable[int], each_chunk: Callable[[], object] = lambda: None
) -> list[torch.Tensor]:
    grams = torch.zeros(train.shape[1] // width, width, width, device="cuda")
    for _, chunk in chunks_of(train, sizes):
        for gram, layer in zip(grams, chunk.split(width, 1), strict=True):
            gram.addmm_(layer.T, layer)
        each_chunk()
    grams /= len(train)
    for gram in grams:
        gram.diagonal().add_(DAMPING * gram.trace() / width)
    return [torch.cholesky_inverse(torch.linalg.cholesky(gram)) for gram in grams]
