"""Time and memory of `attribute`'s first stage, on Llama-3.1-8B's shape with random weights.

The ceiling is the model's own forward and backward pass on the same batches, with frozen weights.
kintsu is PyTorch's allocator, and each batch's peaks are noted. Needs a GPU with 60 GB. Prints
Markdown, and exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import print_head, print_row

import kintsu
from kintsu.attribution import attribute, balanced_token_loss

VOCABULARY, TOKENS, BATCH, QUERIES = 128256, 1024, 4, 12
CEILING_TARGET, MEMORY_TARGET = 0.8, 1.01


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def bare_seconds(model: Any, texts: torch.Tensor) -> float:
    hook = model.get_input_embeddings().register_forward_hook(
        lambda *seen: seen[2].requires_grad_()
    )
    began = now()
    for batch in texts.split(BATCH):
        balanced_token_loss(model, {"input_ids": batch}).sum().backward()
    hook.remove()
    return now() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--batches", type=int, default=20)
    given = parser.parse_args()
    kintsu.install()
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        intermediate_size=14336,
        num_key_value_heads=8,
        num_hidden_layers=given.blocks,
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    texts = torch.randint(VOCABULARY, (given.batches * BATCH, TOKENS))
    bare_seconds(model, texts[:BATCH])
    bare = bare_seconds(model, texts)
    torch.cuda.empty_cache()

    starts: list[float] = []
    peaks: list[tuple[int, int]] = []

    def before_batch(*_: object) -> None:
        if torch.is_grad_enabled():
            starts.append(now() if len(starts) in (0, given.batches) else 0)
            peaks.append((torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()))
            torch.cuda.reset_peak_memory_stats()

    model.register_forward_pre_hook(before_batch)
    samples = [{"input_ids": each} for each in texts]
    with tempfile.TemporaryDirectory() as folder:
        began = now()
        queries = [{"input_ids": each[:64]} for each in texts[:QUERIES]]
        found = attribute(model, samples, queries, f"{folder}/a", batch_size=BATCH, progress=False)
        ended = now()
    hits = sum(matches[0].index == number for number, matches in enumerate(found))
    stage = starts[given.batches] - starts[0]
    reserved, allocated = zip(*peaks[1 : given.batches + 1], strict=True)
    print(f"{torch.cuda.get_device_name()}: {hits} of {QUERIES} queries found their own sample")
    print_head("Setting up, s", "Gradients, s", "Of the ceiling", "Queries and scores, s")
    seconds = starts[0] - began, stage, ended - starts[given.batches]
    print_row([f"{seconds[0]:.1f}", f"{stage:.2f}", f"{bare / stage:.0%}", f"{seconds[2]:.1f}"])
    print_head("A batch's peak, MiB", "First", "Least after it", "Most after it")
    for name, each in (("Reserved", reserved), ("Allocated", allocated)):
        print_row([name, *(f"{n / 2**20:,.1f}" for n in (each[0], min(each[1:]), max(each[1:])))])
    is_level = len(set(reserved[1:])) == 1 and max(reserved) <= MEMORY_TARGET * max(allocated)
    return not (is_level and bare / stage >= CEILING_TARGET)


if __name__ == "__main__":
    sys.exit(main())
