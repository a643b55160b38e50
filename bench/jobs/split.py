"""Check the report's split of the peak, and its price of spilling, on the jobs of spill_jobs.py.

    python bench/jobs/split.py build/bin/kintsu [--simulate] [--jobs JOB...]

The true kind of a tensor comes from the program: its parameters, their gradients, the optimizer's
state, and what autograd saves. Each job is reported on as recorded from its start. A job that
trains is also reported on as recorded from its second step, where only the sizes of gradients tell
the older blocks apart. Prints Markdown, and exits with 1 if a target is missed.

With --simulate, the jobs run at full size on PyTorch's fake tensors, which have no workspaces and
no times. Their backward pass needs a CUDA runtime, so without a GPU set
LD_PRELOAD=build/sim-cuda/libkintsu.so.0 and LD_LIBRARY_PATH=build/sim-cuda. Without --simulate,
each job also runs under a limit, as in spill.py.
"""

import argparse
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import spill
from kit import print_head, print_row
from spill_jobs import JOBS, Job

KINDS = ("weights", "gradients", "optimizer_state", "activations")
SPLIT_TARGET = 0.05  # Of a kind's true size, or of SMALL_SHARE of the peak if that is more.
SMALL_SHARE = 0.1
PRICE_TARGET = 0.2
Snapshot = dict[str, Any]


class OnGpu:
    """PyTorch's own history."""

    steps = 6

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        torch._C._cuda_clearCublasWorkspaces()  # An earlier job's would be in no event.
        torch.cuda.empty_cache()
        torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
        yield
        torch.cuda.memory._record_memory_history(None)

    def now(self) -> int:
        torch.cuda.synchronize()
        return time.time_ns() // 1000

    def place(self, tensor: Any) -> tuple[int, int]:
        return tensor.untyped_storage().data_ptr(), time.time_ns() // 1000

    def snapshot(self) -> Snapshot:
        return torch.cuda.memory._snapshot()


class Simulated(TorchDispatchMode):
    """The same from the storages that operators make. Its clock counts events."""

    steps = 3

    def __init__(self) -> None:
        super().__init__()
        self.events: list[dict[str, Any]] = []
        self.live: dict[int, dict[str, Any]] = {}
        self.stacks: dict[Any, Any] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        torch.cuda.is_available = torch.cuda.is_bf16_supported = lambda *_, **__: True
        # A module of fake tensors cannot be moved, so each is made on the device.
        torch.nn.Module.cuda = lambda module: module
        with FakeTensorMode(allow_non_fake_inputs=True), self, torch.device("cuda"):
            yield

    def now(self) -> int:
        return len(self.events)

    def place(self, tensor: Any) -> tuple[int, int]:
        return self.live[id(tensor.untyped_storage())]["addr"], self.now()

    def frames(self) -> Any:
        """Autograd's threads have none."""
        if torch._C._current_graph_task_id() >= 0:
            return []
        calls = tuple(
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_stack(None)
            if frame.f_locals.get("self") is not self
        )
        keys = ("filename", "line", "name")
        return self.stacks.setdefault(calls, [dict(zip(keys, c, strict=True)) for c in calls])

    def add(self, action: str, block: dict[str, Any]) -> None:
        self.events.append(block | {"action": action, "time_us": self.now() + 1})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cuda":
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in self.live:
                block = {"addr": self.now() << 38, "size": storage.nbytes()}
                self.live[id(storage)] = block | {"frames": self.frames()}
                self.add("alloc", self.live[id(storage)])
                weakref.finalize(storage, self.free, id(storage))
        return result

    def free(self, key: int) -> None:
        self.add("free_completed", self.live.pop(key))

    def snapshot(self) -> Snapshot:
        segments = [
            {"address": each["addr"], "total_size": each["size"]}
            | {"blocks": [each | {"state": "active_allocated"}]}
            for each in self.live.values()
        ]
        return {"segments": segments, "device_traces": [self.events.copy()]}


class Truth:
    """For each address, when it was seen to hold a tensor of which kind."""

    def __init__(self, recorder: OnGpu | Simulated) -> None:
        self.recorder = recorder
        self.seen: dict[int, list[tuple[int, str]]] = defaultdict(list)

    def note(self, kind: str, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "cuda":
                address, now = self.recorder.place(tensor)
                self.seen[address].append((now, kind))

    def pack(self, tensor: Any) -> Any:
        self.note("activations", [tensor])
        return tensor.detach()

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self.pack, lambda tensor: tensor)

    def at_peak(self, events: list[dict[str, Any]], since: int) -> Counter[str]:
        """At the first of the fullest moments after `since`. A saved weight is a weight."""
        lives, live, total, most, peak = [], {}, 0, 0, 0
        for moment, event in enumerate(events):
            if event["action"] == "alloc":
                live[event["addr"]] = {"born": moment, "died": len(events), **event}
                lives.append(live[event["addr"]])
                total += event["size"]
            elif event["action"] == "free_completed" and event["addr"] in live:
                live.pop(event["addr"])["died"] = moment
                total -= event["size"]
            if total > most and event["time_us"] > since:
                most, peak = total, moment
        sizes: Counter[str] = Counter()
        for life in (each for each in lives if each["born"] <= peak < each["died"]):
            end = events[life["died"]]["time_us"] if life["died"] < len(events) else sys.maxsize
            kinds = [kind for now, kind in self.seen[life["addr"]] if life["time_us"] <= now < end]
            sizes[min(kinds, key=KINDS.index, default="rest")] += life["size"]
        return sizes


class Unwatched(Truth):
    """For the price, since looking at every tensor slows a job that waits for the host."""

    def note(self, kind: str, tensors: Iterable[Any]) -> None:
        pass

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def train(job: Job, truth: Truth, steps: int) -> int:
    """Gives the time at which the second step began."""
    second = 0
    truth.note("weights", [*job.model.parameters(), *job.model.buffers()])
    for number, batch in enumerate(job.batches[: steps * job.batches_in_step], 1):
        with truth.watching():
            loss = batch()
        if job.optimizer:
            loss.backward()
            truth.note("gradients", [each.grad for each in job.model.parameters()])
        if job.optimizer and number % job.batches_in_step == 0:
            job.optimizer.step()
            truth.note("optimizer_state", tree_leaves([*job.optimizer.state.values()]))
            job.optimizer.zero_grad()
        now = truth.recorder.now()
        second = now if number == job.batches_in_step else second
    return second


def begun_late(snapshot: Snapshot, since: int) -> Snapshot:
    """As if recording had begun then, so that older blocks have no stacks."""
    late = pickle.loads(pickle.dumps(snapshot))
    late["device_traces"] = [[e for e in late["device_traces"][0] if e["time_us"] > since]]
    for block in (block for segment in late["segments"] for block in segment["blocks"]):
        block["frames"] = []
    return late


def report(kintsu: str, snapshot: Snapshot, *flags: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(snapshot, file)
        file.flush()
        command = [kintsu, "report", "--json", *flags, file.name]
        printed = subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": ""})
    return json.loads(printed)["devices"][0]


def judge_split(name: str, found: dict[str, Any], true: Counter[str]) -> list[str]:
    peak = sum(true.values())
    split = Counter({kind: (found["peak_split"] or {}).get(kind, 0) for kind in KINDS})
    split["rest"] = found["peak_requested"] - sum(split.values())
    errors = {k: abs(split[k] - true[k]) / max(true[k], SMALL_SHARE * peak) for k in split}
    cells = [f"{split[kind] / 1e9:.2f} / {true[kind] / 1e9:.2f}" for kind in split]
    print_row([name, f"{peak / 1e9:.1f}", *cells, f"{max(errors.values()):.1%}"])
    return [f"{name}: {kind} {off:.1%} off" for kind, off in errors.items() if off > SPLIT_TARGET]


def read_runs(file: Path) -> dict[str, dict[float, spill.Run]]:
    return {
        job: {float(share): spill.Run(**run) for share, run in runs.items()}
        for job, runs in json.loads(file.read_text()).items()
    }


def judge_price(kintsu: str, snapshot: Snapshot, runs: dict[float, spill.Run]) -> list[str]:
    missed = []
    peak = report(kintsu, snapshot)["peak_requested"]
    for share, limited in runs.items():
        job, limit = limited.job, f"{int(share * peak)}B"
        expected = report(kintsu, snapshot, "--capacity", limit)["spill_price"]["expected_seconds"]
        measured = limited.step * limited.batches_in_step
        if (
            job == "rare_long_batch"
        ):  # The price is that of a step that spills, once memory is pinned.
            measured = limited.seconds[spill.SPIKES[-1]]
        print(f"`{job}` at {share}: {expected} s predicted, {measured:.3f} s measured")
        if not expected or abs(expected / measured - 1) > PRICE_TARGET:
            missed.append(f"{job} at {share}: the step's time")
    return missed


def record(name: str, truth: Truth) -> tuple[Snapshot, int]:
    recorder = truth.recorder
    with recorder.recording():
        job = JOBS[name]()
        has_spikes = name == "rare_long_batch" and isinstance(recorder, OnGpu)
        second = train(job, truth, spill.SPIKES[-1] + 2 if has_spikes else recorder.steps)
        return recorder.snapshot(), second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kintsu")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, metavar="JOB")
    parser.add_argument(
        "--runs", type=Path, metavar="FILE", help="what spill.py --save has measured"
    )
    args = parser.parse_args()
    print_head("job", "peak, GB", *(f"{kind}: report / true" for kind in (*KINDS, "rest")), "error")
    missed, priced = [], {}
    for name in args.jobs or [job for job in JOBS if args.simulate or job != spill.TOO_LARGE]:
        truth = Truth(Simulated() if args.simulate else OnGpu())
        snapshot, second = record(name, truth)
        events = snapshot["device_traces"][0]
        missed += judge_split(f"`{name}`", report(args.kintsu, snapshot), truth.at_peak(events, 0))
        if any(kind == "gradients" for seen in truth.seen.values() for _, kind in seen):
            late = report(args.kintsu, begun_late(snapshot, second))
            missed += judge_split(f"`{name}`, late", late, truth.at_peak(events, second))
        if not args.simulate and name in spill.TARGETS:
            priced[name] = record(name, Unwatched(OnGpu()))[0]
    if not args.simulate:
        torch.cuda.empty_cache()
        peaks = {name: report(args.kintsu, each)["peak_requested"] for name, each in priced.items()}
        runs = read_runs(args.runs) if args.runs else spill.run_limited(peaks)
        for name, snapshot in priced.items():
            missed += judge_price(args.kintsu, snapshot, runs[name])
    print("", *(f"MISS: {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
