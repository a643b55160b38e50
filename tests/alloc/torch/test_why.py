"""kintsu.why: the chain has the right name, and dropping that name frees what it said."""

import functools
import gc
import sys
import threading
import types
import weakref
from pathlib import Path

import pytest
import torch
from support import MIB, block, python
from torch import nn

import kintsu


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def live_bytes():
    return sum(each.size for each in kintsu.live_blocks())


def hold_of(name, answer=None):
    (hold,) = [
        each
        for each in (answer or kintsu.why()).holds
        if [whole.partition(" ")[0] for whole in each.names] == [name]
    ]
    return hold


def texts(hold):
    return [chain.text for chain in hold.chains]


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(*(nn.Linear(512, 512, False, "cuda") for _ in range(2)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        for weight in self.model.parameters():
            self.optimizer.state[weight] = {"first": block(1), "second": block(1)}

    def evaluate(self):
        pass


class Slotted:
    __slots__ = ("kept", "unset")

    def __init__(self):
        self.kept = block(3)


def a_closure():
    batch = block(3)
    return lambda: batch


def a_cache(size):
    cached = functools.lru_cache(size)(lambda _: block(1))
    for key in "abc":
        cached(key)
    return cached


def an_exception():
    def forward():
        activation = block(3)
        raise ValueError(activation.numel())

    try:
        forward()
    except ValueError as error:
        # Without this frame, which leads to the test's.
        return error.with_traceback(error.__traceback__.tb_next)


def a_generator():
    def batches():
        batch = block(3)
        yield batch.numel()

    generator = batches()
    next(generator)
    return generator


def a_hook():
    module, outputs = nn.Sequential(nn.ReLU()), [block(1), block(2)]
    module[0].register_forward_hook(lambda *call: outputs.append(call))
    return module


def a_gradient():
    weight = torch.zeros(MIB // 4, device="cuda", requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    return {"w": weight}


def a_graph():
    weight = torch.zeros(MIB // 4, device="cuda", requires_grad=True)
    return (weight * 2).sin().sum().cpu()


def a_custom_function():
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            context.save_for_backward(block(1))
            context.mask = block(2)
            return value.clone()

    return Keep.apply(torch.ones(1, requires_grad=True))


def views():
    whole = block(3)
    return [whole[:1], whole[1:]]


METHOD = 'kept[0]["evaluate"] -> Trainer'
LEAKS = {
    "a bound method": (
        lambda: [{"evaluate": Trainer().evaluate}],
        6,
        {
            f'{METHOD}.optimizer.state[*]["first"]',
            f'{METHOD}.optimizer.state[*]["second"]',
            f"{METHOD}.model[*].weight",
        },
    ),
    "a list": (lambda: [block(1) for _ in range(9)], 9, {"kept[*]"}),
    "slots": (Slotted, 3, {"kept.kept"}),
    "a partial": (lambda: functools.partial(print, block(3)), 3, {"kept.args[0]"}),
    "a closure": (a_closure, 3, {"kept -> closure -> batch"}),
    "a cache": (lambda: a_cache(8), 3, {"kept -> cache"}),
    "an endless cache": (
        lambda: a_cache(None),
        3,
        {f'kept -> cache["{key}"]' for key in "abc"},
    ),
    "an exception": (an_exception, 3, {"kept.__traceback__ -> forward() -> activation"}),
    "a generator": (a_generator, 3, {"kept -> batches() -> batch"}),
    "a hook": (a_hook, 3, None),
    "a gradient": (a_gradient, 2, {'kept["w"]', 'kept["w"].grad'}),
    "a graph": (a_graph, 2, {"kept -> grad_fn"}),
    "a custom function": (a_custom_function, 3, {"kept -> grad_fn"}),
    "views": (views, 3, {"kept[0]"}),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_dropping_the_name_frees_the_size(kind):
    make, mib, expected = LEAKS[kind]
    if "grad_fn" in str(expected) and not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this PyTorch does not show what a node has saved")
    kept = make()
    gc.collect()
    hold = hold_of("kept")
    assert hold.size == mib * MIB
    if expected:
        assert set(texts(hold)) == expected
    else:
        (text,) = texts(hold)
        assert text.startswith("kept[0]._forward_hooks[")
        assert text.endswith("] -> closure -> outputs[*]")
    before = live_bytes()
    del kept
    if kind in ("a bound method", "a custom function"):
        gc.collect()
    assert before - live_bytes() == hold.size


def test_shared_memory_names_every_holder_and_counts_once():
    model = types.SimpleNamespace(weight=block(4), scratch=block(1))
    optimizer = [model.weight[:8], block(2)]
    answer = kintsu.why()
    here = " in test_shared_memory_names_every_holder_and_counts_once()"
    assert f"4.00 MiB is held by each of model and optimizer{here}:" in str(answer)
    assert (hold_of("model", answer).size, hold_of("optimizer", answer).size) == (MIB, 2 * MIB)
    assert "\n    4.00 MiB  model.weight\n    4.00 MiB  optimizer[0]\n" in str(answer)
    assert sum(hold.size for hold in answer.holds) == live_bytes()
    del optimizer


def test_a_cycle_is_garbage_only_once_nothing_holds_it():
    ring = [block(5)]
    ring.append(ring)
    assert hold_of("ring").size == 5 * MIB
    del ring
    (garbage,) = [each for each in kintsu.why().holds if each.is_garbage]
    assert garbage.size == 5 * MIB
    assert "5.00 MiB is garbage in reference cycles" in str(kintsu.why())
    gc.collect()
    assert not any(each.is_garbage for each in kintsu.why().holds)


def test_what_no_variable_holds_is_not_called_garbage():
    address = torch.cuda.caching_allocator_alloc(7 * MIB)
    (hold,) = kintsu.why(each for each in kintsu.live_blocks() if each.address == address).holds
    torch.cuda.caching_allocator_delete(address)
    assert (hold.names, hold.is_garbage, hold.size) == ((), False, 7 * MIB)


def test_it_sees_modules_classes_other_threads_and_frozen_objects(monkeypatch):
    library = types.ModuleType("library")
    library.Model = type("Model", (), {"cache": {1: block(1)}})
    monkeypatch.setitem(sys.modules, "library", library)
    instance = library.Model()
    ready, done = threading.Event(), threading.Event()

    def prefetch():
        batches = [block(2)]
        ready.set()
        done.wait()
        del batches

    thread = threading.Thread(target=prefetch)
    thread.start()
    ready.wait()
    gc.freeze()
    try:
        answer = kintsu.why()
    finally:
        gc.unfreeze()
        done.set()
        thread.join()
    assert texts(hold_of("library.Model", answer)) == ["library.Model.cache[1]"]
    assert hold_of("batches", answer).names == ("batches in prefetch()",)
    del instance


def test_it_runs_none_of_the_programs_code():
    calls = []

    def spy(*_, **__):
        calls.append(sys._getframe(1).f_code.co_name)
        raise AssertionError

    names = ["__repr__", "__str__", "__iter__", "__len__", "__getitem__", "__bool__", "__eq__"]
    traps = dict.fromkeys([*names, "__getattribute__", "__getattr__", "items"], spy)
    traps |= {name: property(spy) for name in ("__class__", "__dict__", "grad_fn", "grad")}
    traps["__hash__"] = object.__hash__
    meta = type("Meta", (type,), {"__getattr__": spy, "__eq__": spy, "__hash__": spy})
    mapping, sequence = (meta("Trap", (base,), dict(traps)) for base in (dict, list))
    tensor_type = type("Trap", (torch.Tensor,), traps)
    tensor_type.__torch_function__ = classmethod(spy)
    tensor = block(3)
    object.__setattr__(tensor, "__class__", tensor_type)
    kept = mapping({sequence(): sequence([tensor])})
    del tensor
    calls.clear()
    assert texts(hold_of("kept")) == ["kept[*][0]"]
    assert not calls
    del kept


def test_it_keeps_nothing_alive():
    tensor = block(1)
    watch = weakref.ref(tensor)
    answer = kintsu.why()
    del tensor
    assert watch() is None
    assert hold_of("tensor", answer).size == MIB


def test_it_keeps_nothing_alive_in_an_environment_behind_a_link(tmp_path):
    (tmp_path / "kintsu").symlink_to(Path(kintsu.__file__).parent)
    code = """
import gc, weakref, kintsu, torch
kintsu.install()
gc.disable()
def main():
    tensor = torch.empty(1, device="cuda")
    watch = weakref.ref(tensor)
    kintsu.why()
    del tensor
    assert watch() is None
main()
"""
    python(code, PYTHONPATH=str(tmp_path))


def test_out_of_time_it_says_so_and_claims_nothing():
    kept = [block(1)]
    answer = kintsu.why(seconds=1e-9)
    assert not answer.is_whole
    assert "ran out of time" in str(answer)
    assert "only" not in str(answer)
    assert sum(hold.size for hold in answer.holds) == live_bytes()
    del kept


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="more than 0"):
        kintsu.why(seconds=float("nan"))
    with pytest.raises(TypeError, match="live_blocks"):
        kintsu.why([block(1)])


class Loop:
    def __init__(self, keep):
        self.model = nn.Sequential(nn.Linear(8, 8, False, "cuda"), nn.Linear(8, 8, False, "cuda"))
        self.keep, self.total, self.losses = keep, 0.0, []

    def step(self):
        loss = self.model(torch.ones(4, 8, device="cuda")).sin().sum()
        loss.backward()
        self.keep(self, loss)


def add_up(loop, loss):
    loop.total += loss


def test_a_sum_of_losses_keeps_every_steps_graph():
    loop = Loop(add_up)
    for _ in range(150):
        loop.step()
    assert "loop.total -> grad_fn -> 150 steps of autograd's graph" in str(kintsu.why())


def test_a_growing_graph_fails_the_test_for_growth():
    loop = Loop(add_up)
    with pytest.raises(AssertionError, match=r"^The host's memory grew.*\n  loop.total -> grad_fn"):
        kintsu.assert_no_growth(loop.step)
    loop = Loop(lambda loop, loss: loop.losses.append(loss))
    with pytest.raises(AssertionError, match=r"(?s)40 B  loop.losses\[\*\].*grad_fn -> 12 steps"):
        kintsu.assert_no_growth(loop.step)


@pytest.mark.parametrize(
    "keep",
    [
        lambda loop, loss: add_up(loop, loss.detach()),
        lambda loop, loss: setattr(loop, "total", loss),
        lambda loop, loss: setattr(loop, "losses", [*loop.losses[-1:], loss]),
    ],
)
def test_a_graph_that_does_not_grow_passes(keep):
    loop = Loop(keep)
    kintsu.assert_no_growth(loop.step)


def test_a_generation_says_who_holds_its_survivors():
    kept = {"old": block(8)}
    with kintsu.generation() as step:
        kept["new"] = block(1)
    assert str(step).endswith('1.00 MiB  kept["new"]')


PROGRAM = """
import sys, torch, kintsu
if {switch}:
    kintsu.install()
results = [torch.empty(64 << 20, dtype=torch.uint8, device="cuda")]
def step():
    batch = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    torch.empty(1 << 50, device="cuda")
"""


def test_it_works_on_pytorchs_allocator():
    printed = python(PROGRAM.format(switch=False) + "print(kintsu.why())").stdout
    assert printed == "64.00 MiB is held only by results:\n   64.00 MiB  results[0]\n"


def test_an_uncaught_lack_of_memory_names_the_holders_and_a_caught_one_does_not():
    ending = "try: step()\nexcept RuntimeError: pass\nstep()"
    error, holders = python(PROGRAM.format(switch=True) + ending, status=1).stderr.split(
        "kintsu: who holds the memory:\n"
    )
    assert "CUDA out of memory" in error
    assert holders.splitlines() == [
        "64.00 MiB is held only by results:",
        "   64.00 MiB  results[0]",
        "32.00 MiB is held only by batch in step().",
    ]
