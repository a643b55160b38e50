"""Replay the recorded traces through one of PyTorch's allocators, and print a JSON line for each.

memory.py runs this once for each allocator, because PyTorch chooses one when it starts.
"""

import argparse
import json
import lzma
import os
from collections import defaultdict

SETTINGS = {
    "native": "backend:native",
    "expandable": "backend:native,expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


def allocator_in_use() -> str:
    import torch

    probe = torch.empty(1, device="cuda")
    name = torch.cuda.get_allocator_backend()
    if name == "native" and torch.cuda.memory_snapshot()[0]["is_expandable"]:
        name = "expandable"
    del probe
    return name


def play(path: str) -> None:
    import torch

    streams: dict[str, torch.cuda.Stream] = defaultdict(torch.cuda.Stream)
    device, current, live = torch.device("cuda"), None, {}
    with lzma.open(path, "rt") as lines:
        for line in lines:
            match line.split():
                case ["a", block, size, stream]:
                    if stream != current:
                        torch.cuda.set_stream(streams[stream])
                        current = stream
                    live[block] = torch.empty(int(size), dtype=torch.uint8, device=device)
                case ["f", block]:
                    del live[block]
                case ["g"]:
                    torch.cuda.synchronize()
                case _:
                    raise ValueError(f"{path}: cannot read the line {line!r}")


def measure(path: str) -> dict[str, object]:
    import torch

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if left := torch.cuda.memory_reserved():
        raise RuntimeError(f"{left} bytes are still reserved before {path}")
    finished = True
    try:
        play(path)
    except torch.cuda.OutOfMemoryError:
        finished = False
    return {"trace": path, "finished": finished, "peak_reserved": torch.cuda.max_memory_reserved()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocator", choices=SETTINGS)
    parser.add_argument("traces", nargs="+")
    args = parser.parse_args()
    # Read when torch is imported, which is why the imports above wait until they are needed.
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[args.allocator]
    if (in_use := allocator_in_use()) != args.allocator:
        raise RuntimeError(f"asked for {args.allocator}, but PyTorch chose {in_use}")
    for path in args.traces:
        print(json.dumps(measure(path)), flush=True)


if __name__ == "__main__":
    main()
