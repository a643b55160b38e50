"""Time `kintsu report` beside Python's `pickle.load` alone, on made-up snapshots of two sizes.

Exits with 1 if kintsu takes more time or memory, with `--html` or without, or over twelve times as
long for ten times the events, or if Chromium takes over 3 s to open the page. It needs about 6 GB
of memory, and 1.1 GB in the temporary folder.
"""

import argparse
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from browser import Browser, find_chromium

MIB = 1 << 20
ALLOCATIONS_A_STEP = 1000
BLOCKS_A_SEGMENT = 8
WEIGHTS = 100
LONGEST = 512
STEPS_IN_A_GIGABYTE = 1350
MOST_SECONDS_TO_OPEN = 3
LOAD = "import os, pickle, sys; pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


class Job:
    """Weights that last, and activations whose sizes follow each step's sequence length.

    As in PyTorch's snapshots, frames are shared, and each event has its own list of them.
    """

    def __init__(self) -> None:
        self.random = random.Random(0)
        self.frames = [
            {"filename": f"f{i % 50}.py", "line": i + 1, "name": f"g{i}"} for i in range(2000)
        ]
        self.events: list[dict[str, Any]] = []
        self.segments: list[dict[str, Any]] = []
        self.time_us = 1 << 50
        self.next_address = 1 << 46
        self.widths = [512 * self.random.randint(1, 32) for _ in range(ALLOCATIONS_A_STEP)]
        self.homes: dict[int, int] = {}
        for i in range(WEIGHTS):
            line, size = ALLOCATIONS_A_STEP + i, self.random.randint(6, 32) * 2 * MIB
            self.record("alloc", self.fetch(line, size), size, line)
            self.segments[-1]["blocks"][0].update(
                state="active_allocated", requested_size=size, frames=self.events[-1]["frames"]
            )

    def record(self, action: str, address: int, size: int, line: int) -> None:
        self.time_us += self.random.randint(1, 40)
        own = {"time_us": self.time_us, "frames": self.frames[line : line + 42]}
        self.events.append({"action": action, "addr": address, "size": size, "stream": 0, **own})

    def fetch(self, line: int, size: int) -> int:
        address, size = self.next_address, size + -size % (2 * MIB)
        self.next_address += size + 2 * MIB
        self.record("segment_alloc", address, size, line)
        blocks = [{"size": size, "state": "inactive"}]
        self.segments.append({"address": address, "total_size": size, "blocks": blocks})
        return address

    def step(self) -> None:
        length = self.random.randint(LONGEST // 4, LONGEST)
        taken, address = [], 0
        for line, width in enumerate(self.widths):
            if line % BLOCKS_A_SEGMENT == 0:
                if line not in self.homes:
                    most = LONGEST * sum(self.widths[line : line + BLOCKS_A_SEGMENT])
                    self.homes[line] = self.fetch(line, most)
                address = self.homes[line]
            taken.append((address, width * length, line))
            self.record("alloc", *taken[-1])
            address += width * length
        # The backward pass frees them roughly in reverse.
        for block in sorted(taken, key=lambda block: self.random.gauss(-block[2], 10)):
            self.record("free_requested", *block)
            self.record("free_completed", *block)


def write_snapshot(path: Path, steps: int) -> None:
    job = Job()
    for _ in range(steps):
        job.step()
    with path.open("wb") as file:
        pickle.dump({"segments": job.segments, "device_traces": [job.events]}, file, protocol=4)


def measure(*command: object) -> tuple[float, float]:
    """The best seconds of three, and the peak resident MB."""
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed")
        runs.append((time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6))
    return min(runs)


def seconds_to_open(page: Path, chromium: str) -> float:
    """Until all is drawn. The best of three, each in a browser that has just started."""
    runs = []
    for _ in range(3):
        browser = Browser(chromium)
        try:
            runs.append(browser.open(page))
            if not browser.evaluate("document.querySelector('#flame button') !== null"):
                sys.exit("the page was not drawn")
        finally:
            browser.close()
    return min(runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kintsu", default=Path(__file__).parents[1] / "build/bin/kintsu")
    kintsu = parser.parse_args().kintsu
    chromium = find_chromium()
    if not chromium:
        print("SKIPPED opening the page: there is no Chromium\n")
    print("| Snapshot, MB | `kintsu report` | With `--html` | `pickle.load` | Opening the page |")
    print("|--:|--:|--:|--:|--:|")
    seconds, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        path, page = Path(scratch) / "snapshot.pickle", Path(scratch) / "page.html"
        for steps in (STEPS_IN_A_GIGABYTE // 10, STEPS_IN_A_GIGABYTE):
            # A child's peak memory starts from its parent's, so this process has to stay small.
            writer = multiprocessing.Process(target=write_snapshot, args=(path, steps))
            writer.start()
            writer.join()
            if writer.exitcode:
                sys.exit("the snapshot was not written: is there enough memory and disk?")
            ours = [measure(kintsu, "report", *flags, path) for flags in ([], ["--html", page])]
            theirs = measure(sys.executable, "-c", LOAD, path)
            opening = seconds_to_open(page, chromium) if chromium else 0
            cells = [f"{each[0]:.2f} s, {each[1]:,.0f} MB" for each in (*ours, theirs)]
            cells.append(f"{opening:.2f} s, {page.stat().st_size / 1e6:.1f} MB" if chromium else "")
            print(f"| {path.stat().st_size / 1e6:,.0f} | {' | '.join(cells)} |", flush=True)
            seconds.append([each[0] for each in ours])
            met = met and all(each[0] < theirs[0] and each[1] < theirs[1] for each in ours)
            met = met and opening <= MOST_SECONDS_TO_OPEN
    plain, html = (large / small for small, large in zip(*seconds, strict=True))
    print(f"\nTen times the events take {plain:.1f} times as long, and {html:.1f} with `--html`.")
    return 0 if met and max(plain, html) <= 12 else 1


if __name__ == "__main__":
    sys.exit(main())
