"""Run real PyTorch jobs on kintsu and on PyTorch's three allocators, and judge the targets.

Needs a GPU with 80 GiB or more, kintsu's Python package, transformers, peft, torchvision and
torch_geometric. Prints Markdown, and exits with 1 if a target is missed.

The four run a job's first half at the same time. In the second half, which is what is timed, they
take turns step by step, so that one runs at a time and any drift of the machine hits all alike.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import PEERS, RECORDED, SETTINGS, likely_need, print_head, print_row, smallest

HERE = Path(__file__).resolve().parent
CAP_JOBS = ("attribution_chunks", "gnn_varsize", "moe_train")
MEAN_TARGET, WORST_TARGET, TIME_TARGET = 1.010, 1.025, 1.02
# Kernels that add in any order keep even two runs on one allocator from agreeing exactly.
LOSS_TOLERANCE = 1e-3


@dataclass
class Run:
    finished: bool = True
    length: int = 0
    seconds: list[float] = field(default_factory=list)
    results: list[float] = field(default_factory=list)
    collecting: list[float] = field(default_factory=list)  # Seconds in Python's collector.
    maps: dict[int, int] = field(default_factory=dict)  # kintsu's so far, by the steps done.
    figures: dict[str, int] = field(default_factory=dict)

    @property
    def second_half(self) -> float:
        return sum(self.seconds[self.length // 2 :]) if self.finished else float("nan")


class Worker:
    def __init__(self, allocator: str) -> None:
        self.allocator = allocator
        self.machine = ""
        self.run = Run()
        environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": SETTINGS[allocator]}
        # Imports that ask whether there is a GPU must not start CUDA before the fork.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        environment.pop("PYTORCH_ALLOC_CONF", None)
        self.process = subprocess.Popen(
            [sys.executable, HERE / "worker.py", allocator],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )

    def ask(self, **order: object) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(order), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline() or '{"ended": "failed"}')
        if reply.get("ended") == "failed":
            sys.exit(f"A job failed on {self.allocator}.")
        self.run.finished = reply.get("ended") != "out of memory"
        return dict(reply)

    def begin(self, job: str, cap: int, share: float) -> None:
        """Starts the job, and runs that share of it."""
        self.run = Run()
        about = self.ask(job=job, cap=cap)
        if self.run.finished:
            self.run.length = about["length"]
            self.machine = f"{about['device']}, PyTorch {about['torch']}"
            self.advance(int(self.run.length * share))

    def advance(self, count: int) -> None:
        if self.run.finished:
            reply = self.ask(steps=count)
            for step in reply.pop("steps", ()):
                self.run.seconds.append(step["seconds"])
                self.run.results.append(step["result"])
                self.run.collecting.append(step["collecting"])
            self.run.maps[len(self.run.seconds)] = reply.get("map_calls", 0)
            self.run.figures = reply

    def end(self) -> Run:
        if self.run.finished:
            self.ask(steps=0)
        return self.run


def race(workers: list[Worker], job: str, caps: dict[str, int]) -> dict[str, Run]:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda w: w.begin(job, caps.get(w.allocator, 0), 0.5), workers))
        length = max(worker.run.length for worker in workers)
        for turn in range(length - length // 2):
            first = turn % len(workers)
            for worker in workers[first:] + workers[:first]:
                worker.advance(1)
        runs = pool.map(Worker.end, workers)
        return {worker.allocator: run for worker, run in zip(workers, runs, strict=True)}


def smallest_percent(worker: Worker, job: str) -> int:
    """The cap, in percent of the peak requested, that finishes while one less does not."""

    def finishes(percent: int) -> bool:
        worker.begin(job, cap_of(job, percent), 1)
        return worker.end().finished

    return smallest(finishes, math.ceil(100 * likely_need(job, worker.allocator)))


def cap_of(job: str, percent: int) -> int:
    return int(RECORDED[job]["peak_requested"]) * percent // 100


def deviation(run: Run, reference: Run) -> float:
    pairs = zip(run.results, reference.results, strict=True)
    return max(abs(a - b) / max(abs(b), 1e-6) for a, b in pairs)


def worst_step(ours: Run, peers: list[Run]) -> str:
    """The timed step that lost most to a peer, which tells a stall from a cost, and whose it is."""
    lag, step = max(
        (ours.seconds[i] - min(peer.seconds[i] for peer in peers), i)
        for i in range(ours.length // 2, ours.length)
    )
    maps = ours.maps[step + 1] - ours.maps[step]
    return f"{1000 * lag:.0f}; {1000 * ours.collecting[step]:.0f}; {maps}"


def compare_jobs(workers: list[Worker], jobs: list[str]) -> list[str]:
    """Gives the targets that were missed."""
    print(
        "\nPeak reserved / peak requested; seconds for the second half. The losses' deviation is "
        "the largest from native's in any step: kintsu's, and the other peers'."
    )
    print_head(
        "job",
        *SETTINGS,
        "time / fastest peer",
        "worst step: ms lost; ms collecting garbage; maps",
        "deviation",
        "kintsu's maps, waits",
    )
    missed, ratios = [], []
    for job in jobs:
        runs = race(workers, job, {})
        if not all(run.finished for run in runs.values()):
            sys.exit(f"The GPU is too small for four runs of {job}.")
        ours, native = runs["kintsu"], runs["native"]
        # cudaMallocAsync does not count requested bytes.
        requested = {
            name: r.figures["requested"] or native.figures["requested"] for name, r in runs.items()
        }
        held = {name: run.figures["reserved"] / requested[name] for name, run in runs.items()}
        time = ours.second_half / min(runs[peer].second_half for peer in PEERS)
        ours_off = deviation(ours, native)
        peers_off = max(deviation(runs[peer], native) for peer in PEERS)
        cells = [f"{held[name]:.3f}; {run.second_half:.3f}" for name, run in runs.items()]
        calls = f"{ours.figures['map_calls']:,}, {ours.figures['waits']}"
        cells += [f"{time:.3f}", worst_step(ours, [runs[peer] for peer in PEERS])]
        print_row([f"`{job}`", *cells, f"{ours_off:.0e}, {peers_off:.0e}", calls])
        if job in RECORDED:
            ratios.append(held)
        if time > TIME_TARGET:
            missed.append(f"{job} takes {time:.3f} times the fastest peer's time")
        if not ours_off <= max(LOSS_TOLERANCE, 3 * peers_off):
            missed.append(f"{job}'s losses deviate by {ours_off:.1e}")
    for title, reduce, target in (
        ("geometric mean", geometric_mean, MEAN_TARGET),
        ("worst", max, WORST_TARGET),
    ):
        if ratios:
            line = {name: reduce([held[name] for held in ratios]) for name in SETTINGS}
            print_row([title, *(f"{ratio:.3f}" for ratio in line.values()), *[""] * 4])
            if line["kintsu"] > target:
                missed.append(f"the {title} of reserved / requested is {line['kintsu']:.4f}")
    return missed


def compare_caps(workers: list[Worker], jobs: list[str]) -> None:
    print(
        "\nThe smallest cap that finishes / peak requested; ms a step at that cap; times that "
        "PyTorch emptied its cache to go on."
    )
    print_head("job", *SETTINGS)
    for job in jobs:
        with ThreadPoolExecutor() as pool:
            found = pool.map(smallest_percent, workers, [job] * len(workers))
        percents = dict(zip(SETTINGS, found, strict=True))
        runs = race(workers, job, {name: cap_of(job, each) for name, each in percents.items()})
        cells = [
            f"{percents[name] / 100:.2f}; {1000 * run.second_half / -(-run.length // 2):.1f}; "
            f"{run.figures['retries']}"
            if run.finished
            else f"{percents[name] / 100:.2f}, but not again"
            for name, run in runs.items()
        ]
        print_row([f"`{job}`", *cells])


def main() -> int:
    known = ["generate_1000", *RECORDED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=known, default=known, metavar="JOB")
    parser.add_argument("--caps", nargs="*", choices=RECORDED, default=CAP_JOBS, metavar="JOB")
    args = parser.parse_args()
    workers = [Worker(allocator) for allocator in SETTINGS]
    missed = compare_jobs(workers, args.jobs) if args.jobs else []
    if args.caps:
        compare_caps(workers, args.caps)
    print(f"\n{workers[0].machine}", *(f"MISS: {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
