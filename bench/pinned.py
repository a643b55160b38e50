"""PyTorch's pinned tensors on kintsu and on PyTorch's allocator: memory held, pinning and copies.

Needs a GPU. Prints Markdown, and exits with 1 if a target is missed. Each case runs in a process of
its own. "Held" is the most that was pinned, over the most that live tensors asked for.
"""

import argparse
import json
import random
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

import torch
from kit import print_head, print_row

MIB = 1 << 20
HELD_TARGET, PINNING_GAIN, COPY_NOISE = 1.02, 4, 0.98
BUFFERS_MIB = (1538, 4200, 2454)  # 8 GiB.
BATCHES, LARGEST_BATCH_MIB = 1000, 64


class Meter:
    """Counts what is asked for, which PyTorch's statistics do not."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self._lock = threading.RLock()

    def _add(self, size: int) -> None:
        with self._lock:
            self.live += size
            self.peak = max(self.peak, self.live)

    def pinned(self, size: int) -> torch.Tensor:
        tensor = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self._add(size)
        weakref.finalize(tensor, self._add, -size)
        return tensor

    def held(self) -> float:
        stats = torch.cuda.host_memory_stats()
        return float(stats.get("reserved_bytes.peak", stats["allocated_bytes.peak"]) / self.peak)


METER = Meter()


class Batch:
    """The loader's thread pins it. Its bytes do not matter here."""

    def __init__(self, size: int) -> None:
        self.size = size

    def pin_memory(self) -> torch.Tensor:
        return METER.pinned(self.size)


def load(_: float) -> dict[str, float]:
    dice = random.Random(0)
    sizes: Any = [Batch(dice.randint(8 * MIB, LARGEST_BATCH_MIB * MIB)) for _ in range(BATCHES)]
    for batch in torch.utils.data.DataLoader(sizes, None, num_workers=4, pin_memory=True):
        batch.cuda(non_blocking=True)
        torch.cuda.synchronize()
    return {"held": METER.held()}


def pin_buffers(scale: float) -> dict[str, float]:
    began = time.perf_counter()
    buffers = [METER.pinned(int(scale * mib * MIB)) for mib in BUFFERS_MIB]
    found = {"pinning": time.perf_counter() - began, "held": METER.held()}
    host, device = buffers[0], buffers[0].cuda()
    for name, to, source in (("out", host, device), ("in", device, host)):
        for _ in range(5):
            began = time.perf_counter()
            to.copy_(source)
            found[name] = max(found.get(name, 0), host.nbytes / (time.perf_counter() - began) / 1e9)
    return found


CASES = {"loader": load, "buffers": pin_buffers}


def measure(runner: list[str], scale: float) -> list[float]:
    command = [*runner, sys.executable, __file__, "--scale", str(scale), "--case"]
    loader, buffers = (json.loads(subprocess.check_output([*command, case])) for case in CASES)
    return [loader["held"], *(buffers[name] for name in ("held", "pinning", "out", "in"))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the 8 GiB of buffers")
    parser.add_argument("--case", choices=CASES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.case:
        torch.empty(1, device="cuda")
        print(json.dumps(CASES[given.case](given.scale)))
        return 0
    ours = measure([sys.executable, "-m", "kintsu", "run"], given.scale)
    theirs = measure([], given.scale)
    print_head("", "held, loader", "held, buffers", "pinning, s", "out, GB/s", "in, GB/s")
    for name, row in (("kintsu", ours), ("PyTorch", theirs)):
        print_row([name, *(f"{each:.3f}" for each in row)])
    checks = {
        "the loader holds too much": ours[0] <= HELD_TARGET,
        "the buffers hold too much": ours[1] <= HELD_TARGET,
        "pinning is too slow": PINNING_GAIN * ours[2] <= theirs[2],
        "copies are slower": min(ours[3] / theirs[3], ours[4] / theirs[4]) >= COPY_NOISE,
    }
    misses = [text for text, holds in checks.items() if not holds]
    for miss in misses:
        print("Missed:", miss)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
