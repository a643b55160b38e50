"""Writes a file of each format, as samples/ was written.

Usage: writers.py FOLDER
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from user_kit import BUILD, MIB, ROOT, driver, run, torch_driver

import kintsu
from kintsu import attribution

COMMAND = Path(kintsu.__file__).parent / "bin/kintsu"
SAMPLES = Path(__file__).parent / "samples"
LAYERS = {"first": 4, "second": 3}
# Small integers, which each type of a store holds exactly.
ROWS = np.float32(np.arange(12 * 7).reshape(12, 7) ** 2 % 19 - 9)

# Run under this name, so that no path gets into the files.
TRAIN = """import torch
kept = []
def step():
    scratch = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
    kept.append(torch.empty(3 << 20, dtype=torch.uint8, device="cuda"))
for _ in range(6):
    step()
"""
PYTHON = (sys.executable, "-c", f"exec(compile({TRAIN!r}, 'train.py', 'exec'))")


def run_copy(program, folder, *launcher, **environment):
    """A recording names its program, and the copy is gone afterwards, as the sample's is."""
    copy = Path(shutil.copy(BUILD / "bin" / program, folder))
    run(*launcher, copy, folder=folder, **environment)
    copy.unlink()


def c_recording(folder):
    run_copy("formats_job", folder)


def foreign_recording(folder):
    launcher = (COMMAND, "record", "-o", "foreign.kintsu")
    run_copy("leaking_app", folder, *launcher, KINTSU_CONF="record_depth=1", **driver())


def python_recording(folder):
    run(COMMAND, "run", "--record", "python.kintsu", *PYTHON, folder=folder, **torch_driver())


def snapshot(folder):
    run(COMMAND, "record", "-o", "memory.pickle", *PYTHON, folder=folder, **torch_driver())


def stores(folder):
    import torch

    for name, dtype in (("store", "float32"), ("store-bfloat16", "bfloat16")):
        with attribution.StoreWriter(folder / name, LAYERS, "sample", dtype=dtype) as writer:
            writer.append(torch.from_numpy(ROWS))


def outputs(folder):
    words = [COMMAND, "attribute", "--device", "cpu", "--train", SAMPLES / "store"]
    with tempfile.NamedTemporaryFile(suffix=".npy") as queries:
        np.save(queries.name, ROWS[:3])
        words += ["--queries", queries.name]
        more = ["--self-influence", "self.npy", "--ifvp", "ifvp.npy"]
        run(*words, "--out", "scores.npy", *more, folder=folder)
        run(*words, "--out", "top.npy", "--top", 2, "--damping", "0.1,1", folder=folder)


def score_in_chunks(folder, progress):
    """From arrays, which a checkpoint knows by their bytes. It knows a file by its inode."""
    options = {"device": "cpu", "memory": 64 * MIB, "chunk_rows": 2, "threads": 1}
    out = folder / "resumed.npy"
    layers = list(LAYERS.values())
    return attribution.score(ROWS, ROWS[:3], out, layers=layers, progress=progress, **options)


def checkpoint(folder):
    def stop(progress):
        if progress.stage == "gram" and progress.done >= 4:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        score_in_chunks(folder, stop)


def json_outputs(folder):
    def write(name, *words, inputs=SAMPLES, status=0, **environment):
        words = [COMMAND, words[0], "--json", *words[1:]]
        script = f'exec "$@" >{folder / name}.json'
        run("sh", "-c", script, "sh", *words, folder=inputs, status=status, **environment)

    known = ROOT / "tests/tools/snapshots"
    write("report", "report", "c.kintsu")
    oom = ["pinned_segments.pickle.xz", "pinned_segments.oom.txt"]
    write("report-oom", "report", *oom, inputs=known)
    write("diff", "diff", "memory.pickle", "c.kintsu")
    write("replay", "replay", "--steps", "--smallest-limit", "c.kintsu")
    model = ["--allocator", "pytorch", "--limit", "100MiB"]
    write("replay-failure", "replay", *model, "c.kintsu", status=1)
    plan = ["--dry-run", "--device", "cpu", "--memory", "64MiB", "--out", folder / "unused.npy"]
    write("plan", "attribute", *plan, "--train", "store", "--queries", "store")
    with tempfile.TemporaryDirectory() as scratch:
        process = Path(scratch, "proc/100")
        (process / "fd").mkdir(parents=True)
        (process / "stat").write_text("100 (python) S 1 5 5 0 -1 0 0 0\n")
        (process / "cmdline").write_text("python\0train.py\0")
        Path(scratch, "nvml").write_text("0 -1 9500 1 100 9000\n")
        nvml = {"FAKE_NVML": f"{scratch}/nvml", "LD_LIBRARY_PATH": BUILD / "fake-nvml"}
        write("doctor", "doctor", "--root", scratch, **nvml)


if __name__ == "__main__":
    # The last two read what is in samples/.
    for writer in (
        *(c_recording, foreign_recording, python_recording, snapshot, stores, checkpoint),
        *(outputs, json_outputs),
    ):
        writer(Path(sys.argv[1]).resolve())
