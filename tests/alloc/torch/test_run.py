"""`kintsu run` around Python."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from support import COMMAND, counting_allocator, on_kintsu, run

pytestmark = pytest.mark.kintsu_only


def test_run_needs_no_edit_and_passes_options_on():
    code = """
import torch
torch.empty(1, device="cuda")
import kintsu
print(torch.cuda.get_allocator_backend(), kintsu.stats()["limit_bytes"], kintsu.install())
"""
    ended = run(COMMAND, "run", "--limit", "64MiB", "--", sys.executable, "-c", code, PYTHONPATH="")
    assert ended.stdout == f"kintsu {64 << 20} True\n"


def test_run_puts_the_adapter_and_the_package_on_the_preload_librarys_heap():
    code = "import torch; print(torch.cuda.get_allocator_backend())"
    ended = on_kintsu("-c", code, LD_PRELOAD="", LD_DEBUG="bindings")
    assert ended.stdout == "kintsu\n"
    for name in ("observe", "set_site_source"):
        bound = re.findall(rf" to (\S+) .*`kintsu_framework_{name}'", ended.stderr)
        assert {Path(library).name for library in bound} == {"libkintsu_preload.so"}


@pytest.mark.gpu
def test_run_counts_nothing_twice_with_the_preload_library(tmp_path):
    library = counting_allocator(tmp_path)
    code = f"""
import torch
theirs = torch.cuda.memory.CUDAPluggableAllocator("{library}", "take", "give").allocator()
pool = torch.cuda.MemPool(theirs)
with torch.cuda.use_mem_pool(pool):
    pooled = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
plain = torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20)
free = torch.cuda.mem_get_info()[0]
del plain, pooled, pool
print(torch.cuda.mem_get_info()[0] - free < 512 << 20)
"""
    ended = on_kintsu("-c", code)
    assert ended.stdout == "576 576\nTrue\n"
    assert "peaked at 512.00 MiB requested" in ended.stderr
    assert "served 1 allocation (1 through the Python package)" in ended.stderr


@pytest.mark.gpu
def test_run_lets_a_library_share_a_tensor_through_cudas_handles():
    common = """
import ctypes, subprocess, sys, torch
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]
cuda, handle, address = ctypes.CDLL("libcuda.so.1"), Handle(), ctypes.c_uint64()
tensor = torch.zeros(3 << 20, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
assert torch.cuda.get_allocator_backend() == "kintsu"
"""
    receive = """
handle = Handle.from_buffer_copy(sys.stdin.buffer.read())
assert cuda.cuIpcOpenMemHandle_v2(ctypes.byref(address), handle, 1) == 0
assert cuda.cuMemsetD8_v2(address, 1, ctypes.c_size_t(3 << 20)) == 0
assert cuda.cuIpcCloseMemHandle(address) == 0
"""
    send = f"""
assert cuda.cuIpcGetMemHandle(ctypes.byref(handle), ctypes.c_uint64(tensor.data_ptr())) == 0
subprocess.run([sys.executable, "-c", {common + receive!r}], input=bytes(handle), check=True)
print(tensor.sum().item())
"""
    assert on_kintsu("-c", common + send).stdout == f"{3 << 20}\n"


GUARDED = """
try:
    import {}
except BaseException:
    pass
print("the job went on")
"""


def test_run_stops_a_job_whose_allocator_it_cannot_switch():
    other = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "PYTHONWARNINGS": "ignore"}
    ended = on_kintsu("-c", GUARDED.format("torch"), status=3, **other)
    assert ended.stdout == ""
    assert "PYTORCH_CUDA_ALLOC_CONF" in ended.stderr
    assert ended.stderr.count("the job was stopped") == 1


def test_run_stops_a_job_that_puts_another_allocator_in_kintsus_place(tmp_path):
    code = f"""
from torch.cuda import init, memory
other = memory.CUDAPluggableAllocator("{counting_allocator(tmp_path)}", "take", "give")
memory.change_current_allocator(other)
init()
"""
    assert "another allocator (pluggable)" in on_kintsu("-c", code, status=3).stderr


@pytest.mark.parametrize(
    ("name", "source", "status", "said"),
    [
        ("cupy", "", 3, "cannot switch cupy"),
        ("torch", "class version: cuda = hip = None", 0, "2.9.0 was built without CUDA"),
    ],
)
def test_run_goes_on_only_where_there_is_nothing_to_switch(tmp_path, name, source, status, said):
    (tmp_path / f"{name}.py").write_text(f"__version__ = '2.9.0'\n{source}")
    ended = on_kintsu("-c", GUARDED.format(name), status=status, PYTHONPATH=str(tmp_path))
    assert said in ended.stderr
    assert bool(ended.stdout) == (status == 0)


def test_run_refuses_a_program_for_which_the_loader_would_drop_kintsu(tmp_path):
    program = Path(shutil.copy(shutil.which("true"), tmp_path / "as-another-user"))
    run(COMMAND, "run", program.name, PATH=f"/nowhere::{tmp_path}")
    program.chmod(0o4755)
    for name in (program, program.name):
        ended = run(COMMAND, "run", name, status=2, PATH=f"/nowhere::{tmp_path}")
        assert "set-user-id" in ended.stderr
    run(COMMAND, "run", "--no-preload", program)


def test_run_leaves_other_programs_and_their_sitecustomize_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    code = "import sys, sitecustomize as s; print(s.mine, 'kintsu' in sys.modules, sys.argv[1:])"
    ended = on_kintsu("-c", code, "--limit", "a b", PYTHONPATH=str(tmp_path))
    assert ended.stdout == "True False ['--limit', 'a b']\n"
    run(COMMAND, "run", "sh", "-c", "exit 42", status=42)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "no program"),
        (["--limit"], 2, "--limit needs a value"),
        (["--limit", "lots", "true"], 2, "lots"),
        (["--option", "stich=off", "true"], 2, "stich"),
        (["--frob", "true"], 2, "unknown flag --frob"),
        ([sys.executable, "-uI", "-c", "pass"], 2, "under `python -I`"),
        (["no-such-program"], 127, "no-such-program"),
        (["/dev/null"], 126, "Permission denied"),
    ],
)
def test_run_names_a_mistake(arguments, status, cause):
    assert cause in run(COMMAND, "run", *arguments, status=status).stderr
