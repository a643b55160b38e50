"""Time stages 2 to 4 beside the machine's ceilings and the plain PyTorch way, and judge them.

Needs a GPU, kintsu's Python package, and room in the temporary folder for twice the store, which is
read from the file cache. Prints Markdown, and exits with 1 if a target is missed.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch

import kintsu
from kintsu import attribution

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from kit import print_head, print_row

WIDTH = 4096
PLAIN_ROWS, PLAIN_QUERIES = 128, 32
SPEED_TARGET, CEILING_TARGET, ERROR_TARGET = 5, 0.8, 1e-4
ROUNDS = 3


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def best_seconds(work: Callable[[], object]) -> float:
    return min(seconds(work) for _ in range(ROUNDS))


def read_rate(path: Path) -> float:
    """Bytes a second: the best of several numbers of threads and sizes of piece."""
    size = path.stat().st_size

    def read_share(file: int, threads: int, piece: int, own: int) -> None:
        buffer = bytearray(piece)
        for offset in range(own * piece, size, threads * piece):
            os.preadv(file, [buffer], offset)

    def read_all(threads: int, piece: int) -> None:
        with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(read_share, file.fileno(), threads, piece), range(threads)))

    ways = itertools.product((8, 16), (2 << 20, 16 << 20))
    return size / min(seconds(partial(read_all, *way)) for way in ways)


def bus_rate() -> float:
    host = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    return float(host.numel() / best_seconds(lambda: device.copy_(host, non_blocking=True)))


def read_rate_beside_bus(path: Path) -> float:
    """A pass does both at once, and they share the host's memory. This is shown, and not judged."""
    host = torch.empty(1 << 24, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    with ThreadPoolExecutor(1) as pool:
        rate = pool.submit(read_rate, path)
        while not rate.done():
            device.copy_(host)
    return rate.result()


def product_rate(precision: str) -> float:
    """Operations a second in one large product."""
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    rows = torch.randn(4 * WIDTH, WIDTH, device="cuda", dtype=dtype)
    rate = 2 * rows.numel() * WIDTH / best_seconds(lambda: rows.T @ rows)
    torch.backends.cuda.matmul.allow_tf32 = False
    return float(rate)


def solver_seconds(queries: int) -> float:
    """What cuSOLVER takes to factor one layer's matrix and solve for the queries, in float64."""
    rows = torch.randn(2 * WIDTH, WIDTH, device="cuda", dtype=torch.float64)
    gram, probes = rows.T @ rows, rows[:queries].T
    return best_seconds(lambda: torch.cholesky_solve(probes, torch.linalg.cholesky(gram)))


def plain_way(folder: Path) -> tuple[Any, list[float]]:
    """The scores, and the seconds of each stage."""
    train = np.load(folder / "train.npy", mmap_mode="c")
    queries = torch.from_numpy(np.load(folder / "queries.npy"))
    sizes = itertools.repeat(PLAIN_ROWS)
    ifvp = np.lib.format.open_memmap(folder / "ifvp.npy", "w+", np.float32, train.shape)
    scores = torch.zeros(len(train), len(queries), device="cuda")
    inverses: list[torch.Tensor] = []

    def apply_inverses() -> None:
        for rows, chunk in common.chunks_of(train, sizes):
            layers = zip(chunk.split(WIDTH, 1), inverses, strict=True)
            ifvp[rows] = torch.cat([layer @ inverse for layer, inverse in layers], 1).cpu().numpy()

    def attribute() -> None:
        for rows, chunk in common.chunks_of(ifvp, sizes):
            for first in range(0, len(queries), PLAIN_QUERIES):
                batch = slice(first, first + PLAIN_QUERIES)
                scores[rows, batch] = chunk @ queries[batch].cuda().T

    stages = (
        lambda: inverses.extend(common.plain_inverses(train, WIDTH, sizes)),
        apply_inverses,
        attribute,
    )
    times = [seconds(stage) for stage in stages]
    (folder / "ifvp.npy").unlink()
    return scores.cpu().numpy(), times


def our_way(folder: Path, args: argparse.Namespace, precision: str) -> tuple[Any, dict[str, float]]:
    """The scores, and the median seconds of the whole call and of each stage."""
    times: dict[str, list[float]] = {}

    def note(progress: attribution.Progress) -> None:
        if progress.done == progress.total:
            times.setdefault(progress.stage, []).append(progress.seconds)

    rounds = args.rounds
    options: dict[str, Any] = {"layers": [WIDTH] * args.layers, "precision": precision}
    options |= {"threads": args.threads, "progress": note}
    train, queries, out = (folder / name for name in ("train.npy", "queries.npy", "scores.npy"))
    times["whole"] = [
        seconds(lambda: attribution.score(train, queries, out, **options)) for _ in range(rounds)
    ]
    for _ in range(rounds):
        attribution.self_influence(train, **options)
    times["solve"] = times["solve"][:rounds]  # The later ones made the inverses too.
    return np.load(out), {stage: statistics.median(each) for stage, each in times.items()}


def command_seconds(folder: Path, layers: int) -> float:
    command = [str(Path(kintsu.__file__).parent / "bin/kintsu"), "attribute", "--quiet"]
    flags = f"--train train.npy --queries queries.npy --out scores.npy --layers {layers}x{WIDTH}"
    return seconds(lambda: subprocess.run([*command, *flags.split()], cwd=folder, check=True))


def compare_with_ceilings(
    folder: Path, args: argparse.Namespace, exact: Any
) -> tuple[float, list[str]]:
    """The seconds in fp32, and the targets that were missed."""
    numbers = args.rows * args.layers * WIDTH
    # A Gram matrix counts as half a product, since it is symmetric.
    operations = {
        "gram": numbers * WIDTH,
        "ifvp": 2 * numbers * WIDTH,
        "score": 2 * numbers * args.queries,
    }
    rates = {"reading": read_rate(folder / "train.npy"), "the bus": bus_rate()}
    print("Ceilings: " + ", ".join(f"{name} {rate / 1e9:.1f} GB/s" for name, rate in rates.items()))
    print(f"Reading beside a busy bus: {read_rate_beside_bus(folder / 'train.npy') / 1e9:.1f} GB/s")
    print_head("Precision", "cuBLAS, TFLOP/s", *operations, "solve", "Whole call", "Error")
    missed, whole, solver = [], {}, args.layers * solver_seconds(args.queries)
    for precision in args.precisions:
        products = product_rate(precision)
        torch.cuda.empty_cache()
        scores, times = our_way(folder, args, precision)
        cells = []
        for stage, count in operations.items():
            floors = {name: 4 * numbers / rate for name, rate in rates.items()} | {
                "cuBLAS": count / products
            }
            bound = max(floors, key=floors.__getitem__)
            share = floors[bound] / times[stage]
            cells.append(f"{times[stage]:.3f} s, {share:.0%} of {bound}")
            if share < CEILING_TARGET:
                missed.append(f"{stage} in {precision} reaches {share:.0%} of {bound}")
        if (share := solver / times["solve"]) < CEILING_TARGET:
            missed.append(f"solve in {precision} reaches {share:.0%} of cuSOLVER")
        off, whole[precision] = common.error(scores, exact), times["whole"]
        print_row(
            [
                precision,
                f"{products / 1e12:.0f}",
                *cells,
                f"{times['solve']:.2f} s, {share:.0%} of cuSOLVER",
                f"{times['whole']:.2f} s",
                f"{off:.1e}",
            ]
        )
        if precision == "fp32" and not off <= ERROR_TARGET:
            missed.append(f"the error in fp32 is {off:.1e}")
    return whole.get("fp32", float("nan")), missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=32, help="of 4096 each; Llama-8B has 225")
    parser.add_argument("--queries", type=int, default=256)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "tf32", "bf16"])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--threads", type=int, help="that read, in place of kintsu's default")
    parser.add_argument("--no-peer", action="store_true", help="leave out the plain PyTorch way")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, PyTorch {torch.__version__}")
    print(f"{args.rows} rows of {args.layers} x {WIDTH} float32, and {args.queries} queries")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        common.write_gradients(folder / "train.npy", args.rows, args.layers, WIDTH, seed=2)
        common.write_gradients(folder / "queries.npy", args.queries, args.layers, WIDTH, seed=3)
        exact = common.exact_scores(folder / "train.npy", folder / "queries.npy", WIDTH)
        os.sync()
        ours, missed = compare_with_ceilings(folder, args, exact)
        print(f"\nAs a command, with CUDA's start: {command_seconds(folder, args.layers):.2f} s")
        if not args.no_peer:
            scores, times = plain_way(folder)
            stages = " + ".join(f"{each:.2f}" for each in times)
            print(f"Plain PyTorch in fp32: {stages} s, error {common.error(scores, exact):.1e}")
            print(f"The call in fp32 is {sum(times) / ours:.1f} times as fast")
            if not sum(times) >= SPEED_TARGET * ours:
                missed.append(f"the whole is only {sum(times) / ours:.1f} times as fast")
    print("", *(f"MISS: {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
