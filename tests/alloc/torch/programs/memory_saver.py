"""Uses torch_memory_saver as SGLang does, and knows nothing of kintsu but its statistics."""

import torch
from torch_memory_saver import torch_memory_saver as saver

import kintsu

MIB = 1 << 20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def on_device():
    return kintsu.stats()["requested_bytes"] // MIB


contents = torch.randint(256, (27 * MIB,), dtype=torch.uint8)
with saver.region(tag="weights", enable_cpu_backup=True):
    row = [block(10) for _ in range(6)]
    del row[::2]
    weights = contents.cuda()
    with saver.disable():
        outside = block(2)
assert kintsu.stats()["stitched_blocks"] == 1
with saver.region(tag="kv_cache"):
    cache = block(16)
graph = torch.cuda.CUDAGraph()
with saver.cuda_graph(graph, tag="graphs"):
    output = block(4).zero_()
assert on_device() == 57 + 2 + 16 + 4

saver.pause("kv_cache")
saver.pause("a tag without memory")
assert (on_device(), kintsu.stats()["backup_bytes"]) == (63, 0)
assert saver.get_cpu_backup(weights) is None
saver.pause()
assert on_device() == 2
assert saver.get_cpu_backup(weights).equal(contents)
assert saver.get_cpu_backup(weights[5:9], zero_copy=True).equal(contents[5:9])
saver.resume("weights")
assert on_device() == 59
assert weights.cpu().equal(contents)
saver.resume()
graph.replay()
assert (on_device(), kintsu.stats()["backup_bytes"]) == (79, 0)
