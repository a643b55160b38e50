"""Print where kintsu's adapter for this Python's PyTorch is, and first compile it if need be.

The wheel holds adapters for PyTorch's releases. For any other PyTorch, `kintsu.install()` compiles
one on first use. Run `python -m kintsu.build` ahead, in a container image for instance, and no
compiler is needed later. It needs no GPU. KINTSU_CACHE names the folder, CXX the compiler and
CUDA_HOME the toolkit.
"""

import argparse
import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ._library import PACKAGE, SONAME, folders_of
from ._variants import Variants, names_in

OLDEST_MINOR = 8
SOURCES = PACKAGE / "adapter"
PREBUILT = PACKAGE / "prebuilt"
INTERFACE = "c10/cuda/CUDACachingAllocator.h"


class BuildError(Exception):
    """The adapter cannot be built. The message says why."""


@dataclass(frozen=True)
class Torch:
    """An installed PyTorch, as far as it can be known without the slow import."""

    folder: Path
    version: str
    commit: str
    minor: int

    @classmethod
    def at(cls, folder: Path) -> "Torch":
        about = runpy.run_path(str(folder / "version.py"))
        version = about["__version__"]
        major, minor = map(int, re.findall(r"\d+", version)[:2])
        if not about["cuda"]:
            raise BuildError(f"PyTorch {version} was built without CUDA")
        if major != 2 or minor < OLDEST_MINOR:
            raise BuildError(f"kintsu needs PyTorch 2.{OLDEST_MINOR} or a later 2.x, not {version}")
        return cls(folder, version, about["git_version"], minor)

    @classmethod
    def installed(cls) -> "Torch":
        folders = folders_of("torch")
        if not folders:
            raise BuildError("PyTorch is not installed for this Python")
        return cls.at(folders[0])

    @property
    def include(self) -> Path:
        return self.folder / "include"

    @property
    def is_release(self) -> bool:
        """Nightly and self-built ones have more in their versions, and unknown compiler flags."""
        return bool(re.fullmatch(r"\d+\.\d+\.\d+(\+cu\d+)?", self.version))


@dataclass(frozen=True)
class Part:
    """A library that is compiled for one PyTorch."""

    name: str
    source: str
    libraries: tuple[str, ...]
    reads_autograd: bool = False


ADAPTER = Part("adapter", "adapter.cpp", ("torch_cpu", "c10_cuda", "c10"))
SPILL = Part("spill", "spill/spill.cpp", ("torch_python", "torch_cpu", "c10_cuda", "c10"), True)


def cuda_headers() -> Path:
    """The few declarations that the adapter uses are the same in every toolkit."""
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1]]
    folders = [Path(home) / "include" for home in homes if home]
    folders += [each for wheel in folders_of("nvidia") for each in sorted(wheel.glob("*/include"))]
    folders += [wheel / "backends/nvidia/include" for wheel in folders_of("triton")]
    folders += [Path("/usr/local/cuda/include"), Path("/usr/include")]
    for folder in folders:
        needed = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h")
        if all((folder / header).is_file() for header in needed):
            return folder
    raise BuildError("CUDA's headers are missing: set CUDA_HOME, or `pip install triton`")


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen and not shutil.which(chosen[0]):
        raise BuildError(f"the compiler {chosen[0]!r}, which CXX names, does not exist")
    found = chosen or [name for name in ("g++", "c++", "clang++") if shutil.which(name)][:1]
    if not found:
        raise BuildError("there is no C++ compiler: install g++, or set CXX")
    return found


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise BuildError(f"Python's headers are not in {folder}: install python3-dev")
    return folder


def _saved_members(torch: Torch) -> str:
    """Where each of PyTorch's own autograd nodes keeps its saved tensors, for spill/graph.hpp."""
    header = (torch.include / "torch/csrc/autograd/generated/Functions.h").read_text()
    return "".join(
        f"SAVED_MEMBER({node}, {member})\n"
        for node, body in re.findall(r"^struct TORCH_API (\w+) :(.*?)^};", header, re.M | re.S)
        for member in re.findall(r"^  (?:std::vector<)?SavedVariable>? (\w+);", body, re.M)
    )


def compile_flags(torch: Torch) -> list[str]:
    return [
        "-std=c++20" if torch.minor >= 12 else "-std=c++17",
        f"-DKINTSU_TORCH_MINOR={torch.minor}",
        f"-I{PACKAGE / 'include'}",
        f"-I{SOURCES}",
        f"-isystem{torch.include}",
        f"-idirafter{cuda_headers()}",
    ]


def part_flags(torch: Torch, part: Part, scratch: Path) -> list[str]:
    """What the part needs beyond its sources is written into `scratch`."""
    flags = compile_flags(torch)
    if part.reads_autograd:
        (scratch / "saved_members.inc").write_text(_saved_members(torch))
        flags += [f"-I{scratch}", f"-isystem{_python_headers()}"]
        flags += [f"-isystem{torch.include / 'torch/csrc/api/include'}"]
    return flags


def _compile(torch: Torch, part: Part, output: Path, *extra_flags: str) -> list[str]:
    """Gives PyTorch's headers that the compiler read. The folder of `output` serves as scratch."""
    command = [*_compiler(), "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
    command += [*extra_flags, *part_flags(torch, part, output.parent), "-H"]
    command += [str(SOURCES / part.source), "-o", str(output)]
    # All of these are loaded before the part is, so it needs no search path.
    command += [str(PACKAGE / "lib" / SONAME), f"-L{torch.folder / 'lib'}"]
    command += [f"-l{library}" for library in part.libraries]
    ended = subprocess.run(command, capture_output=True, check=False)
    said = os.fsdecode(ended.stderr)
    if ended.returncode:
        # -H names each header, and at the end those that have no include guard.
        lines = [line for line in said.splitlines() if not re.fullmatch(r"(\.+ )?/[^:]*", line)]
        errors = [line for line in lines if "error" in line][:3] or lines[-3:]
        raise BuildError(
            f"its {part.source} does not compile against PyTorch {torch.version} "
            f"({command[0]} exited with {ended.returncode})\n" + "\n".join(errors)
        )
    headers = names_in(torch.include, re.findall(r"^\.+ (.+)", said, re.M))
    # With no list, the library would suit every PyTorch.
    if not any(header.startswith("c10/cuda/") for header in headers):
        raise BuildError(f"{command[0]} does not list the headers that it reads (-H): set CXX")
    return headers


def add_variant(variants: Variants, torch: Torch, part: Part, *extra_flags: str) -> Path:
    with tempfile.TemporaryDirectory(dir=variants.folder) as scratch:
        output = Path(scratch) / "part.so"
        headers = _compile(torch, part, output, *extra_flags)
        return variants.add(output, torch.include, headers)


def _cache() -> Path:
    if chosen := os.environ.get("KINTSU_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kintsu"


def variants_in(folder: Path, torch: Torch, part: Part, *circumstances: object) -> Variants:
    """The compiler is no part of the name, since there may be none by the time of the lookup."""
    digest = hashlib.sha256(repr(circumstances).encode())
    sources = {*SOURCES.glob("*.*"), *(SOURCES / part.source).parent.glob("*.*")}
    for source in [*sorted(sources), PACKAGE / "include/kintsu/kintsu.h"]:
        digest.update(source.read_bytes())
    name = f"{part.name}-torch2.{torch.minor}-{platform.machine()}"
    return Variants(folder, f"{name}-{digest.hexdigest()[:16]}")


def _build_once(cached: Variants, torch: Torch, part: Part) -> Path:
    cached.folder.mkdir(parents=True, exist_ok=True)
    with (cached.folder / f"{cached.stem}.lock").open("a") as lock:
        # The lock only saves work, and dies with its holder. The rename in `Variants.add` is what
        # keeps ranks safe, on file systems without locks too.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        return cached.find(torch.include) or add_variant(cached, torch, part)


def _from_cache(torch: Torch, part: Part) -> Path:
    python = sysconfig.get_config_var("SOABI") if part.reads_autograd else ""
    circumstances = torch.version, torch.commit, platform.libc_ver(), python
    try:
        cached = variants_in(_cache(), torch, part, *circumstances)
        return cached.find(torch.include) or _build_once(cached, torch, part)
    except (OSError, RuntimeError) as error:
        raise BuildError(f"its cache cannot be written ({error}): set KINTSU_CACHE") from error


def _prebuilt(torch: Torch, part: Part) -> Path | str:
    """The library, or why there is none."""
    variants = variants_in(PREBUILT, torch, part)
    if not torch.is_release:
        return "that is a nightly or self-built one"
    if not variants.libraries():
        return "this installation of kintsu has none for it"
    # A wheel has that module for each Python whose objects its libraries can read.
    if part.reads_autograd and not importlib.util.find_spec("kintsu._frames"):
        return "the prebuilt one is not for this Python"
    return (
        variants.find(torch.include)
        or "its headers are not those that the prebuilt one was compiled against"
    )


def library(part: Part) -> Path:
    """The part for the installed PyTorch: prebuilt, or from the cache, or else compiled now."""
    torch = Torch.installed()
    if not (torch.include / INTERFACE).is_file():
        raise BuildError(
            f"PyTorch's headers are not in {torch.include}, and only they show which {part.name} "
            "library is safe to load: install PyTorch again"
        )
    prebuilt = _prebuilt(torch, part)
    if isinstance(prebuilt, Path):
        return prebuilt
    try:
        return _from_cache(torch, part)
    except BuildError as error:
        raise BuildError(
            f"the {part.name} library must be compiled for PyTorch {torch.version}, since "
            f"{prebuilt}, but {error}"
        ) from error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kintsu.build", description=__doc__)
    parser.add_argument("--spill", action="store_true", help="also compile what spilling needs")
    parts = (ADAPTER, SPILL) if parser.parse_args().spill else (ADAPTER,)
    try:
        for part in parts:
            print(library(part))
    except BuildError as error:
        sys.exit(f"kintsu: {error}")


if __name__ == "__main__":
    main()
