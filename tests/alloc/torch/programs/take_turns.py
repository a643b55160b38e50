"""An engine and a trainer take turns. With the argument `leak`, the trainer keeps its outputs."""

import sys

import leak_kinds
import torch

import kintsu

history = []
with kintsu.region("engine"):
    weights = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
with kintsu.region("trainer"):
    run = leak_kinds.Run()
for _ in range(20):
    kintsu.sleep("engine")
    kintsu.wake("trainer")
    with kintsu.region("trainer"):
        history += [output.detach() for _, output in run.steps(2) if "leak" in sys.argv]
    kintsu.sleep("trainer")
    kintsu.wake("engine")
print(flush=True)
input()
