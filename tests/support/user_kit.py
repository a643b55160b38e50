"""Running programs as a user would, with the build's stand-ins where there is no GPU."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KINTSU_BUILD", ROOT / "build")).resolve()
HAS_GPU = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
MIB = 1 << 20

# Any of these could lead a program back to the build, or change what it does.
HIDDEN = ("KINTSU_CONF", "LD_PRELOAD", "PYTHONPATH", "DESTDIR", "MAKEFLAGS", "MAKELEVEL")


def run(*words, folder=None, status=0, **environment):
    """Gives what it printed, standard error last."""
    inherited = {name: value for name, value in os.environ.items() if name not in HIDDEN}
    ended = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env=inherited | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
        check=False,
    )
    assert ended.returncode == status, f"{words}\n{ended.stdout}{ended.stderr}"
    return ended.stdout + ended.stderr


def stand_in(folder):
    if not (BUILD / folder / "libcuda.so.1").exists():
        pytest.skip("needs a GPU, or the CUDA toolkit's headers to simulate one")
    return BUILD / folder


def driver():
    """The environment in which a program finds a CUDA driver."""
    return {} if HAS_GPU else {"LD_LIBRARY_PATH": stand_in("preload-tests/fake")}


def torch_driver():
    """The same for PyTorch. The stand-in brings a core of its own, in place of the package's."""
    if HAS_GPU:
        return {}
    folder = stand_in("sim-cuda")
    return {"LD_PRELOAD": folder / "libkintsu.so.0", "LD_LIBRARY_PATH": folder}
