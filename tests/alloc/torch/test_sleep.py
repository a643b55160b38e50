"""kintsu.region, sleep and wake under PyTorch."""

import json
import subprocess
import sys
import threading

import pytest
import torch
from support import (
    COMMAND,
    MIB,
    PROGRAMS,
    block,
    cap,
    keep_busy,
    on_kintsu,
    run,
    simulator,
    stitched,
)
from torch import nn

import kintsu

pytestmark = pytest.mark.kintsu_only


@pytest.fixture(autouse=True)
def all_awake():
    yield
    kintsu.wake()
    torch.cuda.empty_cache()
    assert kintsu.stats()["backup_bytes"] == 0


def scramble(tensor):
    contents = torch.randint(256, tensor.shape, dtype=torch.uint8)
    tensor.copy_(contents)
    return contents


def test_tensors_come_back_whole_and_do_not_count_meanwhile():
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with kintsu.region("weights"):
        large, row = stitched()
        tensors = [large, block(0.01), *row]
    contents = [scramble(each) for each in tensors]
    awake, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    keep_busy(large)
    kintsu.sleep("weights")
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
    assert sum(each["total_size"] for each in torch.cuda.memory_snapshot()) == before[1]
    assert torch.cuda.mem_get_info()[0] >= free + 57 * MIB
    assert kintsu.stats()["asleep_bytes"] == sum(each.nbytes for each in tensors)
    assert "Asleep, and not on the device: 57.01 MiB" in kintsu.summary()
    assert large.data_ptr() not in {each.address for each in kintsu.live_blocks()}
    kintsu.wake("weights")
    assert torch.cuda.memory_allocated() == awake
    assert all(each.cpu().equal(wanted) for each, wanted in zip(tensors, contents, strict=True))


def test_deleting_a_sleeping_tensor_keeps_pytorchs_statistics_right():
    before = torch.cuda.memory_allocated()
    with kintsu.region("weights"):
        tensors = [block(4), block(6)]
    kintsu.sleep("weights")
    del tensors[0]
    kintsu.wake("weights")
    assert torch.cuda.memory_allocated() == before + 6 * MIB
    del tensors
    assert torch.cuda.memory_allocated() == before


def test_a_graph_replays_after_a_wake_without_contents():
    graph = torch.cuda.CUDAGraph()
    with kintsu.region("engine"), torch.cuda.graph(graph):
        output = block(8).zero_()
        keep_busy(output)
    kintsu.sleep("engine", keep=False)
    assert kintsu.stats()["asleep_bytes"] == 8 * MIB, "the generator's state has no tag"
    kintsu.wake("engine")
    scramble(output)
    graph.replay()
    assert simulator or not output.cpu().any()


def test_gradients_get_the_tag_and_workspaces_and_other_threads_do_not():
    torch._C._cuda_clearCublasWorkspaces()
    other = []
    with kintsu.region("trainer"):
        model = nn.Linear(512, 512, False, "cuda")
        model(torch.ones(8, 512, device="cuda")).sum().backward()
        thread = threading.Thread(target=lambda: other.append(block(2)))
        thread.start()
        thread.join()
        with kintsu.region(None):
            other.append(block(2))
    kintsu.sleep("trainer")
    assert kintsu.stats()["asleep_bytes"] == 2 * model.weight.nbytes
    nn.functional.linear(torch.ones(8, 8, device="cuda"), torch.ones(8, 8, device="cuda"))
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_the_workspace_of_a_product_with_a_bias_gets_no_tag():
    torch._C._cuda_clearCublasWorkspaces()
    with kintsu.region("engine"), torch.no_grad():
        model = nn.Linear(512, 512, device="cuda")
        model(torch.ones(8, 512, device="cuda"))
    kintsu.sleep("engine")
    assert kintsu.stats()["asleep_bytes"] == model.weight.nbytes + model.bias.nbytes


def test_a_wake_without_room_is_an_out_of_memory_error_that_can_be_mended():
    with kintsu.region("weights"):
        weights = block(40)
    contents = scramble(weights)
    kintsu.sleep("weights")
    with cap(60):
        other = block(40)
        with pytest.raises(torch.OutOfMemoryError, match="cannot wake"):
            kintsu.wake("weights")
        with pytest.raises(torch.OutOfMemoryError, match=r"asleep, and not on the device: 40\.00"):
            block(40)
        del other
        kintsu.wake("weights")
    assert weights.cpu().equal(contents)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="'wieghts' has never been set"):
        kintsu.sleep("wieghts")
    with pytest.raises(TypeError, match="a tag is a str"):
        kintsu.wake(True)
    with pytest.raises(ValueError, match="from 1 to 255 bytes"), kintsu.region(""):
        pass
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="being captured"):
            kintsu.sleep()
        block(1).zero_()


@pytest.mark.parametrize("leaks", [False, True])
def test_the_report_follows_blocks_through_their_sleeps(tmp_path, leaks):
    words = [COMMAND, "run", "--record", tmp_path / "run", sys.executable]
    words += [PROGRAMS / "take_turns.py", *["leak"] * leaks]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        shown = run(COMMAND, "top", job.pid, LD_PRELOAD="").stdout
        job.communicate(b"\n")
    asleep = f"{26 if leaks else 6}.00 MiB"
    assert f"{asleep} is asleep" in shown
    assert f"{asleep} at the end" in run(COMMAND, "report", tmp_path / "run", LD_PRELOAD="").stdout
    found = json.loads(run(COMMAND, "report", "--json", tmp_path / "run", LD_PRELOAD="").stdout)
    sizes = {each["kind"]: each["bytes"] for each in found["findings"]}
    assert sizes.pop("peak") < 100 * MIB
    assert sizes == ({"leak": 20 * MIB} if leaks else {})


def test_torch_memory_saver_is_served_with_stitching():
    pytest.importorskip("torch_memory_saver")
    on_kintsu(PROGRAMS / "memory_saver.py", KINTSU_CONF="thrash_percent=0")
