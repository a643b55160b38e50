#!/usr/bin/env python3
"""Run kintsu_speed with PyTorch's allocator among the contenders.

The PyTorch plug-in is compiled first, against the PyTorch that this Python would import.
Other arguments, such as --sections, go to kintsu_speed; `kintsu_speed --help` lists them.
"""

import argparse
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent


def find_torch() -> tuple[Path, str] | None:
    """Return the folder and version of a CUDA build of PyTorch, without the slow import."""
    spec = importlib.util.find_spec("torch")
    if spec is None or not spec.submodule_search_locations:
        return None
    folder = Path(spec.submodule_search_locations[0])
    about = runpy.run_path(str(folder / "version.py"))
    return (folder, about["__version__"]) if about["cuda"] else None


def cuda_include() -> Path:
    nvcc = shutil.which("nvcc")
    default = Path(nvcc).resolve().parent.parent if nvcc else Path("/usr/local/cuda")
    return Path(os.environ.get("CUDA_HOME", default)) / "include"


def build_plugin(torch: Path, plugin: Path) -> None:
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-shared", "-fPIC"]
    command += [f"-I{ROOT / 'include'}", f"-isystem{torch / 'include'}", f"-I{cuda_include()}"]
    command += [str(HERE / "contender_torch.cpp"), "-o", str(plugin)]
    command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10_cuda", "-lc10"]
    if subprocess.run(command, check=False).returncode:
        sys.exit("The PyTorch plug-in did not compile. `--contenders kintsu,cuda` leaves it out.")


def wants_torch(contenders: str) -> bool:
    return any("torch".startswith(name[: len("torch")]) for name in contenders.split(","))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/kintsu_speed")
    parser.add_argument("--contenders", default="kintsu,torch,cuda")
    arguments, rest = parser.parse_known_args()
    if not arguments.program.is_file():
        sys.exit(f"{arguments.program} is missing: build with the CUDA toolkit, or give --program.")

    command = [str(arguments.program.resolve()), "--contenders", arguments.contenders, *rest]
    with tempfile.TemporaryDirectory() as scratch:
        if wants_torch(arguments.contenders):
            if torch := find_torch():
                folder, version = torch
                plugin = Path(scratch) / "contender_torch.so"
                build_plugin(folder, plugin)
                command += ["--torch-plugin", str(plugin), "--torch-version", version]
            else:
                print("This Python has no CUDA build of PyTorch: leaving it out.", file=sys.stderr)
        return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
