"""What the benchmarks share."""

import csv
from collections.abc import Callable, Iterable
from pathlib import Path

TRACES = Path(__file__).resolve().parent / "traces"
SUFFIX = ".trace.xz"
with (TRACES / "peers.tsv").open() as table:
    RECORDED = {row["trace"]: row for row in csv.DictReader(table, delimiter="\t")}

# The value of PYTORCH_CUDA_ALLOC_CONF for each allocator.
SETTINGS = {
    "kintsu": "",
    "native": "backend:native",
    "expandable": "backend:native,expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
PEERS = list(SETTINGS)[1:]


def likely_need(job: str, allocator: str) -> float:
    """Memory needed / peak requested, from replays. It only says where to start looking."""
    return float(RECORDED[job].get("cap_" + allocator, 1.01))


def smallest(finishes: Callable[[int], bool], guess: int) -> int:
    """A number that finishes while one less does not. A good guess only makes this quicker."""
    low = high = guess
    stride = 1
    if finishes(guess):
        while (low := max(high - stride, 0)) and finishes(low):
            high, stride = low, 2 * stride
    else:
        while not finishes(high := low + stride):
            low, stride = high, 2 * stride
            if high > 3 * guess:
                raise RuntimeError(f"nothing from {guess} to {high} finishes")
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if finishes(middle) else (middle, high)
    return high


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*columns: str) -> None:
    print()
    print_row(columns)
    print_row(["---", *["---:"] * (len(columns) - 1)])
