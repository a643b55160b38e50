"""The linear datamodeling score (LDS) of an MLP on MNIST, by the protocol of the GraSS paper.

The model has layers of 128 and 64 units, and learns from the first 5,000 training images. The first
500 test images are the queries, and 50 models that were trained on random halves are the truth.
As in TRAK, a row is the projected gradient of the margin, and the scores of ten more such models
are averaged and multiplied by each sample's mean of 1 - p. A tenth of the queries choose the
damping, and the others give the figure. The last row is kintsu's defaults, on one model and all the
samples.

Prints Markdown, and exits with 1 if a figure is over 0.02 below the paper's. It uses a GPU if there
is one. MNIST is by LeCun, Cortes and Burges, and is not part of this repository.
"""

import argparse
import gzip
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import print_head, print_row

from kintsu.attribution import SJLT, RandomMask, cache_gradients, lds, score

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES, QUERIES, CHOOSING, SUBSETS, ENSEMBLE, WIDTH = 5000, 500, 50, 50, 10, 4096
DAMPINGS = [1e-3, 1e-2, 1e-1, 1.0, 10.0]
PAPER = {RandomMask: 0.405, SJLT: 0.428}
TOLERANCE = 0.02
Data = tuple[torch.Tensor, torch.Tensor]


def read(folder: Path, part: str, count: int) -> Data:
    def values(name: str, header: int, size: int) -> torch.Tensor:
        with gzip.open(folder / f"{part}-{name}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(header + size)[header:], np.uint8))

    images = values("images-idx3", 16, count * 784).view(count, 784) / 255
    labels = values("labels-idx1", 8, count).long()
    return ((images - 0.1307) / 0.3081).to(DEVICE), labels.to(DEVICE)


def losses(model: Any, batch: Data) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def train(data: Data, rows: torch.Tensor) -> Any:
    """On the CPU, since so small a model would leave a GPU idle."""
    data = data[0].cpu(), data[1].cpu()
    hidden = [(nn.Linear(*sizes), nn.ReLU(), nn.Dropout(0.1)) for sizes in ((784, 128), (128, 64))]
    model = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    for batch in 50 * [(data[0][part], data[1][part]) for part in rows.split(64)]:
        losses(model, batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().to(DEVICE)


def batches(data: Data) -> Any:
    return zip(data[0].split(100), data[1].split(100), strict=True)


def project(model: Any, data: Data, projectors: list[Any]) -> list[torch.Tensor]:
    weights = {name: each.detach() for name, each in model.named_parameters()}

    def margin(weights: Any, image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        logits = torch.func.functional_call(model, weights, image)
        is_right = torch.arange(10, device=DEVICE) == label
        return (logits * is_right).sum() - logits.masked_fill(is_right, -torch.inf).logsumexp(0)

    gradients = torch.vmap(torch.func.grad(margin), (None, 0, 0))
    rows = []
    for batch in batches(data):
        whole = torch.cat([each.flatten(1) for each in gradients(weights, *batch).values()], 1)
        rows.append([projector(whole) for projector in projectors])
    return [torch.cat(each) for each in zip(*rows, strict=True)]


def trak(models: list[Any], data: Data, queries: Data) -> Any:
    """The scores as [projectors, dampings, samples, queries]."""
    size = sum(each.numel() for each in models[0].parameters())
    total = np.zeros((len(PAPER), len(DAMPINGS), SAMPLES, QUERIES))
    for seed, model in enumerate(models):
        projectors = [kind(size, WIDTH, seed=seed, device=DEVICE) for kind in PAPER]
        pairs = zip(*(project(model, each, projectors) for each in (data, queries)), strict=True)
        total += [score(*pair, layers=[WIDTH], damping=DAMPINGS, device=DEVICE) for pair in pairs]
    with torch.no_grad():
        unsure = torch.stack([-torch.expm1(-losses(model, data)) for model in models]).mean(0)
    return total * unsure.cpu().numpy()[:, None]


def with_defaults(model: Any, data: Data, queries: Data) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        cache_gradients(model, batches(data), f"{folder}/train", losses)
        cache_gradients(model, batches(queries), f"{folder}/queries", losses)
        return score(f"{folder}/train", f"{folder}/queries", device=DEVICE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has MNIST's four .gz files")
    folder = parser.parse_args().folder
    data, queries = read(folder, "train", SAMPLES), read(folder, "t10k", QUERIES)
    torch.manual_seed(0)
    halves = [torch.randperm(SAMPLES)[: SAMPLES // 2] for _ in range(SUBSETS + ENSEMBLE)]
    models = [train(data, half) for half in halves]
    with torch.no_grad():
        truth = torch.stack([losses(model, queries) for model in models[:SUBSETS]])

    def judge(scores: Any, part: slice) -> float:
        return lds(scores[:, part], halves[:SUBSETS], truth[:, part])

    choosing, judging = slice(CHOOSING), slice(CHOOSING, None)
    print_head("Projector", "Damping", "LDS", "The paper's")
    is_missed = False
    for kind, sweep in zip(PAPER, trak(models[SUBSETS:], data, queries), strict=True):
        best = np.argmax([judge(scores, choosing) for scores in sweep])
        figure = judge(sweep[best], judging)
        print_row([kind.__name__, DAMPINGS[best], f"{figure:.3f}", PAPER[kind]])
        is_missed |= figure < PAPER[kind] - TOLERANCE
    plain = with_defaults(train(data, torch.arange(SAMPLES)), data, queries)
    print_row(["The defaults, one model", "", f"{judge(plain, judging):.3f}", ""])
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
