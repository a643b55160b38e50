"""Run the tests of the installed wheel's prebuilt libraries on other PyTorch releases.

Run it with a Python that has the wheel, pytest and PyTorch's own dependencies. It always uses the
simulated driver. No kernel runs there, so stand-ins take the place of NVIDIA's libraries, which are
gigabytes for each release. There is no compiler, so only a prebuilt library can pass.
"""

import argparse
import os
import re
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import releases
from releases import ROOT

from kintsu import build

# The adapter's tests, and those of spilling that read PyTorch's and Python's objects in each way.
TESTS = (
    "test_history.py",
    "test_memory.py",
    "test_pinned.py",
    "test_pools.py",
    "test_saved.py::test_saved_tensors_go_to_the_host_and_are_back_in_time",
    "test_saved.py::test_what_the_program_holds_keeps_its_address",
    "test_saved.py::test_a_function_gets_back_the_very_parameter_that_it_saved",
    "test_saved.py::test_a_function_that_may_have_kept_an_address_finds_it_valid",
)
# These are large, and the tests load none of them.
UNUSED = ("torch/test/", "torch/bin/test", "torch/bin/protoc", "torch/lib/libtorch_cuda_linalg")
# All but the runtime and the driver, which the simulator provides.
NVIDIAS_LIBRARIES = re.compile(r"lib(cu(?!dart|da\.)|nv|nccl)")
NVIDIAS_FUNCTIONS = re.compile(r" U (_*(?:cuFile|cu(?!da[A-Z]|[A-Z])|nv|nccl)\w+)")
# The profiler prints it.
CUPTIS_ERROR_TEXT = 'int cuptiGetResultString(int e, char **text) { *text = "no GPU"; return 0; }'


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def make_stand_ins(libraries: Path, folder: Path) -> list[Path]:
    """Each function that PyTorch takes from one of NVIDIA's libraries fails, as without a GPU."""
    needed: set[str] = set()
    versions: dict[str, str] = {}
    functions: set[str] = set()
    for library in libraries.glob("*.so"):
        head = output_of("objdump", "--private-headers", library)
        needed |= set(re.findall(r"NEEDED +(\S+)", head))
        versions |= re.findall(r"required from (\S+):\n.* (\S+)", head)
        undefined = output_of("nm", "--dynamic", "--undefined-only", library)
        functions |= set(NVIDIAS_FUNCTIONS.findall(undefined))
    source, script = folder / "stand_in.c", folder / "stand_in.map"
    failing = [
        f"int {name}(void) {{ return 1; }}\n" for name in functions - {"cuptiGetResultString"}
    ]
    source.write_text("".join(failing) + CUPTIS_ERROR_TEXT)
    output_of("cc", "-c", "-fPIC", source, "-o", source.with_suffix(".o"))
    names = sorted(filter(NVIDIAS_LIBRARIES.match, needed))
    for name in names:
        script.write_text(f"{versions.get(name, '')} {{ global: *; }};")
        flags = f"-Wl,-soname,{name},--version-script={script}"
        output_of("cc", "-shared", flags, source.with_suffix(".o"), "-o", folder / name)
    return [folder / name for name in names]


def make_simulator(cuda_version: str, build_folder: Path, folder: Path) -> Path:
    """The runtime's structs change with CUDA's releases. Gives the real runtime's folder."""
    package = "nvidia-cuda-runtime" + ("-cu12" if cuda_version.startswith("12.") else "")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "install"]
    pip += ["--root-user-action=ignore", "--no-deps", "--target", str(folder / "runtime")]
    output_of(*pip, f"{package}=={cuda_version}.*")
    (header,) = (folder / "runtime").rglob("cuda_runtime_api.h")
    command = ["cc", "-O1", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-Wl,-soname,{build.SONAME}"]
    command += [f"-I{ROOT}/alloc", f"-I{ROOT}/include", f"-isystem{header.parent}"]
    command += [f"-idirafter{build.cuda_headers()}", f"{ROOT}/tests/alloc/torch/sim_runtime.c"]
    archives = [build_folder / f"libkintsu_{name}.a" for name in ("sim", "static")]
    whole = ["-Wl,--whole-archive", *archives, "-Wl,--no-whole-archive"]
    output_of(*command, *whole, "-o", folder / build.SONAME)
    return header.parents[1] / "lib"


def check(version: str, build_folder: Path, arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=releases.DEPS) as name:
        folder = Path(name)
        releases.unpack(version, folder, lambda file: not file.startswith(UNUSED))
        stand_ins = make_stand_ins(folder / "torch/lib", folder)
        cuda_version = runpy.run_path(str(folder / "torch/version.py"))["cuda"]
        runtime = make_simulator(cuda_version, build_folder, folder)
        environment = os.environ | {
            "PYTHONPATH": name,
            # PyTorch would otherwise load those of another release from this Python's packages.
            "LD_PRELOAD": ":".join(map(str, [folder / build.SONAME, *stand_ins])),
            "LD_LIBRARY_PATH": f"{folder}:{runtime}:{build_folder}/sim-cuda",
            "KINTSU_CACHE": str(folder / "cache"),
            "CXX": "false",
            "PYTHONDONTWRITEBYTECODE": "",
            "KINTSU_TEST_TORCH": version,
        }
        command = [sys.executable, "-m", "pytest", "--quiet", "-rfE", "--basetemp", f"{name}/tests"]
        command += ["-W", "error:kintsu cannot move:RuntimeWarning"]
        command += arguments or [f"tests/alloc/torch/{each}" for each in TESTS]
        ended = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )
    print(f"PyTorch {version}:\n{ended.stdout}{ended.stderr}", flush=True)
    return ended.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build with the tests")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--torch",
        nargs="+",
        choices=("all", *releases.RELEASES),
        metavar="VERSION",
        default=(releases.OLDEST, releases.NEWEST),
        help="or `all`",
    )
    asked, for_pytest = parser.parse_known_args()
    versions = releases.RELEASES if "all" in asked.torch else asked.torch
    with ThreadPoolExecutor(asked.jobs) as pool:
        passed = list(
            pool.map(lambda each: check(each, asked.build.resolve(), for_pytest), versions)
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
