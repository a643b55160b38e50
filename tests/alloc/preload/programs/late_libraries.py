"""Fills 1.3 times the free memory with tensors, and only then starts cuBLAS, cuDNN and NCCL."""

import torch
from torch import distributed

PIECE = 1 << 26  # Words.

count = int(1.3 * torch.cuda.mem_get_info()[0]) // (4 * PIECE) + 1
tensors = [torch.full((PIECE,), index, dtype=torch.int32, device="cuda") for index in range(count)]
matrix = torch.ones(1024, 1024, device="cuda")
assert (matrix @ matrix).eq(1024).all()
images = torch.ones(8, 16, 64, 64, device="cuda")
assert torch.backends.cudnn.is_acceptable(images)
assert torch.conv2d(images, torch.ones(4, 16, 3, 3, device="cuda")).eq(16 * 9).all()
distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
gathered = torch.empty_like(tensors[-1])
distributed.all_gather_into_tensor(gathered, tensors[-1])
assert gathered.equal(tensors[-1])
distributed.destroy_process_group()
for index, tensor in enumerate(tensors):
    assert tensor.min() == tensor.max() == index
print("right")
