"""Time how much recording with Python stacks slows training, on kintsu and on PyTorch's allocator.

Needs a GPU and kintsu's Python package. Prints Markdown, and exits with 1 unless kintsu's recording
costs less than each form of PyTorch's.

The jobs are so small that the host is what they wait for. Each allocator has one process, which
switches between its ways of recording, and they take turns: one runs at a time, and any drift of
the machine hits all alike. `kintsu record` cannot be switched off, so it has a third process. A
figure is the median over the rounds.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median, quantiles

Step = Callable[[], None]

# kintsu notes Python stacks even when it is not recording, so its baseline has that switched off.
WAYS = {
    "kintsu": ["no stacks", "stacks, as installed", "recording", "recording, record_mmap=off"],
    "PyTorch": ["no history", 'history, stacks="python"', "history, default"],
    "kintsu record": ["PyTorch's history, and samples"],
}
BASELINES = {name: ways[0] for name, ways in WAYS.items()} | {"kintsu record": "no history"}
TIMED_STEPS = 4


def make_job(name: str) -> Step:
    import torch
    from torch import nn

    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
        cell = nn.GRUCell(128, 128)
        batch = torch.randn(4, 48, 128)

    def unroll(inputs: torch.Tensor) -> torch.Tensor:
        state = inputs[:, 0]
        for token in inputs.unbind(1):
            state = cell(token, state) * 0.9 + state.tanh()
        return state

    model, forward = (encoder, encoder) if name == "transformer" else (cell, unroll)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        forward(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextlib.contextmanager
def kintsu_way(way: str) -> Iterator[None]:
    import kintsu
    from kintsu import _frames, _library

    source = None if way == "no stacks" else _frames.source()
    _library.lib.kintsu_framework_set_site_source(source)
    kintsu.configure("record_mmap=" + ("off" if way.endswith("off") else "on"))
    with contextlib.ExitStack() as stack:
        if way.startswith("recording"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(kintsu.record(folder + "/run.kintsu"))
        yield


@contextlib.contextmanager
def torch_way(way: str) -> Iterator[None]:
    from torch.cuda.memory import _record_memory_history

    if "python" in way:
        _record_memory_history(stacks="python")
    elif "default" in way:
        _record_memory_history()
    yield
    _record_memory_history(None)


def serve(allocator: str) -> None:
    """Answers each line of a job and a way with the seconds and the allocations of a step."""
    import torch

    if allocator == "kintsu":
        import kintsu

        if not kintsu.install():
            sys.exit(1)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    switches: dict[str, Callable[[str], contextlib.AbstractContextManager[object]]]
    switches = {"kintsu": kintsu_way, "PyTorch": torch_way}
    switch = switches.get(allocator, contextlib.nullcontext)
    jobs: dict[str, Step] = {}
    for line in sys.stdin:
        job, way = line.rstrip().split("\t")
        if job not in jobs:
            jobs[job] = make_job(job)
        with switch(way):
            jobs[job]()
            before = torch.cuda.memory_stats()["allocation.all.allocated"]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(TIMED_STEPS):
                jobs[job]()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        print(seconds / TIMED_STEPS, allocations / TIMED_STEPS, flush=True)


class Worker:
    def __init__(self, allocator: str, folder: str) -> None:
        command = [sys.executable, __file__, "--serve", allocator]
        if allocator == "kintsu record":
            command = [sys.executable, "-m", "kintsu", "record", "-o", folder, *command]
        unwanted = ("KINTSU_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name not in unwanted},
            text=True,
        )

    def read(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline() or sys.exit("A job failed.")

    def time(self, job: str, way: str) -> tuple[float, float]:
        print(job, way, sep="\t", file=self.process.stdin, flush=True)
        seconds, allocations = map(float, self.read().split())
        return seconds, allocations


def compare(workers: dict[str, Worker], job: str, rounds: int) -> bool:
    turns = [(allocator, way) for allocator, ways in WAYS.items() for way in ways]
    seconds: dict[str, list[float]] = {way: [] for _, way in turns}
    allocations = {}
    for number in range(-2, rounds):
        for allocator, way in random.Random(number).sample(turns, len(turns)):
            took, allocations[way] = workers[allocator].time(job, way)
            if number >= 0:
                seconds[way].append(took)

    print(f"\n`{job}`, {allocations['recording']:,.0f} allocations a step\n")
    print("| Allocator | | ms a step | Over its baseline (quartiles) | ns more an allocation |")
    print("|---|---|--:|--:|--:|")
    slowdown = {}
    for allocator, way in turns:
        pairs = list(zip(seconds[way], seconds[BASELINES[allocator]], strict=True))
        low, slowdown[way], high = quantiles([a / b - 1 for a, b in pairs], n=4)
        each = median(a - b for a, b in pairs) / allocations[way]
        extra = f"{slowdown[way]:+.1%} ({low:+.1%} to {high:+.1%}) | {each * 1e9:,.0f}"
        cells = (
            f"{median(seconds[way]) * 1e3:.2f} | {' |' if way == BASELINES[allocator] else extra}"
        )
        print(f"| {allocator} | {way} | {cells} |", flush=True)
    return all(slowdown["recording"] < slowdown[way] for way in WAYS["PyTorch"][1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--serve", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve)
        return 0
    if args.rounds < 2:
        parser.error("quartiles need two rounds or more")
    with tempfile.TemporaryDirectory() as folder:
        workers = {allocator: Worker(allocator, folder) for allocator in WAYS}
        machines = {worker.read().strip() for worker in workers.values()}
        missed = [job for job in ("transformer", "gru") if not compare(workers, job, args.rounds)]
        for worker in workers.values():
            worker.process.communicate()
    print("", *machines, *(f"MISS: recording {job} costs no less" for job in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
