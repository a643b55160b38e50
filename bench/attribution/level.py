"""Follow the engine's memory over 10,000 chunks beside the plain PyTorch loop, and judge it.

Needs a GPU that nothing else is using, and kintsu's Python package. Exits with 1 if a target is
missed. With --plot it draws the Gram pass from what --save wrote, which takes matplotlib alone.
"""

import argparse
import itertools
import json
import mmap
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import print_head, print_row

LAYERS, WIDTH, QUERIES = 8, 256, 16
CHUNK_ROWS, CHUNKS = 64, 10_002  # The first three are taken together.
MIB = 1 << 20
PAGES_BYTES = 2 * 2 * MIB  # One for each heap.
HOST_SLACK_BYTES = 2 * MIB  # Python's own objects come and go.
FIELDS = ("reserved", "allocated", "driver_free", "resident")


class Samples:
    """In memory that is resident from the start, so that taking them is no growth."""

    def __init__(self) -> None:
        import numpy as np

        self.rows = np.ones((3 * CHUNKS, len(FIELDS)), np.int64)
        self.count = 0

    def add(self, reserved: float, allocated: float, driver_free: float) -> None:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        self.rows[self.count] = reserved, allocated, driver_free, resident
        self.count += 1

    def columns(self) -> dict[str, list[int]]:
        return dict(zip(FIELDS, self.rows[: self.count].T.tolist(), strict=True))


def follow_kintsu(
    train: Path, queries: Path, chunk_rows: list[int]
) -> dict[str, dict[str, list[int]]]:
    """By stage. Each sample is at a chunk's peak."""
    from kintsu import _library, attribution

    stages = {"gram": Samples(), "score": Samples()}
    stats = _library.Stats()

    def sample(progress: attribution.Progress) -> None:
        if progress.stage in stages and progress.done < progress.total:
            stats.struct_size = len(bytes(stats))
            _library.check(_library.lib.kintsu_get_stats(0, stats))
            now = stats.now
            stages[progress.stage].add(
                now.reserved, now.requested + now.rounding, stats.device_free
            )

    attribution.score(
        train, queries, layers=[WIDTH] * LAYERS, chunk_rows=chunk_rows, progress=sample
    )
    return {stage: samples.columns() for stage, samples in stages.items()}


def follow_pytorch(train: Path, chunk_rows: list[int]) -> dict[str, list[int]]:
    import common
    import numpy as np
    import torch

    samples = Samples()

    def sample() -> None:
        stats = torch.cuda.memory_stats_as_nested_dict()
        held = (stats[key]["all"]["current"] for key in ("reserved_bytes", "allocated_bytes"))
        samples.add(next(held), next(held), torch.cuda.mem_get_info()[0])

    common.plain_inverses(np.load(train, mmap_mode="c"), WIDTH, itertools.cycle(chunk_rows), sample)
    return samples.columns()


def spread(values: list[int]) -> int:
    return max(values) - min(values)


def judge(runs: dict[str, Any]) -> list[str]:
    missed = []
    for stage in ("gram", "score"):
        fixed, varying, short, largest = (
            runs[name][stage] for name in ("fixed", "varying", "a tenth", "largest")
        )
        checks = {
            "reserved bytes vary": not spread(fixed["reserved"]),
            "allocated bytes vary": not spread(fixed["allocated"]),
            "reserved is over a page a heap above allocated": fixed["reserved"][0]
            - fixed["allocated"][0]
            <= PAGES_BYTES,
            "the driver's free bytes vary": not any(
                spread(run["driver_free"]) for run in (fixed, varying)
            ),
            "varying chunks reserve more than the largest": max(varying["reserved"])
            <= max(largest["reserved"]),
            "ten times the rows reserve more": max(fixed["reserved"]) <= max(short["reserved"]),
            "resident memory grows": max(spread(run["resident"]) for run in (fixed, varying))
            <= HOST_SLACK_BYTES,
        }
        missed += [f"{stage}: {what}" for what, holds in checks.items() if not holds]
    return missed


def measure() -> dict[str, Any]:
    import common

    dice = random.Random(0)
    varying = [dice.randint(1, 2 * CHUNK_ROWS - 1) for _ in range(CHUNKS // 2)]
    varying += [2 * CHUNK_ROWS - rows for rows in varying]
    with tempfile.TemporaryDirectory() as scratch:
        train, tenth, queries = (
            Path(scratch, name) for name in ("train.npy", "tenth.npy", "q.npy")
        )
        for path, rows in (
            (train, CHUNKS * CHUNK_ROWS),
            (tenth, CHUNKS // 10 * CHUNK_ROWS),
            (queries, QUERIES),
        ):
            common.write_gradients(path, rows, LAYERS, WIDTH, seed=rows)
        # cuBLAS loads a kernel, into host memory too, when it first meets a shape that needs it.
        follow_kintsu(tenth, queries, varying)
        runs = {
            "a tenth": follow_kintsu(tenth, queries, [CHUNK_ROWS]),
            "fixed": follow_kintsu(train, queries, [CHUNK_ROWS]),
            "varying": follow_kintsu(train, queries, varying),
            "largest": follow_kintsu(tenth, queries, [max(varying)]),
            "PyTorch, varying": {"gram": follow_pytorch(train, varying)},
        }
    print_head("Run", "Stage", "Samples", *(f"{field}, MiB" for field in FIELDS))
    for name, stages in runs.items():
        for stage, run in stages.items():
            ranges = (
                f"{min(run[field]) / MIB:.2f} to {max(run[field]) / MIB:.2f}" for field in FIELDS
            )
            print_row([name, stage, len(run["reserved"]), *ranges])
    return runs


def plot(runs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    device, host = figure.subplots(1, 2)
    for name, label in (
        ("PyTorch, varying", "plain PyTorch"),
        ("varying", "kintsu"),
        ("fixed", "kintsu, equal chunks"),
    ):
        run = runs[name]["gram"]
        device.plot([each / MIB for each in run["reserved"]], label=label)
        host.plot([(each - run["resident"][0]) / MIB for each in run["resident"]], label=label)
    device.set(title="Reserved on the GPU", xlabel="chunk", ylabel="MiB")
    device.set_ylim(0, 1.1 * device.get_ylim()[1])
    host.set(title="Growth of resident host memory", xlabel="chunk", ylabel="MiB")
    host.legend()
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="JSON")
    parser.add_argument("--plot", type=Path, nargs=2, metavar=("JSON", "PNG"))
    args = parser.parse_args()
    if args.plot:
        plot(json.loads(args.plot[0].read_text()), args.plot[1])
        return 0
    runs = measure()
    if args.save:
        args.save.write_text(json.dumps(runs))
    missed = judge(runs)
    print("", *(f"MISS: {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
