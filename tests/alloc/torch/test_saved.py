"""Moving the tensors that autograd has saved to the host and back, under the option `spill`.

Each layer of these passes saves a tensor that is filled with the layer's number. The simulator runs
no kernels, so the bytes come from copies. It reports any copy that races with the layers' work.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    COMMAND,
    MIB,
    PROGRAMS,
    block,
    cap,
    keep_busy,
    next_line,
    on_kintsu,
    run,
    simulator,
)
from torch.utils.checkpoint import checkpoint

import kintsu

pytestmark = pytest.mark.kintsu_only

LAYERS = 12
LAYER_MIB = 8
ROOM_MIB = 66  # For eight tensors.
FLOATS = LAYER_MIB * MIB // 4

lookers = []


@pytest.fixture(autouse=True)
def forget_lookers(spill):
    yield
    lookers.clear()


@contextlib.contextmanager
def exact_cap(mib):
    """The room is the same whatever workspaces and small tensors earlier tests have left."""
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    small_page = block(1 / 1024)
    with cap(mib - 2):
        yield
    del small_page


def on_host():
    return {b.address for b in kintsu.live_blocks() if b.spilled}


def work_on(tensor):
    if simulator:
        keep_busy(tensor.detach())


def number_in(tensor):
    """Does not wait on the simulator, which would hide a race."""
    if simulator:
        held = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
        values = torch.frombuffer(held, dtype=torch.float32)
    else:
        values = tensor.detach()
    assert values.min() == values.max()
    return int(values.min())


def fill(tensor, number):
    tensor.data.copy_(torch.full(tensor.shape, float(number)), non_blocking=True)
    work_on(tensor)


def clear(tensor):
    if not simulator:
        return tensor.zero_()
    words = tensor.data_ptr(), 0, tensor.nbytes, torch.cuda.current_stream().cuda_stream
    return simulator.cudaMemsetAsync(*map(ctypes.c_uint64, words))


def numbered(number):
    tensor = torch.empty(FLOATS, device="cuda")
    fill(tensor, number)
    return tensor


class Log:
    """`seen` has each layer's number as its backward found it, and `late` those on the host."""

    def __init__(self):
        self.seen, self.late = [], []

    def look_at(self, tensor):
        work_on(tensor)
        self.seen.append(number_in(tensor))
        if tensor.untyped_storage().data_ptr() in on_host():
            self.late.append(self.seen[-1])


class Pass:
    """The graph refers only to the log, since the collector cannot see a cycle through it."""

    def __init__(self, layer=None, count=LAYERS):
        self.log, self.count = Log(), count
        self.seen = self.log.seen
        self.x = self.loss = torch.ones(1, device="cuda", requires_grad=True)
        for number in range(count):
            self.loss = (layer or python_layer)(self.log, self.loss, number)

    def finish(self, in_time=True, **keywords):
        self.seen.clear()
        self.loss.backward(**keywords)
        assert self.seen == list(range(self.count))[::-1]
        assert not (in_time and self.log.late)


class Saving(torch.autograd.Function):
    """The context has only a number, since anything more might hide an address."""

    @staticmethod
    def forward(context, x, tensor, look_at):
        context.save_for_backward(tensor)
        context.looker = len(lookers)
        lookers.append(look_at)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        lookers[context.looker](*context.saved_tensors)
        return gradient.clone(), None, None


def python_layer(log, x, number):
    return Saving.apply(x, numbered(number), log.look_at)


def look_after(log, y, name):
    def look(*_):
        log.look_at(getattr(torch._C._current_autograd_node(), name))

    y.grad_fn.register_hook(look)
    return y


def input_layer(log, x, number):
    return look_after(log, x * numbered(number), "_saved_other")[:1].clone()


def view_layer(log, x, number):
    whole = x + numbered(0)
    fill(whole, number)
    return look_after(log, whole.view(2, -1).sin(), "_saved_self")[0, :1].clone()


def output_layer(log, x, number):
    """Two nodes save this tensor, one of them as its own result."""
    result = x.expand(FLOATS).exp()
    fill(result, number)
    return look_after(log, result, "_saved_result").cos()[:1].clone()


@pytest.mark.parametrize("layer", [python_layer, input_layer, view_layer, output_layer])
def test_saved_tensors_go_to_the_host_and_are_back_in_time(layer):
    with cap(ROOM_MIB):
        for _ in range(4):
            this = Pass(layer)
            assert len(on_host()) >= 4
            this.finish()
            assert kintsu.stats()["spilled_bytes"] == 0


def test_the_oldest_go_and_just_enough_of_them():
    with cap(ROOM_MIB):
        this = Pass()
        node, away = this.loss.grad_fn, []
        while hasattr(node, "saved_tensors"):
            if node.saved_tensors[0].data_ptr() in on_host():
                away.append(number_in(node.saved_tensors[0]))
            node = node.next_functions[0][0]
        assert away == [3, 2, 1, 0]
        this.finish()


def test_a_job_that_fits_pins_nothing():
    before = kintsu.stats()["spills"]
    with cap(LAYERS * LAYER_MIB + 3):
        for _ in range(5):
            Pass().finish()
    assert kintsu.stats()["spills"] == before


def test_a_move_changes_neither_pytorchs_statistics_nor_the_line():
    def layer(log, x, number):
        lines.add(next_line())
        tensor = torch.empty(FLOATS, device="cuda")
        fill(tensor, number)
        return Saving.apply(x, tensor, log.look_at)

    lines = set()
    Pass(layer).finish()
    unlimited = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(stacks="python")
    with cap(ROOM_MIB):
        for _ in range(3):
            Pass(layer).finish()
        assert torch.cuda.max_memory_allocated() == unlimited
        this = Pass(layer)
        spilled = kintsu.summary().partition("Spilled")[2]
        assert f"32.00 MiB in 4 blocks from {lines.pop()}" in spilled
        blocks = [b for segment in torch.cuda.memory_snapshot() for b in segment["blocks"]]
        moved = [b["frames"][0]["name"] for b in blocks if b["address"] in on_host()]
        assert moved == ["layer"] * 4
        this.finish()


def test_a_recording_counts_each_tensor_once(tmp_path):
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    with cap(ROOM_MIB), kintsu.record(tmp_path / "run"):
        for _ in range(4):
            Pass().finish()
    (device,) = json.loads(run(COMMAND, "report", "--json", tmp_path / "run").stdout)["devices"]
    assert (device["peak_requested"] - before) // MIB == LAYERS * LAYER_MIB


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor,
        lambda tensor: tensor[5:],
        lambda tensor: tensor.detach(),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: torch.utils.dlpack.to_dlpack(tensor),
    ],
    ids=["itself", "view", "alias", "storage", "dlpack"],
)
def test_what_the_program_holds_keeps_its_address(hold):
    def layer(log, x, number):
        tensor = numbered(number)
        if number < 2:
            held[tensor.data_ptr()] = hold(tensor)
        return Saving.apply(x, tensor, look_at)

    def look_at(tensor):
        addresses.append(tensor.data_ptr())

    held, addresses = {}, []
    with cap(ROOM_MIB):
        this = Pass(layer)
        assert len(on_host()) == 4
        this.loss.backward()
    assert addresses[:-3:-1] == list(held)


def warm_up():
    for _ in range(3):
        Pass().finish()


@pytest.mark.simulated
def test_steps_that_repeat_copy_early_and_a_lone_spike_is_forgotten():
    def copied_by(count):
        before = simulator.sim_runtime_moved_bytes(True)
        this = Pass(count=count)
        copied = (simulator.sim_runtime_moved_bytes(True) - before) // (LAYER_MIB * MIB)
        this.finish()
        return copied

    with exact_cap(ROOM_MIB):
        assert [copied_by(count) for count in (7, 7, 12, 7, 7)] == [0, 0, 4, 0, 0]
        waited = kintsu.stats()["spill_wait_seconds"]
        warm_up()
        assert kintsu.stats()["spill_wait_seconds"] > waited + 1
        assert [copied_by(count) for count in (7, 12)] == [4, 4]


@pytest.mark.simulated
def test_the_last_bytes_to_go_early_come_from_a_small_tensor():
    def copied_mib():
        before = simulator.sim_runtime_moved_bytes(True)
        loss = torch.ones(1, device="cuda", requires_grad=True)
        for mib in (16, 16, 2, 2, 2, 16, 16, 16, 16):
            loss = Saving.apply(loss, torch.empty(mib * MIB // 4, device="cuda"), work_on)
        loss.backward()
        return (simulator.sim_runtime_moved_bytes(True) - before) // MIB

    with exact_cap(86):
        assert [copied_mib() for _ in range(5)] == [32, 32, 18, 18, 18]


@pytest.mark.parametrize("unseen", [False, True], ids=["operator", "raw kernel"])
@pytest.mark.simulated
@pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this PyTorch hides what is saved"
)
def test_a_copy_is_thrown_away_if_the_tensor_changes(unseen):
    def layer(log, x, number):
        y = python_layer(log, x, 99 if number == 0 else number)
        nodes.append(y.grad_fn)
        if number == 6:
            torch.cuda.synchronize()
            tensor = nodes[0].saved_tensors[0]
            if unseen:
                ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
                torch.autograd.graph.increment_version(tensor)
            else:
                fill(tensor, 0)
        return y

    nodes = []
    with cap(ROOM_MIB):
        warm_up()
        this = Pass(layer)
        assert number_in(nodes[0]._raw_saved_tensors[0].data) == 0
        del this


def test_pytorch_still_finds_a_change_in_place():
    def layer(log, x, number):
        nodes.append((y := input_layer(log, x, number)).grad_fn)
        return y

    nodes = []
    with cap(ROOM_MIB):
        this = Pass(layer)
        saved = nodes[0].next_functions[0][0].next_functions[0][0]._saved_other
        assert saved.data_ptr() in on_host()
        saved.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            this.loss.backward()


def test_a_function_gets_back_the_very_parameter_that_it_saved():
    weight = torch.nn.Parameter(numbered(0))
    got = []
    with cap(ROOM_MIB):
        this = Pass()
        Saving.apply(this.loss, weight, got.append).backward()
    assert got[0] is weight


def test_a_kept_graph_runs_again():
    with cap(ROOM_MIB):
        this = Pass(input_layer)
        for _ in range(3):
            this.finish(retain_graph=True)
        this.finish()


def test_double_backward():
    with cap(ROOM_MIB + 16):
        this = Pass(view_layer)
        (gradient,) = torch.autograd.grad(this.loss, this.x, create_graph=True)
        assert this.seen == list(range(LAYERS))[::-1]
        this.seen.clear()
        gradient.backward()
        assert sorted(this.seen) == list(range(LAYERS - 1))


def test_the_programs_own_hooks_and_torch_func_work():
    def layer(log, x, number):
        mine = torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda box: box[0])
        with mine if number < 3 else contextlib.nullcontext():
            y = python_layer(log, x, number)
        assert torch.func.grad(lambda t: t.sin().squeeze())(x.detach()).shape == (1,)
        return y

    with cap(ROOM_MIB):
        Pass(layer).finish()


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_inputs_of_checkpoints_move(reentrant):
    def layer(log, x, number):
        def region(x, tensor):
            return Saving.apply(x, tensor, log.look_at)

        return checkpoint(
            region, x, numbered(number), use_reentrant=reentrant, preserve_rng_state=False
        )

    with cap(ROOM_MIB):
        this = Pass(layer)
        assert len(on_host()) == 4
        this.finish()


def test_what_a_threads_very_first_node_saves_is_back_in_time():
    with ThreadPoolExecutor() as threads:
        threads.submit(test_the_inputs_of_checkpoints_move, reentrant=False).result()


def test_a_compiled_regions_tensors_move():
    region = torch.compile(lambda x: x.sin().cos(), backend="aot_eager", fullgraph=True)
    x = torch.empty(FLOATS, device="cuda", requires_grad=True)
    with cap(ROOM_MIB):
        y = x
        for _ in range(LAYERS):
            y = region(y)
        assert on_host()
        assert y.data_ptr() not in on_host()
        y.backward(y.detach())


@pytest.mark.parametrize("where", range(0, 2 * LAYERS, 3))
def test_an_interrupt_in_mid_step_leaves_nothing_behind(where):
    def tick():
        if next(ticks) == where:
            raise KeyboardInterrupt

    def layer(log, x, number):
        tick()
        return Saving.apply(x, numbered(number), lambda _: tick())

    ticks = itertools.count()
    with cap(ROOM_MIB):
        warm_up()
        with pytest.raises(KeyboardInterrupt):
            Pass(layer).loss.backward()
        Pass().finish(in_time=False)


@pytest.mark.simulated
def test_the_host_may_refuse_any_page():
    refused = 0
    for nth in itertools.count(1):
        simulator.sim_runtime_refuse_host_pages_from(nth)
        try:
            with cap(ROOM_MIB):
                Pass().finish(in_time=False)
            break
        except torch.OutOfMemoryError as error:
            refused += "on the host: " in str(error)
        finally:
            simulator.sim_runtime_refuse_host_pages_from(0)
        torch.cuda.empty_cache()
        assert kintsu.stats()["pinned_bytes"] == 0
    assert refused == nth - 1 >= 4


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("by_operator", [False, True])
@pytest.mark.simulated
def test_a_move_follows_unrecorded_work_on_another_stream(external, by_operator):
    side = torch.cuda.Stream()
    if external:
        side = torch.cuda.ExternalStream(side.cuda_stream)

    def layer(log, x, number):
        tensor = numbered(number)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            if by_operator:
                tensor.add_(0)
                block(2)
            keep_busy(tensor)
        return Saving.apply(x, tensor, log.look_at)

    with cap(ROOM_MIB):
        this = Pass(layer)
        assert len(on_host()) >= 4
        torch.cuda.current_stream().wait_stream(side)
        this.finish()


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.simulated
def test_another_stream_that_unpacks_a_tensor_follows_its_move(known):
    def layer(log, x, number):
        nodes.append((y := python_layer(log, x, number)).grad_fn)
        if number == 1:
            torch.cuda.synchronize()
        if known:
            with torch.cuda.stream(side):
                x.detach().add_(0)
        return y

    nodes = []
    side = torch.cuda.Stream()
    with cap(ROOM_MIB):
        this = Pass(layer)
        with torch.cuda.stream(side):
            work_on(nodes[0].saved_tensors[0])
        torch.cuda.synchronize()
        this.finish()


def test_what_a_graph_may_name_stays_where_it_is():
    def layer(log, x, number):
        tensor = numbered(number)
        if number == 5:
            with torch.cuda.graph(graph):
                clear(tensor)
            fill(tensor, 99)
        return Saving.apply(x, tensor, log.look_at)

    graph = torch.cuda.CUDAGraph()
    with cap(ROOM_MIB + 4):
        warm_up()
        this = Pass(layer, 2 * LAYERS)
        graph.replay()
        this.loss.backward()
    assert this.seen[::-1] == [0 if number == 5 else number for number in range(2 * LAYERS)]


def test_a_spike_inside_a_capture_is_a_clear_error():
    with cap(ROOM_MIB):
        warm_up()
        this = Pass()
        refused = pytest.raises(torch.OutOfMemoryError, match="for a CUDA graph or a pool")
        with refused, torch.cuda.graph(torch.cuda.CUDAGraph()):
            block(ROOM_MIB)
        this.finish(in_time=False)


def test_threads_train_side_by_side():
    def train():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                Pass(input_layer).finish(in_time=False)
        finished.append(True)

    finished = []
    threads = [threading.Thread(target=train) for _ in range(3)]
    with cap(2 * ROOM_MIB):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(finished) == 3


@pytest.mark.parametrize(
    ("passes", "room_mib", "on_the_host"), [(4, 140, 0), (4, 108, 4), (1, 108, 0)]
)
def test_an_optimizers_state_yields_to_the_passes_of_a_step(passes, room_mib, on_the_host):
    weights = [torch.nn.Parameter(numbered(0)) for _ in range(4)]
    for weight in weights:
        weight.grad = numbered(0)
    optimizer = torch.optim.AdamW(weights, fused=True)
    with cap(room_mib):
        for _ in range(2):
            for _ in range(passes):
                Pass(count=9).finish()
            optimizer.step()
    state = [t.data_ptr() for each in optimizer.state.values() for t in each.values()]
    assert len(on_host()) == len(on_host() & set(state)) == on_the_host


def test_a_pause_in_the_training_does_not_bring_the_state_back():
    weights = [torch.nn.Parameter(numbered(0)) for _ in range(4)]
    for weight in weights:
        weight.grad = numbered(0)
    optimizer = torch.optim.AdamW(weights, fused=True)
    with cap(108):
        for _ in range(2):
            Pass(count=9).finish()
            Pass(count=9).finish()
            optimizer.step()
        before = on_host()
        for _ in range(40_000):
            torch.empty(1, device="cuda")
        assert on_host() == before != set()


def test_a_workspace_that_is_tried_once_does_not_push_the_state_out():
    weights = [torch.nn.Parameter(numbered(0)) for _ in range(4)]
    for weight in weights:
        weight.grad = numbered(0)
    with cap(200):
        Pass(
            lambda _, x, number: Saving.apply(x, numbered(number), lambda _: block(170)), 3
        ).loss.backward()
        optimizer = torch.optim.AdamW(weights, fused=True)
        optimizer.step()
    assert not on_host()


@pytest.mark.parametrize("carrier", ["number", "list", "object", "table"])
def test_a_function_that_may_have_kept_an_address_finds_it_valid(carrier):
    class Addressing(torch.autograd.Function):
        @staticmethod
        def forward(context, x, tensor):
            address = tensor.data_ptr()
            table = torch.tensor([address]) if carrier == "table" else None
            context.save_for_backward(tensor, table)
            context.kept = {"number": address, "list": [address], "object": lambda: address}.get(
                carrier
            )
            addresses.append(address)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            assert context.saved_tensors[0].data_ptr() == addresses.pop()
            return gradient, None

    addresses = []
    with cap(ROOM_MIB):
        Pass(lambda _, x, number: Addressing.apply(x, numbered(number))).loss.backward()
    assert not addresses


def test_a_second_backward_is_still_pytorchs_error():
    with cap(ROOM_MIB):
        this = Pass(input_layer)
        this.finish()
        with pytest.raises(RuntimeError, match="through the graph a second time"):
            this.loss.backward()


def test_a_tensor_that_becomes_copy_on_write_stays():
    def layer(log, x, number):
        tensor = numbered(number)
        y = Saving.apply(x, tensor, log.look_at)
        if number == 5:
            y = y.clone()
            tensor._lazy_clone()
        return y

    with cap(ROOM_MIB):
        Pass(layer, 20).finish()


@pytest.mark.simulated
def test_tensors_move_again_after_a_capture_has_failed():
    code = """import contextlib, torch, kintsu
from test_saved import *
kintsu.configure("spill=on")
with cap(ROOM_MIB):
    with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.default_stream())
    Pass().finish()
"""
    on_kintsu("-c", code, folder=PROGRAMS.parent)


def test_another_thread_may_drop_a_graph_at_any_moment():
    def drop():
        while graphs.get() is not None:
            pass

    graphs = queue.Queue(1)
    dropper = threading.Thread(target=drop)
    dropper.start()
    x = torch.empty(FLOATS // 4, device="cuda", requires_grad=True)
    with cap(ROOM_MIB):
        for _ in range(60):
            graphs.put(functools.reduce(lambda y, _: y.view(-1).sin(), range(60), x))
        graphs.put(None)
        dropper.join()
    assert kintsu.stats()["spilled_bytes"] == 0
