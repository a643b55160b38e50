"""Keeps 3 MiB in each of six steps, and prints the allocator's name."""

import torch

kept = []
for _ in range(6):
    scratch = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
    kept.append(torch.empty(3 << 20, dtype=torch.uint8, device="cuda"))
    del scratch
print("allocator:", torch.cuda.get_allocator_backend())
