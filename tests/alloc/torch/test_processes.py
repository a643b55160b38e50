"""Children, siblings, whole programs and their exits."""

import re
import sys

import pytest
import torch
from support import MIB, PROGRAMS, block, on_kintsu, run, same_on_both, stitched

import kintsu


def double_and_answer(first, inbox, outbox):
    first.copy_(first.cpu() * 2)
    second = inbox.get()
    second.copy_(second.cpu() * 2)
    del first, second
    torch.cuda.synchronize()
    outbox.put((torch.cuda.get_allocator_backend(), torch.arange(1000.0).cuda()))
    inbox.get()


def test_tensors_are_shared_both_ways_with_a_spawned_child():
    context = torch.multiprocessing.get_context("spawn")
    pattern = (torch.arange(27 * MIB) % 101).to(torch.uint8)
    small = torch.arange(100.0).cuda()
    large, _ = stitched() if kintsu.is_installed() else (block(27), None)
    assert kintsu.stats()["stitched_blocks"] >= kintsu.is_installed()
    large.copy_(pattern)
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=double_and_answer, args=(small[10:], inbox, outbox), daemon=True)
    child.start()
    inbox.put(large)
    backend, answer = outbox.get(timeout=120)
    assert backend == torch.cuda.get_allocator_backend()
    assert answer.cpu().equal(torch.arange(1000.0))
    assert small.cpu()[9:12].tolist() == [9, 20, 22]
    assert large.cpu().equal(pattern * 2)
    del answer
    inbox.put(None)
    child.join(60)
    assert child.exitcode == 0


inherited = []


class DropsInheritedTensors(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        inherited.clear()
        return index


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_can_drop_tensors_and_leave_ours_alone():
    inherited[:] = [torch.arange(1000.0).cuda()]
    loader = torch.utils.data.DataLoader(
        DropsInheritedTensors(), batch_size=2, num_workers=2, multiprocessing_context="fork"
    )
    assert sum(batch.cuda().cpu().sum() for batch in loader) == 28
    assert inherited.pop().cpu().equal(torch.arange(1000.0))


@pytest.mark.kintsu_only
def test_a_clean_exit_with_everything_alive():
    ended = on_kintsu(PROGRAMS / "exit_alive.py", status=7)
    assert ended.stdout == "kintsu\n"
    assert re.fullmatch(r"(kintsu: .* peaked at .*, and kintsu served .*\n)?", ended.stderr)


@pytest.mark.gpu
@pytest.mark.kintsu_only
@pytest.mark.parametrize(("affinity", "waits"), [("auto", "late"), ("off", "ordered")])
def test_four_streams_give_the_same_bits_as_on_pytorchs_allocator(monkeypatch, affinity, waits):
    monkeypatch.setenv("KINTSU_CONF", f"stream_affinity={affinity}")
    assert len(set(same_on_both(PROGRAMS / "four_streams.py", waits))) == 4


@pytest.mark.gpu
@pytest.mark.kintsu_only
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ddp_and_fsdp_under_torchrun(backend, ranks):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    results = same_on_both(*torchrun, PROGRAMS / "distributed.py", backend)
    assert [line.split()[0] for line in results] == ["ddp", "fsdp", "fully_shard"]


@pytest.mark.gpu
@pytest.mark.kintsu_only
def test_two_trainer_runs_and_the_first_ones_survivors(tmp_path):
    pytest.importorskip("transformers")
    same_on_both(PROGRAMS / "two_trainers.py", tmp_path)
    survivors = (tmp_path / "survivors.txt").read_text()
    assert "survived 'first run'" in survivors
    assert "two_trainers.py" in survivors
    assert "through trainer.py" in survivors


@pytest.mark.kintsu_only
def test_the_pluggable_route():
    ended = run(sys.executable, "-m", "programs.pluggable_route", folder=PROGRAMS.parent)
    assert ended.stdout == "pluggable\n"
