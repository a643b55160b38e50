"""Measure how much memory kintsu holds on the recorded traces, and judge it against the targets.

Prints Markdown. Exits with 1 if a target is missed, and with 2 if a replay could not be run.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from kit import PEERS, SUFFIX, TRACES, print_head, print_row

BENCH = Path(__file__).resolve().parent

MEAN_TARGET = 1.010
WORST_TARGET = 1.025
LIMIT_PERCENT = 101
STEADY_TRACES = ("gpt2_fixed", "resnet50_fixed")
LAST_WARM_UP_STEP = 4
HARD_TARGETS = {"hard/kv_concat": 1.03, "hard/pinned_60gib": 1.10}
KV_CONCAT_MAPS = 10_000

Row = dict[str, Any]


@dataclass
class Measured:
    free: Row  # With no limit.
    limited: Row | None  # Under LIMIT_PERCENT of the peak requested.
    peers: dict[str, float]

    @property
    def ratio(self) -> float:
        """A trace that ran out of memory misses every target."""
        if not self.free["finished"]:
            return float("inf")
        return self.free["peak_reserved"] / self.free["peak_requested"]


@dataclass
class Verdict:
    what: str
    target: str
    measured: str
    met: bool


def json_lines(command: list[str], allowed: tuple[int, ...]) -> list[Row]:
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode not in allowed:
        print(f"{command[0]} exited with {ended.returncode}:\n{ended.stderr}", file=sys.stderr)
        sys.exit(2)
    return [json.loads(line) for line in ended.stdout.splitlines()]


def paths(names: list[str]) -> list[str]:
    return [str(TRACES / (name + SUFFIX)) for name in names]


def replay(args: argparse.Namespace, names: list[str], *flags: str) -> list[Row]:
    command = [str(args.kintsu), "replay", "--json", "--verify", "--driver", args.driver]
    command += [f"--option={option}" for option in args.option]
    return json_lines([*command, *flags, *paths(names)], allowed=(0, 1))


def measure(args: argparse.Namespace, names: list[str]) -> dict[str, Measured]:
    search = ["--smallest-limit"] if args.smallest_limit else []
    results = {}
    for name, free in zip(names, replay(args, names, *search), strict=True):
        limit = free["peak_requested"] * LIMIT_PERCENT // 100
        limited = None if name in HARD_TARGETS else replay(args, [name], f"--limit={limit}")[0]
        results[name] = Measured(free, limited, {})
    for peer in PEERS if args.peers else ():
        command = [sys.executable, str(BENCH / "memory_torch.py"), peer, *paths(names)]
        for result, row in zip(results.values(), json_lines(command, allowed=(0,)), strict=True):
            held = row["peak_reserved"] if row["finished"] else float("inf")
            result.peers[peer] = held / result.free["peak_requested"]
    return results


def at_most(what: str, ratio: float, target: float) -> Verdict:
    return Verdict(what, f"at most {target:.3f}", f"{ratio:.4f}", ratio <= target)


def judge_jobs(jobs: dict[str, Measured]) -> list[Verdict]:
    ratios = [job.ratio for job in jobs.values()]
    passed = sum(bool(job.limited and job.limited["finished"]) for job in jobs.values())
    verdicts = [
        at_most(f"reserved / requested, mean of {len(jobs)}", geometric_mean(ratios), MEAN_TARGET),
        at_most("reserved / requested, worst", max(ratios), WORST_TARGET),
        Verdict(
            f"jobs that finish under {LIMIT_PERCENT}% of their peak",
            str(len(jobs)),
            str(passed),
            passed == len(jobs),
        ),
    ]
    for name in (name for name in STEADY_TRACES if name in jobs):
        step = jobs[name].free["last_step_with_calls"]
        met = jobs[name].free["finished"] and step <= LAST_WARM_UP_STEP
        what = f"`{name}`: last step with a driver call"
        verdicts.append(Verdict(what, f"at most {LAST_WARM_UP_STEP}", str(step), met))
    return verdicts


def judge_hard(hard: dict[str, Measured]) -> list[Verdict]:
    verdicts = [
        at_most(f"`{name}`: reserved / requested", result.ratio, HARD_TARGETS[name])
        for name, result in hard.items()
    ]
    if result := hard.get("hard/kv_concat"):
        maps = result.free["driver_calls"]["map"]
        met = result.free["finished"] and maps < KV_CONCAT_MAPS
        verdicts.append(
            Verdict("`hard/kv_concat`: maps", f"under {KV_CONCAT_MAPS:,}", f"{maps:,}", met)
        )
    return verdicts


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print_head(*header)
    for cells in rows:
        print_row(cells + [""] * (len(header) - len(cells)))


def ratios_of(result: Measured) -> dict[str, float]:
    ratios = {"kintsu": result.ratio, **result.peers}
    if "smallest_limit" in result.free:
        smallest = result.free["smallest_limit"] or float("inf")
        ratios["kintsu's smallest limit"] = smallest / result.free["peak_requested"]
    return ratios


def trace_row(name: str, result: Measured) -> list[str]:
    calls = result.free["driver_calls"]
    return [
        f"`{name}`",
        f"{result.free['peak_requested'] / 2**30:.2f}",
        *(f"{ratio:.3f}" for ratio in ratios_of(result).values()),
        "" if result.limited is None else "yes" if result.limited["finished"] else "no",
        *(f"{calls[kind]:,}" for kind in ("create", "map", "unmap")),
        f"{result.free['waits']:,}",
    ]


def print_traces(jobs: dict[str, Measured], hard: dict[str, Measured]) -> None:
    rows = [trace_row(name, result) for name, result in jobs.items()]
    if jobs:
        columns = list(zip(*(ratios_of(job).values() for job in jobs.values()), strict=True))
        rows.append(["geometric mean", "", *(f"{geometric_mean(c):.3f}" for c in columns)])
        rows.append(["worst", "", *(f"{max(c):.3f}" for c in columns)])
    rows += [trace_row(name, result) for name, result in hard.items()]
    contenders = ratios_of(next(iter((jobs | hard).values())))
    finishes = f"finishes at {LIMIT_PERCENT}%"
    counts = ["creates", "maps", "unmaps", "waits"]
    print_table(["trace", "requested, GiB", *contenders, finishes, *counts], rows)


def parse_arguments() -> argparse.Namespace:
    known = sorted(path.name.removesuffix(SUFFIX) for path in TRACES.glob("*" + SUFFIX))
    known += HARD_TARGETS
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--driver", choices=("sim", "cuda"), default="sim")
    add("--peers", action="store_true", help="also replay through PyTorch's three allocators")
    add("--smallest-limit", action="store_true", help="also search for it, which is slow")
    add(
        "--only", nargs="+", choices=known, default=known, metavar="TRACE", help="such as t5_varlen"
    )
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="for the allocator")
    add("--kintsu", type=Path, default=BENCH.parent / "build/bin/kintsu", help="the command")
    args = parser.parse_args()
    if not args.kintsu.is_file():
        parser.error(f"{args.kintsu} is missing: run `make` first")
    args.kintsu = args.kintsu.resolve()
    args.only = list(dict.fromkeys(args.only))
    return args


def main() -> int:
    args = parse_arguments()
    results = measure(args, args.only)
    jobs = {name: result for name, result in results.items() if name not in HARD_TARGETS}
    hard = {name: result for name, result in results.items() if name in HARD_TARGETS}

    where = "the GPU, with every byte verified" if args.driver == "cuda" else "the simulated driver"
    print(f"Peak reserved / peak requested (inf: out of memory). kintsu ran on {where}.")
    if args.peers:
        print("PyTorch's allocators replayed the same traces on the GPU, with no kernels running.")
    print_traces(jobs, hard)
    verdicts = (judge_jobs(jobs) if jobs else []) + judge_hard(hard)
    print_table(
        ["target", "wanted", "measured", "result"],
        [[v.what, v.target, v.measured, "pass" if v.met else "MISS"] for v in verdicts],
    )
    return 0 if all(verdict.met for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
