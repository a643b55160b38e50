"""From a leaking loop to the report: the headline, the size, and the variable to delete."""

import copy
import gc
import json
import subprocess
import sys
import threading

import pytest
import torch
from programs import leak_kinds
from support import COMMAND, MIB, PROGRAMS, on_kintsu, run
from torch import nn

import kintsu

pytestmark = pytest.mark.kintsu_only


def report(*arguments):
    found = json.loads(run(COMMAND, "report", "--json", *arguments, LD_PRELOAD="").stdout)
    kinds = {each["kind"]: each for each in found["findings"]}
    return kinds, found["devices"][0]["holders"] or ""


@pytest.fixture
def record(tmp_path):
    """Gives the findings, the variables, and the bytes that dropping the loop's list freed."""

    def record_loop(name):
        kept = []
        with kintsu.record(tmp_path / name):
            getattr(leak_kinds, name)(kept)
        before = torch.cuda.memory_allocated()
        del kept
        gc.collect()
        return *report(tmp_path / name), before - torch.cuda.memory_allocated()

    leak_kinds.Run().train(2)  # For cuBLAS's workspaces.
    gc.collect()
    gc.disable()
    yield record_loop
    gc.enable()


@pytest.mark.parametrize(
    ("name", "chain"),
    [
        ("outputs_in_a_list", "keep[*]"),
        ("outputs_in_a_dict", "keep[0]"),
        ("a_forward_hook", "-> closure -> seen[*]"),
        ("closures", "keep[*] -> closure -> kept"),
        ("a_cache", "mask_for -> cache[*]"),
        ("exceptions", "keep[*].__traceback__ -> check() -> scaled"),
        ("cycles", "garbage in reference cycles"),
        ("a_loss_that_gets_no_backward_pass", "keep[*] -> grad_fn"),
        ("one_tensor_that_grows", "keep[0]"),
        ("a_kept_run", 'keep[0]["evaluate"] -> Run.optimizer.state[*]["exp_avg"]'),
        ("three_kept_runs", 'keep[*]["evaluate"] -> Run.optimizer.state[*]["exp_avg"]'),
    ],
)
def test_a_leak_has_its_size_and_its_chain(record, name, chain):
    kinds, holders, freed = record(name)
    assert kinds["leak"]["bytes"] == pytest.approx(freed, rel=0.05)
    assert chain in holders


def test_runs_are_counted_as_runs(record):
    assert record("three_kept_runs")[0]["leak"]["leaking_steps"] == 3


def test_a_sum_of_losses_is_growth_on_the_host(record):
    kinds, holders, _ = record("a_sum_of_losses")
    assert set(kinds) == {"host-growth", "peak"}
    assert "keep[0] -> grad_fn -> 127 steps" in holders


def test_the_hosts_growth_has_its_rate(record):
    kinds, *_ = record("results_on_the_host")
    assert kinds["host-growth"]["bytes_per_step"] == pytest.approx(MIB, rel=0.05)


def test_growth_on_the_host_that_new_shapes_may_explain_is_no_all_clear(record, tmp_path):
    name = "results_on_the_host_with_new_shapes"
    assert set(record(name)[0]) == {"peak"}
    words = [COMMAND, "report", "--fail-on", "host-growth", tmp_path / name]
    assert "more of the host's memory in each step" in run(*words, status=2, LD_PRELOAD="").stdout


def test_a_search_spares_a_thread_that_is_building_a_tuple():
    ready, searched, built = threading.Event(), threading.Event(), []

    def items():
        yield [torch.empty(1, device="cuda")]
        ready.set()
        searched.wait()

    def finish_the_tuple(tensors):
        searched.set()
        thread.join()
        return tensors

    thread = threading.Thread(target=lambda: built.append(tuple(items())))
    thread.start()
    ready.wait()
    kintsu._frames.referrers([], gc.get_objects, torch.Tensor, finish_the_tuple, 60)
    assert len(built[0]) == 1


def test_a_search_that_fails_does_not_stop_the_job(record, monkeypatch, capfd):
    monkeypatch.setattr(kintsu._why.lookout, "search", None)
    kinds, holders, _ = record("outputs_in_a_list")
    assert "leak" in kinds
    assert not holders
    assert capfd.readouterr().err.count("will not name the variables") == 1


def test_a_recurrent_model_passes_assert_no_growth():
    with kintsu.assert_no_growth():
        leak_kinds.a_recurrent_model(None)


@pytest.mark.parametrize(
    "name",
    [
        "one_run",
        "runs_that_are_dropped",
        "a_window_of_outputs",
        "a_recurrent_model",
    ],
)
def test_a_healthy_loop_has_no_finding(record, name):
    assert set(record(name)[0]) == {"peak"}


def test_the_variables_are_still_named_in_the_next_file(record):
    kintsu.configure("record_limit=64KiB")
    try:
        assert "garbage in reference cycles" in record("cycles")[1]
    finally:
        kintsu.configure("record_limit=0")


LOOP = f"""
import sys
sys.path.insert(0, {str(PROGRAMS)!r})
import leak_kinds
history = []
leak_kinds.outputs_in_a_list(history)
"""


def test_a_snapshot_of_pytorchs_allocator_names_the_variable(tmp_path):
    run(COMMAND, "record", "-o", tmp_path / "m.pickle", sys.executable, "-c", LOOP)
    kinds, holders = report(tmp_path / "m.pickle")
    assert kinds["leak"]["bytes"] == 20 * MIB
    assert "history" in holders


def test_a_hanging_job_gives_its_trend_and_its_verdict():
    words = [COMMAND, "run", sys.executable, "-c", LOOP + "print(flush=True); input()"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        said = run(COMMAND, "top", job.pid, LD_PRELOAD="").stdout
        kinds, _ = report(job.pid)
        job.communicate(b"\n")
    assert "after 40 steps" in said
    assert "+512.00 KiB  " + leak_kinds.__file__ in said
    assert kinds["leak"]["bytes"] == 20 * MIB


def test_a_running_jobs_checks_pass_only_what_they_can_see():
    code = LOOP.replace("outputs_in_a_list", "a_pool_with_replacement")
    code += "history.append(leak_kinds.torch.empty(1 << 28, device='cuda').shape)\n"
    words = [COMMAND, "run", sys.executable, "-c", code + "print(flush=True); input()"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        for *check, status in (
            ("--fail-on", "leak", 0),
            ("--fail-on", "host-growth", 2),
            ("--max-peak", "2GiB", 0),
            ("--max-peak", "1GiB", 1),
        ):
            run(COMMAND, "report", *check, job.pid, status=status, LD_PRELOAD="")
        job.communicate(b"\n")


LIBRARY = """
import torch
from torch import nn
class Part(nn.Module):
    def __init__(self, mib):
        super().__init__()
        self.mib = mib
    def forward(self):
        return torch.empty(self.mib << 20, dtype=torch.uint8, device="cuda")
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = Part(3), Part(1)
    def forward(self):
        return [part() for part in (self.up, self.down)]
class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)
    def forward(self):
        return [layer() for layer in self.layers[:]]
"""


def test_a_librarys_blocks_are_added_up_by_module_over_its_layers(tmp_path):
    library = {}
    exec(compile(LIBRARY, "/x/site-packages/lm/model.py", "exec"), library)
    layer = library["Layer"]()
    model = nn.Sequential()
    model.body = library["Model"]([copy.deepcopy(layer) for _ in range(4)])
    with kintsu.record(tmp_path / "run"), kintsu.generation() as scope:
        kept = [model.body() for _ in range(2)]
    rows = [("body.layers.*.up", 24 * MIB), ("body.layers.*.down", 8 * MIB)]
    holders = kintsu.holders(scope.survivors)
    assert [(each.where.rpartition(" (lm, ")[2][:-1], each.size) for each in holders] == rows
    assert {frame.file for frame in scope.survivors[0].stack}.isdisjoint({"<nn.Module>"})
    sites = report(tmp_path / "run")[0]["peak"]["sites"]
    assert [(each["module"], each["bytes"]) for each in sites if each["module"]] == rows
    del kept


def test_noting_paths_keeps_no_module_alive_and_breaks_no_compiled_graph():
    entries = kintsu._module_paths._entries
    before = len(entries)
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    assert len(entries) == before + 3
    compiled = torch.compile(lambda x: model[:1](x), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 1
    torch.compiler.reset()
    other = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    before = len(entries)
    del other
    assert len(entries) == before - 3


def test_ever_new_module_names_leave_room_for_the_programs_lines():
    code = f"""{LIBRARY.replace("mib << 20", "mib")}
import kintsu
exec(compile("def call(part): return part()", "/x/site-packages/lm/call.py", "exec"))
Part.forward.__code__ = Part.forward.__code__.replace(co_filename="/x/site-packages/lm/part.py")
host = nn.Module()
for number in range(34000):
    host.add_module(f"adapter_{{number}}", Part(1))
    call(host._modules.popitem()[1])
kept = torch.empty(1, device="cuda")
print(kintsu.live_blocks()[-1].where)
"""
    assert on_kintsu("-c", code).stdout.startswith("<string>:")
