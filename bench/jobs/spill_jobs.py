"""Ordinary PyTorch jobs that know nothing of spilling. Each run prints one line of JSON.

They are real model classes with random weights and data. The flags give the two ways in which a
program can save memory by itself.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
Loss = Callable[[], torch.Tensor]


@dataclass
class Job:
    model: Any
    optimizer: torch.optim.Optimizer | None
    batches: list[Loss]
    batches_in_step: int = 1


def llama(dtype: torch.dtype, **shape: Any) -> Any:
    torch.set_default_dtype(dtype)  # A float32 copy made first would set the peak.
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32000, use_cache=False, **shape))
    torch.set_default_dtype(torch.float32)
    return model


def next_token(model: Any, shapes: Iterable[tuple[int, int]], autocast: bool = False) -> list[Loss]:
    def loss(shape: tuple[int, int]) -> Any:
        ids = torch.randint(0, 32000, shape, device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(input_ids=ids, labels=ids).loss

    return [functools.partial(loss, shape) for shape in shapes]


def sgd(model: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-4)


def adam(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def rare_long_batch() -> Job:
    model = llama(torch.bfloat16, **LLAMA_1B)
    shapes = [(8, 2048 if i in (17, 43) else 1024) for i in range(60)]
    return Job(model, adam(model), next_token(model, shapes))


def llama_wide_fp32() -> Job:
    model = llama(torch.float32, num_hidden_layers=8, attn_implementation="eager")
    return Job(model, sgd(model), next_token(model, [(1, 4096)] * 7))


def llama_7b_fp32() -> Job:
    model = llama(torch.float32, attn_implementation="eager")
    return Job(model, sgd(model), next_token(model, [(1, 4096)] * 3))


def llama_1b_bf16() -> Job:
    model = llama(torch.bfloat16, **LLAMA_1B)
    return Job(model, sgd(model), next_token(model, [(8, 2048)] * 10))


def gpt2_medium() -> Job:
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False, n_layer=24, n_embd=1024, n_head=16))
    return Job(model, sgd(model), next_token(model, [(12, 1024)] * 10, autocast=True))


def resnet50() -> Job:
    import torchvision

    model = torchvision.models.resnet50().cuda()

    def loss() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return model(torch.randn(384, 3, 224, 224, device="cuda")).float().square().mean()

    return Job(model, sgd(model), [loss] * 10)


def adam_state() -> Job:
    """Half of the memory is the optimizer's, which is touched once in 16 small batches."""
    model = llama(torch.float32, **LLAMA_1B)
    return Job(model, adam(model), next_token(model, [(1, 1024)] * 96, autocast=True), 16)


def weights_only() -> Job:
    """Inference: there are no activations to speak of, so the weights themselves must go."""
    model = llama(torch.bfloat16, num_hidden_layers=8).requires_grad_(False)
    return Job(model, None, next_token(model, [(1, 512)] * 6))


JOBS = {
    job.__name__: job
    for job in (
        rare_long_batch,
        llama_wide_fp32,
        llama_7b_fp32,
        llama_1b_bf16,
        gpt2_medium,
        resnet50,
        adam_state,
        weights_only,
    )
}


def recompute(model: Any) -> None:
    """Checkpoints each block of the model."""
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    from torch.utils.checkpoint import checkpoint

    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def run(job: Job) -> dict[str, Any]:
    losses, seconds, backward = [], [], []
    for number, batch in enumerate(job.batches, 1):
        middle, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start = time.perf_counter()
        loss = batch()
        middle.record()
        if job.optimizer:
            loss.backward()
        end.record()
        if job.optimizer and number % job.batches_in_step == 0:
            job.optimizer.step()
            job.optimizer.zero_grad()
        losses.append(loss.item())
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        backward.append(middle.elapsed_time(end) / 1e3)
    return {
        "peak": torch.cuda.memory_stats()["requested_bytes.all.peak"],
        "losses": losses,
        "seconds": seconds,
        "backward": backward,
        "batches_in_step": job.batches_in_step,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--save-on-cpu", action="store_true")
    parser.add_argument("--deterministic", action="store_true", help="use kernels that repeat")
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument(
        "--wait", action="store_true", help="print a line, and start on reading one"
    )
    args = parser.parse_args()
    if args.wait:
        print(flush=True)
        if not sys.stdin.readline():
            return
    if args.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    job = JOBS[args.job]()
    job.batches = job.batches[: args.steps and args.steps * job.batches_in_step]
    if args.recompute:
        recompute(job.model)
    saving = torch.autograd.graph.save_on_cpu(pin_memory=True)
    with saving if args.save_on_cpu else contextlib.nullcontext():
        print(json.dumps(run(job)))


if __name__ == "__main__":
    main()
