"""Time `kintsu report` beside Python's `pickle.load` alone, on made-up snapshots of two sizes.

Exits with 1 if kintsu takes more time or memory, or over twelve times as long for ten times the
events. It needs about 6 GB of memory, and 1.1 GB in the temporary folder.
"""

import argparse
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ALLOCATIONS_A_STEP = 1000
STEPS_IN_A_GIGABYTE = 1350
LOAD = "import os, pickle, sys; pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def write_snapshot(path: Path, steps: int) -> None:
    """As in PyTorch's, frames are shared, and each event has its own list of them."""
    frames = [{"filename": f"f{i % 50}.py", "line": i + 1, "name": f"g{i}"} for i in range(2000)]
    events = []
    for step in range(steps):
        for actions in (["alloc"], ["free_requested", "free_completed"]):
            for i in range(ALLOCATIONS_A_STEP):
                common = {"addr": (1 << 46) + (i << 24), "size": 512 * (i + 1), "stream": 0}
                for action in actions:
                    own = {"time_us": (1 << 50) + step, "frames": frames[i : i + 42]}
                    events.append({"action": action, **common, **own})
    with path.open("wb") as file:
        pickle.dump({"segments": [], "device_traces": [events]}, file, protocol=4)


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kintsu", default=Path(__file__).parents[1] / "build/bin/kintsu")
    kintsu = parser.parse_args().kintsu
    print("| Snapshot, MB | `kintsu report` | `pickle.load` |\n|--:|--:|--:|")
    seconds, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "snapshot.pickle"
        for steps in (STEPS_IN_A_GIGABYTE // 10, STEPS_IN_A_GIGABYTE):
            # A child's peak memory starts from its parent's, so this process has to stay small.
            writer = multiprocessing.Process(target=write_snapshot, args=(path, steps))
            writer.start()
            writer.join()
            ours, theirs = (
                measure(kintsu, "report", path),
                measure(sys.executable, "-c", LOAD, path),
            )
            cells = [f"{each[0]:.2f} s, {each[1]:,.0f} MB" for each in (ours, theirs)]
            print(f"| {path.stat().st_size / 1e6:,.0f} | {cells[0]} | {cells[1]} |", flush=True)
            seconds.append(ours[0])
            met = met and ours[0] < theirs[0] and ours[1] < theirs[1]
    print(f"\nTen times the events take {seconds[1] / seconds[0]:.1f} times as long.")
    return 0 if met and seconds[1] <= 12 * seconds[0] else 1


if __name__ == "__main__":
    sys.exit(main())
