"""Time jobs that do not fit under `kintsu run --spill`, and what the flag costs those that do.

Needs what compare.py needs, and 80 GiB of the host's memory. Prints Markdown, and exits with 1 if a
target is missed. A limit is a share of the job's own peak. A time is a ratio to the same job with
no limit, after its first three steps.

With E bytes too many, no step can be faster than the *bus floor*, which is
max(forward, E / rate out) + max(backward, E / rate in).

Some kernels add in any order, so that even two runs with no limit differ. A job whose losses differ
therefore runs again with deterministic kernels, where they must be the same to the bit.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from compare import HERE, Worker, race
from kit import RECORDED, SPILLING, print_head, print_row

FITTING_TARGET = 1.01
AFTER_SPIKE_TARGET = 1.05
SPIKES = (17, 43)  # Of rare_long_batch.
WARM_STEPS = 3
PEER_STEPS = 5
DETERMINISTIC_STEPS = {"rare_long_batch": SPIKES[0] + 2, "adam_state": 3}
TOO_LARGE = "llama_7b_fp32"

# For each job, the most that each share may take: as a ratio to no limit, or else to the bus floor.
OF_OWN_TIME = {
    "rare_long_batch": {0.75: 1.2},
    "llama_wide_fp32": {0.75: 1.05, 0.55: 1.15},
    "adam_state": {0.7: 1.25},
}
OF_FLOOR = {
    "llama_1b_bf16": {0.9: 1.12, 0.75: 1.12},
    "gpt2_medium": {0.9: 1.12, 0.75: 1.12},
    "resnet50": {0.9: 1.12, 0.75: 1.12},
    "weights_only": {0.75: 1.5},
}
TARGETS = OF_OWN_TIME | OF_FLOOR
PEER_FLAGS = ("--recompute", "--save-on-cpu")
WITH_PEERS = ("llama_wide_fp32", "llama_1b_bf16", "gpt2_medium", "resnet50")

BUS = """
import json, time, torch
host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
device = host.cuda()
def rate(to, source):
    start = time.perf_counter()
    to.copy_(source)
    return host.nbytes / (time.perf_counter() - start)
pairs = (host, device), (device, host)
print(json.dumps([torch.cuda.get_device_name(), *(max(rate(*p) for _ in range(4)) for p in pairs)]))
"""


@dataclass
class Run:
    job: str
    peak: int
    losses: list[float]
    seconds: list[float]
    backward: list[float]
    batches_in_step: int

    def mean(self, series: list[float]) -> float:
        return statistics.mean(series[WARM_STEPS * self.batches_in_step :])

    @property
    def step(self) -> float:
        return self.mean(self.seconds)


def last_line_of(*command: object) -> Any:
    ended = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=False)
    if ended.returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return json.loads(ended.stdout.splitlines()[-1])


class Waiting:
    """A job that has done its slow imports, and has not touched the GPU."""

    def __init__(
        self, job: str, *flags: str, limit: int | None = None, spill: bool = False
    ) -> None:
        self.job = job
        command = [sys.executable, "-m", "kintsu", "run"]
        command += [f"--limit={limit}"] if limit else []
        command += ["--spill"] if limit or spill else []
        command += [sys.executable, str(HERE / "spill_jobs.py"), job, "--wait", *flags]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)
        unready.append(self)

    def run(self) -> Run:
        """No other job's imports run beside it."""
        while unready:
            output = unready.pop().process.stdout
            assert output
            output.readline()
        printed = self.process.communicate(b"\n")[0]
        if self.process.returncode:
            sys.exit(f"This failed: {self.process.args!r}")
        return Run(self.job, **json.loads(printed.splitlines()[-1]))


unready: list[Waiting] = []


def run_limited(peaks: dict[str, int]) -> dict[str, dict[float, Run]]:
    waiting = {
        job: {share: Waiting(job, limit=int(share * peak)) for share in TARGETS[job]}
        for job, peak in peaks.items()
    }
    return {job: {share: w.run() for share, w in row.items()} for job, row in waiting.items()}


def bus_floor(free: Run, share: float, rate_out: float, rate_in: float) -> float:
    """Weights never change, so they only come in."""
    excess = (1 - share) * free.peak
    if free.job == "weights_only":
        return max(free.step, excess / rate_in)
    backward = free.mean(free.backward)
    return max(free.step - backward, excess / rate_out) + max(backward, excess / rate_in)


def distance(one: Run, other: Run) -> float:
    return max(abs(a - b) for a, b in zip(one.losses, other.losses, strict=True))


def peer_cells(free: dict[str, Run]) -> dict[str, list[str]]:
    def cell(peer: Run) -> str:
        return f"{peer.peak / free[peer.job].peak:.2f}; {peer.step / free[peer.job].step:.2f}"

    waiting = {
        job: [Waiting(job, flag, f"--steps={PEER_STEPS}") for flag in PEER_FLAGS]
        for job in free
        if job in WITH_PEERS
    }
    return {job: [cell(each.run()) for each in row] for job, row in waiting.items()}


def judge_losses(free: dict[str, Run], limited: dict[str, dict[float, Run]]) -> list[str]:
    """Prints a row for each job, and gives the targets that were missed."""
    off = {job: max(distance(each, free[job]) for each in limited[job].values()) for job in free}
    again = {}
    for job in (job for job in free if off[job]):
        flags = "--deterministic", f"--steps={DETERMINISTIC_STEPS.get(job, PEER_STEPS)}"
        limit = int(min(TARGETS[job]) * free[job].peak)
        again[job] = Waiting(job), Waiting(job, *flags), Waiting(job, *flags, limit=limit)
    print_head("job", "losses under a limit differ by", "two free runs by", "if deterministic, by")
    missed = []
    for job in free:
        cells = ["", ""]
        if job in again:
            second, *exact = (each.run() for each in again[job])
            cells = [f"{distance(second, free[job]):.0e}", f"{distance(*exact):.1g}"]
            if distance(*exact):
                missed.append(f"{job} has other losses under a limit")
        print_row([f"`{job}`", f"{off[job]:.1g}", *cells])
    return missed


def judge_times(
    free: Run, runs: dict[float, Run], rates: list[float], peers: list[str]
) -> list[str]:
    """Prints the job's rows, and gives the targets that it missed."""
    job = free.job
    missed = []
    for share, target in TARGETS[job].items():
        limited = runs[share]
        time = limited.step / free.step
        floor = bus_floor(free, share, *rates) / free.step
        shown_floor = f"{floor:.2f}" if job in OF_FLOOR or job in WITH_PEERS else ""
        print_row([f"`{job}`", share, f"{free.step:.3f}", f"{time:.3f}", shown_floor, *peers])
        if time > (allowed := target * (floor if job in OF_FLOOR else 1)):
            missed.append(f"at {share} takes {time:.2f}, over its {allowed:.2f}")
        for spike in SPIKES if job == "rare_long_batch" else ():
            after = limited.seconds[spike + 1] / free.seconds[spike + 1]
            if after > AFTER_SPIKE_TARGET:
                missed.append(f"takes {after:.2f} in the step after a spike")
    return [f"{job} {miss}" for miss in missed]


def judge_limited(jobs: list[str], rates: list[float], args: argparse.Namespace) -> list[str]:
    free = {each.job: each.run() for each in [Waiting(job) for job in jobs]}
    limited = run_limited({job: each.peak for job, each in free.items()})
    if args.save:
        args.save.write_text(json.dumps(limited, default=asdict))
    peers = {} if args.no_peers else peer_cells(free)
    remedies = "recomputation: memory; time", "`save_on_cpu`: memory; time"
    print_head("job", "limit", "free step, s", "time", "bus floor", *remedies)
    missed = []
    for job in jobs:
        missed += judge_times(free[job], limited[job], rates, peers.get(job, ["", ""]))
    return missed + judge_losses(free, limited)


def judge_fitting(jobs: list[str]) -> list[str]:
    print_head("job that fits", "seconds", "with `--spill`", "ratio", "pinned bytes")
    workers = [Worker("kintsu"), Worker(SPILLING)]
    missed = []
    for job in jobs:
        without, spilling = race(workers, job, {}).values()
        ratio = spilling.second_half / without.second_half
        pinned = spilling.figures["peak_pinned_bytes"]
        times = (f"{each:.3f}" for each in (without.second_half, spilling.second_half, ratio))
        print_row([f"`{job}`", *times, pinned])
        if not ratio < FITTING_TARGET or pinned:
            missed.append(f"{job} takes {ratio:.3f} with --spill, and pins {pinned} bytes")
    return missed


def main() -> int:
    known = [*TARGETS, TOO_LARGE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=known, default=known, metavar="JOB")
    parser.add_argument(
        "--fitting", nargs="*", choices=RECORDED, default=[*RECORDED], metavar="JOB"
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out the jobs' own remedies")
    parser.add_argument("--save", type=Path, metavar="FILE", help="the limited runs, for split.py")
    args = parser.parse_args()
    device, *rates = last_line_of(sys.executable, "-c", BUS)
    print(f"{device}. The bus carries {rates[0] / 1e9:.0f} GB/s out and {rates[1] / 1e9:.0f} in.")
    missed = []
    if limited := [job for job in args.jobs if job != TOO_LARGE]:
        missed += judge_limited(limited, rates, args)
    if TOO_LARGE in args.jobs:
        large = Waiting(TOO_LARGE, spill=True).run()
        steps = ", ".join(f"{each:.1f}" for each in large.seconds)
        print(f"\n`{TOO_LARGE}` needs {large.peak / 1e9:.0f} GB. Its steps take {steps} s.")
    if args.fitting:
        missed += judge_fitting(args.fitting)
    print("", *(f"MISS: {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
