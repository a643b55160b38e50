"""Other attribution libraries on quality.py's tasks. Each is imported only if it is asked for.

A peer takes a causal model, the samples and the queries as padded tensors, a width and a folder to
work in, and gives the scores as [samples, queries]. All take the summed cross-entropy, and a
relative damping of 0.1.
"""

import copy
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from kintsu.attribution import next_token_loss

BATCH, DAMPING = 100, 0.1
Padded = dict[str, torch.Tensor]


def with_linear_layers(model: Any) -> Any:
    """dattri and kronfluence do not know GPT-2's Conv1D."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            linear = nn.Linear(*module.weight.shape, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous()), module.bias
            model.set_submodule(name, linear)
    return model


def dattri(model: Any, samples: Padded, queries: Padded, width: int, folder: Path) -> Any:
    """FactGraSS, which is kintsu's default projector too."""
    from dattri.algorithm.factgrass import FactGraSSAttributor
    from dattri.task import AttributionTask

    def loss(model: Any, batch: Padded, _: object) -> torch.Tensor:
        return next_token_loss(model, batch).mean()

    model = with_linear_layers(model)
    task = AttributionTask(loss, model, model.state_dict())
    options = {"damping": DAMPING, "device": str(model.device), "proj_dim": width}
    # Without a folder, it would share its list of batches with other runs, in the current one.
    attributor = FactGraSSAttributor(task, offload="none", cache_dir=str(folder), **options)
    train, test = (DataLoader(StackDataset(**each), BATCH) for each in (samples, queries))
    attributor.cache(train)
    return attributor.attribute(train, test)


def kronfluence(model: Any, samples: Padded, queries: Padded, _: int, folder: Path) -> Any:
    """EK-FAC, with no projection. As in its own examples, the output layer is left out."""
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    model = with_linear_layers(model)
    layers = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)][:-1]

    class NextToken(Task):
        def compute_train_loss(self, batch: Padded, model: Any, sample: bool = False) -> Any:
            if not sample:
                return next_token_loss(model, batch).sum()
            logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            logits = logits[:, :-1][batch["labels"][:, 1:] >= 0]
            drawn = logits.detach().softmax(1).multinomial(1)[:, 0]
            return nn.functional.cross_entropy(logits, drawn, reduction="sum")

        def compute_measurement(self, batch: Padded, model: Any) -> Any:
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self) -> list[str]:
            return layers

        def get_attention_mask(self, batch: Padded) -> Any:
            return batch["attention_mask"]

    task, train, test = NextToken(), StackDataset(**samples), StackDataset(**queries)
    options = {"cpu": model.device.type == "cpu", "disable_tqdm": True, "output_dir": str(folder)}
    analyzer = Analyzer("facts", prepare_model(model, task), task, **options)
    analyzer.fit_all_factors("factors", train, BATCH, factor_args=FactorArguments())
    # With no damping given, it takes a tenth of the mean eigenvalue.
    scoring = ScoreArguments(damping_factor=None)
    analyzer.compute_pairwise_scores(
        "scores", "factors", test, train, len(test), BATCH, score_args=scoring
    )
    return analyzer.load_pairwise_scores("scores")["all_modules"].T


def bergson(model: Any, samples: Padded, queries: Padded, width: int, folder: Path) -> Any:
    """Projected on both sides, and preconditioned by each layer's Gram matrix."""
    import bergson
    import pyarrow
    from bergson.hessians.autocorrelation import AutocorrelationCollector
    from datasets import Dataset

    def prepare(padded: Padded, name: str) -> tuple[Any, Any, Any, list[list[int]]]:
        lengths = padded["attention_mask"].sum(1).tolist()
        columns = {
            key: [row[:length].tolist() for row, length in zip(padded[key], lengths, strict=True)]
            for key in ("input_ids", "labels")
        }
        data = Dataset(pyarrow.table(columns | {"length": lengths}), fingerprint=name)
        config = bergson.IndexConfig(run_path=str(folder / name), projection_dim=math.isqrt(width))
        processor = bergson.GradientProcessor(projection_dim=config.projection_dim)
        batches = [part.tolist() for part in torch.arange(len(data)).split(BATCH)]
        return data, processor, config, batches

    model = copy.deepcopy(model).requires_grad_(False)
    model.get_input_embeddings().requires_grad_(True)
    stores = []
    for name, padded in (("train", samples), ("queries", queries)):
        data, processor, config, batches = prepare(padded, name)
        bergson.collect_gradients(model, data, processor, config, batches=batches)
        stores.append(config.partial_run_path)
    data, processor, config, batches = prepare(samples, "gram")
    config.partial_run_path.mkdir()
    gram = AutocorrelationCollector(
        model=model.base_model, data=data, path=str(folder / "gram"), processor=processor
    )
    bergson.CollectorComputer(
        model=model, data=data, collector=gram, batches=batches, cfg=config
    ).run_with_collector_hooks()
    device = str(model.device)
    index = bergson.Attributor(stores[0], device, hessian_path=folder / "gram")
    scores, rows = index.search(bergson.Attributor(stores[1], device).grads, len(data))
    return torch.empty_like(scores).scatter(1, rows, scores).T


PEERS: dict[str, Callable[[Any, Padded, Padded, int, Path], Any]] = {
    peer.__name__: peer for peer in (dattri, kronfluence, bergson)
}


def load(method: str) -> None:
    """Imports what the method needs, so that it is not timed."""
    modules = {
        "dattri": ["dattri.algorithm.factgrass", "dattri.task"],
        "kronfluence": ["kronfluence"],
        "bergson": ["bergson.hessians.autocorrelation", "datasets"],
    }
    for name in modules.get(method, []):
        importlib.import_module(name)
