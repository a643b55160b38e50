"""`kintsu run` and `kintsu record` put this folder on PYTHONPATH, so every Python runs this first.

Right after `import torch` or `import cupy`, it has kintsu installed for the one, and PyTorch
watched for the other. It costs a program that imports neither next to nothing. Any Python 3 may
get here, so the syntax is old.
"""

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(HERE)
RUNNING = "KINTSU_RUN" in os.environ
RECORDING = "KINTSU_WATCH_OUTPUT" in os.environ
STATUS_TROUBLE = 3  # As in tools/common/problem.h.


def stop(name: str, reason: object) -> None:
    """An exception would not do: programs guard their imports, and threads die alone."""
    text = "kintsu: cannot switch " + name + " in " + sys.executable + ": " + str(reason) + "\n"
    text += "kintsu: the job was stopped. To run it without kintsu, leave out `kintsu run`.\n"
    try:
        for stream in {sys.__stderr__, sys.stderr}:
            if stream:
                stream.write(text)
                stream.flush()
        sys.stdout.flush()
    finally:
        os._exit(STATUS_TROUBLE)


def switch_torch(torch: "Any") -> None:
    if not (torch.version.cuda or torch.version.hip):  # Then there is no allocator to switch.
        sys.stderr.write("kintsu: PyTorch " + torch.__version__ + " was built without CUDA\n")
        return
    from kintsu._install import switch

    obstacle = switch()
    if obstacle:
        stop("torch", obstacle)

    def check_at_cudas_start() -> None:
        backend = torch.cuda.get_allocator_backend()
        if backend != "kintsu":
            stop("torch", "the program has put another allocator (" + backend + ") in its place")

    torch.cuda._lazy_call(check_at_cudas_start)


def switch_or_stop(module: "ModuleType") -> None:
    try:
        if module.__name__ == "torch":
            switch_torch(module)
        elif module.__name__ == "torch_memory_saver":
            from kintsu._memory_saver import serve

            serve(module)
        else:
            import kintsu

            kintsu.install_cupy()
    except Exception as error:
        too_old = sys.hexversion < 0x030A0000
        stop(module.__name__, "that takes Python 3.10 or later" if too_old else error)


def start_watch() -> "Any":
    """Import kintsu._watch without kintsu, whose compiled parts may not suit this Python."""
    try:
        if sys.hexversion < 0x03080000:
            raise RuntimeError("that takes Python 3.8 or later")
        spec = importlib.util.spec_from_file_location(
            "_kintsu_watch", PACKAGE + "/_watch/__init__.py"
        )
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Watch()
    except Exception as error:
        sys.stderr.write("kintsu: " + sys.executable + " runs unrecorded: " + str(error) + "\n")
        return None


class Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if RUNNING:
            switch_or_stop(module)
        if watch and module.__name__ == "torch":
            watch.attach(module)


class Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "kintsu" and RUNNING:  # This copy, whether or not this Python has one.
            return importlib.util.spec_from_file_location(name, PACKAGE + "/__init__.py")
        if name not in ("torch", "cupy", "torch_memory_saver"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if spec.loader:
                    spec.loader = Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def run_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


watch = start_watch() if RECORDING else None
sys.meta_path.insert(0, Finder())
run_hidden_sitecustomize()
