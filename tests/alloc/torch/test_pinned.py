"""PyTorch's pinned tensors, from kintsu's pinned heap."""

import gc

import pytest
import torch
from support import COMMAND, MIB, block, keep_busy, run

import kintsu

pytestmark = pytest.mark.kintsu_only


def pinned(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, pin_memory=True)


def held():
    stats = kintsu.stats()
    return stats["host_requested_bytes"] / MIB, stats["host_reserved_bytes"] / MIB


@pytest.fixture(autouse=True)
def nothing_is_left():
    torch._C._host_emptyCache()
    yield
    gc.collect()
    torch._C._host_emptyCache()
    assert held() == (0, 0)


def test_a_size_is_exact_and_is_in_every_account(tmp_path):
    torch.cuda.reset_peak_host_memory_stats()
    with kintsu.record(tmp_path / "run"):
        tensor = pinned(33)
        block(1)
    assert tensor.is_pinned()
    assert held() == (33, 33)
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] == 33 * MIB
    assert "33.00 MiB of live blocks in 33.00 MiB" in kintsu.summary()
    said = run(COMMAND, "report", tmp_path / "run", LD_PRELOAD="").stdout
    assert "at the end 33.00 MiB in 33.00 MiB" in said


@pytest.mark.parametrize("start", [0, 4096])
def test_a_tensor_is_not_reused_while_its_copy_runs(start):
    source = pinned(4).fill_(7)
    address = source.data_ptr()
    target = block(4)[start:]
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(target)
        target.copy_(source[start:], non_blocking=True)
    del source
    other = pinned(4).fill_(9)
    assert other.data_ptr() != address
    torch.cuda.synchronize()
    assert target.cpu().eq(7).all()
    assert pinned(4).data_ptr() == address


def test_a_capture_gets_pytorchs_own_memory_and_outlasts_a_free():
    earlier = pinned(4)
    block(4).copy_(earlier, non_blocking=True)
    warm = pinned(1 / 1024)
    kintsu.configure("pinned_heap=off")
    pinned(1)  # An older PyTorch cannot pin during a capture, so this fills its cache.
    kintsu.configure("pinned_heap=on")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del earlier
        inside = pinned(1)
        block(1).copy_(inside, non_blocking=True)
        assert held()[0] * MIB == warm.nbytes
    graph.replay()


def test_forked_workers_read_a_pinned_dataset_and_their_batches_are_pinned():
    data = torch.arange(4096.0).view(64, 64).pin_memory()
    loader = torch.utils.data.DataLoader(
        data, batch_size=8, num_workers=1, pin_memory=True, multiprocessing_context="fork"
    )
    batches = list(loader)
    assert all(each.is_pinned() for each in batches)
    assert torch.cat(batches).equal(data)
    assert held()[0] * MIB == 2 * data.nbytes
