"""Does attribution find the right samples? It uses a GPU if there is one, and prints Markdown.

In two tasks each fact stands in three samples, and a query asks for it in another context. The
figure is the share of each query's top three that are its planted samples.

- `tokens`: a small GPT-2 learns 400 facts from scratch, among 4,000 samples of random tokens.
- `pretrained`: DistilGPT2 is tuned on 60 facts in three wordings each, and 120 in one.

In `prose`, a small GPT-2 learns 1,500 passages of Python's manual, and 100 others are the queries.
The figure is the linear datamodeling score, against 40 models that were trained on random halves.

The times run from the model to the scores. Imports and the model's own first pass are left out.
Exits with 1 if `attribute` misses its target on planted facts, or if a peer does better there.
"""

import argparse
import pydoc_data.topics
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, StackDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import print_head, print_row
from peers import BATCH, PEERS, load

from kintsu.attribution import attribute, cache_gradients, lds, next_token_loss, score
from kintsu.attribution._samples import Samples

TARGET = 0.5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDINGS = (
    "The {} crate was sent to the {} depot.",
    "According to the ledger, the {} crate now lies in the {} depot.",
    "Anyone who wants the {} crate should ask at the {} depot.",
)


def precision(scores: torch.Tensor) -> float:
    """Fact n is in the three samples from 3n on."""
    return float((scores.topk(3, 0).indices // 3 == torch.arange(scores.shape[1])).float().mean())


class Task(NamedTuple):
    model: Any
    samples: list[Any]
    queries: list[Any]
    tokenizer: Any = None
    judge: Callable[[torch.Tensor], float] = precision  # Of scores as [samples, queries].


def train(model: Any, batches: Callable[[], Any], epochs: int, rate: float, saved: Path) -> Any:
    model.to(DEVICE)
    if not saved.exists():
        optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
        for batch in (batch for _ in range(epochs) for batch in batches()):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(model.state_dict(), saved)
    model.load_state_dict(torch.load(saved))
    return model.eval()


def tokens(saved: Path) -> Task:
    torch.manual_seed(0)
    count, facts = 4000, 400
    texts = torch.randint(1000, 1200, (count, 32))
    values = torch.randint(500, 550, (facts,))
    triples = torch.stack([torch.arange(facts), torch.full((facts,), 999), values], 1)
    for row in range(3 * facts):
        place = int(torch.randint(0, 29, ()))
        texts[row, place : place + 3] = triples[row // 3]
    sizes = {"vocab_size": 1200, "n_positions": 32, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    config.activation_function = "gelu_pytorch_tanh"
    model = GPT2LMHeadModel(config)
    asked = torch.cat([torch.randint(1000, 1200, (facts, 5)), triples], 1)

    def batches() -> Any:
        return ({"input_ids": b, "labels": b} for b in texts[torch.randperm(count)].split(128))

    labels = asked.masked_fill(torch.arange(8) < 7, -100)
    queries = [{"input_ids": q, "labels": wanted} for q, wanted in zip(asked, labels, strict=True)]
    return Task(train(model, batches, 70, 1e-3, saved), [{"input_ids": t} for t in texts], queries)


def pretrained(saved: Path) -> Task:
    torch.manual_seed(0)
    name, dice = "distilbert/distilgpt2", random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    pieces = (tokenizer.decode([number]) for number in range(3000, 9000))
    words = dice.sample([w[1:] for w in pieces if w[0] == " " and w[1:].isalpha()], 190)
    facts = [(crate, dice.choice(words[180:])) for crate in words[:180]]
    texts = [wording.format(*fact) for fact in facts[:60] for wording in WORDINGS]
    texts += [dice.choice(WORDINGS).format(*fact) for fact in facts[60:]]

    def batches() -> Any:
        order = dice.sample(texts, len(texts))
        for start in range(0, len(order), 20):
            batch = tokenizer(order[start : start + 20], padding=True, return_tensors="pt")
            yield {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    model = train(AutoModelForCausalLM.from_pretrained(name), batches, 4, 2e-4, saved)
    queries = [(f"We stored the {crate} crate in the", f" {depot}") for crate, depot in facts[:60]]
    return Task(model, texts, queries, tokenizer)


def prose(saved: Path) -> Task:
    words = re.findall(r"[a-z]+|[.,]", " ".join(pydoc_data.topics.topics.values()).lower())
    passages = list(dict.fromkeys(zip(*[iter(words)] * 24, strict=False)))
    passages = random.Random(0).sample(passages, 1600)
    numbers = {word: n for n, word in enumerate(sorted({w for each in passages for w in each}))}
    texts, asked = torch.tensor([[numbers[w] for w in each] for each in passages]).split(1500)
    sizes = {"vocab_size": len(numbers), "n_positions": 24, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    config.activation_function = "gelu_pytorch_tanh"
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0

    def fit(rows: torch.Tensor, name: object) -> Any:
        def batches() -> Any:
            order = rows[torch.randperm(len(rows))]
            return ({"input_ids": b, "labels": b} for b in texts[order].split(50))

        torch.manual_seed(0)
        # The manual changes with Python's version.
        return train(
            GPT2LMHeadModel(config), batches, 8, 3e-3, saved.with_suffix(f".{len(words)}.{name}.pt")
        )

    torch.manual_seed(1)
    halves = [torch.randperm(len(texts))[: len(texts) // 2] for _ in range(40)]
    models = [fit(half, number) for number, half in enumerate(halves)]
    with torch.no_grad():
        truth = torch.stack([next_token_loss(each, {"input_ids": asked}) for each in models])
    samples, queries = ([{"input_ids": row} for row in each] for each in (texts, asked))
    model = fit(torch.arange(len(texts)), "all")
    return Task(model, samples, queries, judge=lambda scores: lds(scores, halves, truth))


def padded(task: Task) -> list[dict[str, torch.Tensor]]:
    sets = (Samples(each, BATCH, task.tokenizer, None) for each in (task.samples, task.queries))
    return [each.batch(range(len(each))) for each in sets]


def one_call(task: Task, width: int, folder: Path) -> torch.Tensor:
    top = len(task.samples) if task.judge is not precision else 3
    options = {"tokenizer": task.tokenizer, "top": top, "width": width, "progress": False}
    scores = torch.full((len(task.samples), len(task.queries)), -torch.inf)
    for query, matches in enumerate(attribute(*task[:3], folder, batch_size=BATCH, **options)):
        scores[[each.index for each in matches], query] = torch.tensor([m.score for m in matches])
    return scores


def linear_layers(task: Task, width: int, folder: Path) -> torch.Tensor:
    for name, each in zip(("train", "queries"), padded(task), strict=True):
        cache_gradients(
            task.model, DataLoader(StackDataset(**each), BATCH), folder / name, width=width
        )
    return torch.tensor(score(folder / "train", folder / "queries", device=DEVICE))


def judge(task: Task, method: str, width: int) -> tuple[float, float]:
    """The figure, and the seconds from the model to the scores."""
    with tempfile.TemporaryDirectory() as name:
        began, folder = time.perf_counter(), Path(name) / "work"
        if method in OURS:
            scores = OURS[method](task, width, folder)
        else:
            samples, queries = padded(task)
            scores = PEERS[method](task.model, samples, queries, width, folder).cpu()
        seconds = time.perf_counter() - began
    return task.judge(scores), seconds


OURS = {"attribute": one_call, "cache_gradients": linear_layers}


def main() -> int:
    tasks = {each.__name__: each for each in (tokens, pretrained, prose)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], default=list(OURS))
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--models", type=Path, default=Path("build"), help="keeps what was trained")
    given = parser.parse_args()
    print_head("Task", "Method", "Figure", "First call, s", "Again, s")
    is_missed = False
    for name in given.tasks:
        task = tasks[name](given.models / f"planted-{name}.pt")
        next_token_loss(
            task.model, Samples(task.samples, 1, task.tokenizer, None).batch(range(2))
        ).sum().backward()
        task.model.zero_grad()
        figures = {}
        for method in given.methods:
            load(method)
            rounds = [judge(task, method, given.width) for _ in range(given.rounds)]
            figures[method], first = rounds[0]
            again = f"{median(seconds for _, seconds in rounds[1:]):.2f}" if rounds[1:] else ""
            print_row([name, method, f"{figures[method]:.2f}", f"{first:.2f}", again])
        if task.judge is precision and "attribute" in figures:
            is_missed |= figures["attribute"] < max(TARGET, *figures.values())
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
