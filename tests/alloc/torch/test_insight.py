"""Survivors, growth, statistics and memory by module."""

import gc
import json
import random
import threading

import pytest
import torch
from support import MIB, block, cap, keep_busy, next_line, python
from torch import nn

import kintsu

pytestmark = pytest.mark.kintsu_only


def test_a_generation_names_what_only_the_autograd_graph_holds():
    weight = torch.zeros(MIB, device="cuda", requires_grad=True)
    with kintsu.generation("step") as step:
        block(30)
        where = next_line()
        hidden = weight.exp()
        address = hidden.data_ptr()
        loss = hidden.sum()
        del hidden
    later = block(1)
    assert [each.address for each in step.survivors] == [address, loss.data_ptr()]
    assert (step.survivors[0].size, step.survivors[0].where) == (4 * MIB, where)
    assert step.survivors[0].stack[0].function == where.split()[-1]
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cuda]
    assert address not in {tensor.data_ptr() for tensor in tensors}
    assert f"survived 'step':\n  4.00 MiB in 1 block from {where}" in str(step)
    del loss, later, tensors
    assert (len(step.survivors), step.alive()) == (2, [])


def test_generations_nest_and_see_other_threads():
    kept = []
    with kintsu.generation("outer") as outer:
        kept.append(block(1))
        with kintsu.generation("inner") as inner:
            thread = threading.Thread(target=lambda: kept.append(block(2)))
            thread.start()
            thread.join()
    assert [each.size for each in outer.survivors] == [MIB, 2 * MIB]
    assert inner.survivors == outer.survivors[1:]


def test_a_line_in_a_library_is_named_behind_the_users():
    source = "import torch\ndef größe():\n    return torch.empty(5, device='cuda')"
    library = {}
    exec(compile(source, "/x/site-packages/模型/🙂.py", "exec"), library)
    with kintsu.generation() as scope:
        where = next_line()
        kept = library["größe"]()
    assert scope.survivors[0].address == kept.data_ptr()
    assert scope.survivors[0].where == f"{where}, through 🙂.py:3 in größe (模型)"


def test_code_that_reuses_an_address_gets_its_own_line():
    for line in range(1, 30):
        found = {"torch": torch}
        with kintsu.generation() as scope:
            exec("\n" * (line - 1) + "x = torch.empty(5, device='cuda')", found)
        assert scope.survivors[0].where == f"<string>:{line} in <module>"


def test_one_small_tensor_a_step_is_growth_and_varying_shapes_are_not():
    random.seed(0)
    held, history = {}, []

    def steady():
        held["outputs"] = block(random.uniform(1, 50))
        held.setdefault("workspace", block(3))

    def leaky():
        steady()
        history.append(torch.empty((), device="cuda"))

    kintsu.assert_no_growth(steady)
    with pytest.raises(
        AssertionError, match=r"grew by 40 B in 10 steps.*\n.*\+10 blocks .* leaky\n"
    ):
        kintsu.assert_no_growth(leaky)
    kintsu.assert_no_growth(leaky, steps=5, tolerance=20)


def test_one_tensor_that_keeps_getting_longer_is_growth():
    held = [block(0)]

    def step():
        held[0] = block(held[0].numel() / MIB + 1)

    with pytest.raises(AssertionError, match=r"grew by 5.00 MiB in 5 steps"):
        kintsu.assert_no_growth(step, steps=5, warmup=0)


def train(steps, losses=None):
    weight = torch.zeros(1000, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9, foreach=False)
    for _ in range(steps):
        loss = (weight * 2).sin().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if losses is not None:
            losses.append(loss)


def test_the_optimizer_marks_the_steps():
    before = kintsu.stats()["steps"]
    with kintsu.assert_no_growth():
        train(7)
    assert kintsu.stats()["steps"] == before + 7
    losses = []
    with pytest.raises(AssertionError, match="in train"), kintsu.assert_no_growth():
        train(7, losses)
    steps = {each.address: each.step for each in kintsu.live_blocks()}
    assert [steps[loss.data_ptr()] - before for loss in losses] == list(range(7, 14))


def test_too_few_steps_do_not_pass():
    with pytest.raises(AssertionError, match="but saw 1"), kintsu.assert_no_growth():
        train(3)


def test_stats_are_flat_and_add_up():
    kept = [block(5.3), block(0.001)]
    found = kintsu.stats("cuda:0")
    assert json.loads(json.dumps(found)) == found
    assert {type(value) for value in found.values()} == {int, float}
    lines = ("requested", "rounding", "pooled", "pending", "idle", "split")
    assert sum(found[line + "_bytes"] for line in lines) == found["reserved_bytes"]
    assert found["reserved_bytes"] == torch.cuda.memory_reserved()
    assert found["live_blocks"] == len(kintsu.live_blocks()) >= len(kept)
    assert found["device_total_bytes"] == torch.cuda.mem_get_info()[1]
    with pytest.raises(ValueError, match="not a CUDA device"):
        kintsu.stats("cpu")


def test_fragmentation_counts_pinned_pages_and_not_the_cache():
    def split_mib():
        found = kintsu.stats()
        return found["fragmentation"] * found["reserved_bytes"] / MIB

    base = split_mib()
    keep_busy(block(200))
    assert split_mib() == pytest.approx(base, abs=2)
    row = [block(0.5) for _ in range(200)]
    del row[::2]
    assert split_mib() == pytest.approx(base + 50, abs=4)


def test_stats_do_not_start_cuda():
    code = """
import os, sys, kintsu
print(kintsu.stats()["reserved_bytes"], kintsu.summary(), "torch" in sys.modules, flush=True)
if not os.fork():
    kintsu.configure("max_views=1")  # This fails in the child of a process that has started it.
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""
    assert python(code).stdout == "0 kintsu holds no memory on device 0. False\n"


def test_the_summary_names_the_largest_holder():
    where = next_line()
    kept = torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    assert (
        f"Largest holders:\n  {kept.nbytes / MIB:.2f} MiB in 1 block from {where}"
        in kintsu.summary()
    )


class Hoard(torch.autograd.Function):
    @staticmethod
    def forward(context, x, saved_mib, backward_mib):
        context.save_for_backward(block(saved_mib))
        context.backward_mib = backward_mib
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        block(context.backward_mib)
        return gradient, None, None


class Layer(nn.Module):
    def __init__(self, scratch=0, saved=0, backward=0):
        super().__init__()
        self.sizes = scratch, saved, backward
        self.register_buffer("table", block(2))

    def forward(self, x):
        block(self.sizes[0])
        return Hoard.apply(x, *self.sizes[1:])


def by_module(watch):
    return {row.name: [round(size / MIB) for size in row[2:]] for row in watch.rows()}


def test_memory_by_module_in_both_passes():
    inner = nn.Sequential(Layer(saved=20), Layer(backward=90))
    model = nn.Sequential(Layer(scratch=50, saved=10), inner)
    x = torch.zeros(4, device="cuda", requires_grad=True)
    with kintsu.watch_modules(model) as watch:
        result = model(x)
        assert by_module(watch)["1"] == [4, 20, 20, 0]
        other = block(5)
        result.sum().backward()
    del other
    assert by_module(watch) == {
        "(everything)": [6, 5, 125, 125],
        "": [6, 0, 120, 120],
        "0": [2, 0, 50, 10],
        "1": [4, 0, 110, 110],
        "1.0": [2, 0, 20, 20],
        "1.1": [2, 0, 90, 90],
    }
    assert "\n    1.1 (Layer) " in str(watch)
    assert not model._forward_hooks


def test_the_table_can_be_read_after_running_out():
    model = nn.Sequential(Layer(saved=60), Layer(saved=500))
    with cap(100), pytest.raises(torch.OutOfMemoryError), kintsu.watch_modules(model) as watch:
        model(torch.zeros(4, device="cuda", requires_grad=True))
    assert by_module(watch)["0"] == [2, 60, 60, 60]
    with kintsu.watch_modules(model), pytest.raises(RuntimeError, match="already"):
        kintsu.watch_modules(model).__enter__()


@pytest.mark.gpu
def test_cupy_and_pytorch_share_one_heap():
    cupy = pytest.importorskip("cupy")
    kintsu.install_cupy()
    try:
        stream = cupy.cuda.Stream(non_blocking=True)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            block(400)  # Its memory is kept for this stream, whichever library asks next.
        reserved = torch.cuda.memory_reserved()
        with kintsu.generation() as scope, stream:
            where = next_line()
            array = cupy.arange(30 * MIB)
            assert int(array.sum()) == 30 * MIB * (30 * MIB - 1) // 2
        assert [(each.size, each.where) for each in scope.survivors] == [(240 * MIB, where)]
        assert torch.cuda.memory_reserved() <= reserved + 2 * MIB
        assert torch.from_dlpack(array)[12345].item() == 12345
        del array
        assert not scope.alive()
        assert cupy.empty(0).size == 0
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=" = requested "):
            cupy.empty(1 << 40)
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
