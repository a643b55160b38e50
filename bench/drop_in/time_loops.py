"""Time loops.cu on CUDA's allocator and on kintsu, and judge the Thrust loop.

Needs a GPU, and the targets `loops` and `loops_with_header`. Prints Markdown, and exits with 1
unless that loop is twice as fast under `kintsu run`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS, TARGET = 3, 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    programs = parser.parse_args().build.resolve() / "bin"
    kintsu, loops = str(programs / "kintsu"), str(programs / "loops")
    ways = {
        "CUDA": [loops],
        "`kintsu run`": [kintsu, "run", loops],
        "The header": [str(programs / "loops_with_header")],
        "`kintsu record`": [kintsu, "record", loops],
    }
    times: dict[str, dict[str, list[float]]] = {}
    results = set()
    with tempfile.TemporaryDirectory() as folder:
        for way, words in list(ways.items()) * ROUNDS:
            ended = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
            for line in ended.stdout.splitlines():
                loop, microseconds, result = line.split("\t")
                times.setdefault(loop, {}).setdefault(way, []).append(float(microseconds))
                results.add((loop, result))
    if len(results) != len(times):
        sys.exit("the loops' results depend on the allocator")
    print("| µs a round | " + " | ".join(ways) + " |\n|---|" + "--:|" * len(ways))
    rows = {loop: [*map(statistics.median, each.values())] for loop, each in times.items()}
    for loop, row in rows.items():
        print(f"| {loop} | " + " | ".join(f"{time:.3g}" for time in row) + " |")
    plain, served, *_ = next(iter(rows.values()))
    print(f"\nUnder `kintsu run`, the Thrust loop is {plain / served:.2f} times as fast")
    return 0 if plain >= TARGET * served else 1


if __name__ == "__main__":
    sys.exit(main())
