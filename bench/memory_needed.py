"""Find how much of a GPU each allocator needs to finish the recorded traces. Prints Markdown.

Needs PyTorch, kintsu's Python package, and a GPU that nothing else is using.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from kit import RECORDED, SETTINGS, SUFFIX, TRACES, print_head, print_row


def measure(allocator: str, names: list[str]) -> list[float]:
    command = [sys.executable, Path(__file__).with_name("memory_torch.py"), "--needed", allocator]
    command += [TRACES / (name + SUFFIX) for name in names]
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    return [json.loads(line)["needed"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECORDED, default=[*RECORDED], metavar="TRACE")
    names = parser.parse_args().only
    columns = [measure(allocator, names) for allocator in SETTINGS]
    print("The least free memory in which a replay finishes / peak requested.")
    print_head("trace", *SETTINGS)
    for name, *ratios in zip(names, *columns, strict=True):
        print_row([f"`{name}`", *(f"{ratio:.3f}" for ratio in ratios)])
    for title, reduce in (("geometric mean", geometric_mean), ("worst", max)):
        print_row([title, *(f"{reduce(column):.3f}" for column in columns)])


if __name__ == "__main__":
    main()
