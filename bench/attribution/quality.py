"""Does `attribute` find the samples in which a fact was planted?

Each fact stands in three samples, and a query asks for it in another context. The figure is the
share of each query's top three that are its planted samples. Prints Markdown, and exits with 1 if
the default misses the target. It uses a GPU if there is one.

- `tokens`: a small GPT-2 learns 400 facts from scratch, among 4,000 samples of random tokens.
- `pretrained`: DistilGPT2 is tuned on 60 facts in three wordings each, and 120 in one.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import print_head, print_row

from kintsu.attribution import attribute, next_token_loss, next_token_margin

TARGET = 0.5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDINGS = (
    "The {} crate was sent to the {} depot.",
    "According to the ledger, the {} crate now lies in the {} depot.",
    "Anyone who wants the {} crate should ask at the {} depot.",
)


class Task(NamedTuple):
    model: Any
    samples: list[Any]  # Fact n is in the three from 3n on.
    queries: list[Any]
    tokenizer: Any = None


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


def precision(task: Task, loss: Any, width: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"tokenizer": task.tokenizer, "loss": loss, "top": 3, "width": width}
        found = attribute(*task[:3], f"{folder}/store", batch_size=100, **options)
    hits = [match.index // 3 == fact for fact, matches in enumerate(found) for match in matches]
    return sum(hits) / len(hits)


def main() -> int:
    tasks = {"tokens": tokens, "pretrained": pretrained}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--models", type=Path, default=Path("build"), help="keeps what was trained")
    given = parser.parse_args()
    print_head("Precision at 3", "next_token_loss", "next_token_margin")
    worst = 1.0
    for name in given.tasks:
        task = tasks[name](given.models / f"planted-{name}.pt")
        row = [precision(task, loss, given.width) for loss in (next_token_loss, next_token_margin)]
        print_row([name, *(f"{each:.2f}" for each in row)])
        worst = min(worst, row[0])
    return worst < TARGET


if __name__ == "__main__":
    sys.exit(main())
