"""Installing, building the adapter, and `kintsu run`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import COMMAND, PROGRAMS, on_kintsu, python, run

import kintsu
from kintsu import build

pytestmark = pytest.mark.kintsu_only

INSTALL_TWICE = """
import kintsu, torch
print(kintsu.install(), kintsu.install(), torch.cuda.get_allocator_backend())
"""


def script(path, text):
    path.write_text("#!/bin/sh\n" + text)
    path.chmod(0o755)
    return str(path)


def test_a_second_install_changes_nothing():
    assert kintsu.install()
    assert torch.cuda.get_allocator_backend() == "kintsu"


def test_after_cuda_has_started_it_says_what_to_move():
    ended = python("import kintsu, torch; torch.cuda.init(); kintsu.install()", status=1)
    assert "Move the call to the top of the program" in ended.stderr


def test_a_failed_build_warns_once_and_leaves_pytorchs_allocator(tmp_path):
    compiler = script(tmp_path / "cxx", "echo 'x.cpp:1: error: out of ideas' >&2; exit 1")
    checks = "import pytest; pytest.raises(RuntimeError, kintsu.assert_no_growth, print)"
    ended = python(INSTALL_TWICE + checks, KINTSU_CACHE=str(tmp_path), CXX=compiler)
    assert ended.stdout == "False False native\n"
    assert ended.stderr.count("NotInstalledWarning") == 1
    assert "out of ideas" in ended.stderr
    assert not list(tmp_path.glob("*.so"))


def test_another_chosen_allocator_is_named():
    ended = python(INSTALL_TWICE, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert ended.stdout == "False False cudaMallocAsync\n"
    assert "PYTORCH_CUDA_ALLOC_CONF" in ended.stderr


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("CXX", "no-such-c++", "'no-such-c++'"), ("KINTSU_CACHE", "/dev/null/x", "set KINTSU_CACHE")],
)
def test_building_ahead_says_why_it_cannot(tmp_path, variable, value, cause):
    environment = {"KINTSU_CACHE": str(tmp_path), variable: value}
    assert cause in run(sys.executable, "-m", "kintsu.build", status=1, **environment).stderr


@pytest.mark.parametrize(
    ("version", "cuda", "cause"),
    [("2.7.1", "12.6", "needs PyTorch 2.8"), ("2.9.0", None, "without")],
)
def test_an_unfit_pytorch_is_named(tmp_path, version, cuda, cause):
    (tmp_path / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    with pytest.raises(build.BuildError, match=cause):
        build.Torch.at(tmp_path)


def test_eight_ranks_build_once_and_later_need_no_compiler(tmp_path):
    compiler = script(tmp_path / "cxx", f'echo >> {tmp_path}/calls; exec c++ "$@"')
    cache = {"KINTSU_CACHE": str(tmp_path / "a cache")}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "kintsu.build"],
            env={**os.environ, **cache, "CXX": compiler},
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(8)
    ]
    (path,) = {rank.communicate()[0].strip() for rank in ranks}
    assert Path(path).is_file()
    assert (tmp_path / "calls").read_text() == "\n"
    assert python(INSTALL_TWICE, **cache, CXX="no-such-c++").stdout == "True True kintsu\n"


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
    library = tmp_path / "counting.so"
    run(os.environ.get("CC", "cc"), "-shared", "-fPIC", PROGRAMS / "counting.c", "-o", library)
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
    assert "served 1 allocation through the Python package" in ended.stderr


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
        (["no-such-program"], 127, "no-such-program"),
        (["/dev/null"], 126, "Permission denied"),
    ],
)
def test_run_names_a_mistake(arguments, status, cause):
    assert cause in run(COMMAND, "run", *arguments, status=status).stderr


def test_a_bad_option_is_named():
    with pytest.raises(ValueError, match="max_veiws"):
        kintsu.configure("max_veiws=3")
