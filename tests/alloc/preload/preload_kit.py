"""Running programs with `kintsu run` and without."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["KINTSU_BUILD"]).resolve()
COMMAND = BUILD / "bin/kintsu"
PROGRAMS = BUILD / "preload-tests"
SOURCES = Path(__file__).resolve().parent / "programs"
HAS_GPU = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
RUN = (COMMAND, "run")

os.environ.pop("KINTSU_CONF", None)
if not HAS_GPU:
    os.environ["LD_LIBRARY_PATH"] = str(PROGRAMS / "fake")


def line_of(file, mark):
    lines = (SOURCES / file).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if f"@{mark} " in line + " ")
    return number


def served(ended):
    """Allocations, summed over all the processes that printed a summary."""
    return sum(map(int, re.findall(r"and kintsu served (\d+) allocation", ended.stderr)))


def leaks(ended):
    """The count at each `file:line` of the summary."""
    found = re.findall(r"^kintsu: .*?(\d+)x  \S*?([^/\s]+:\d+)", ended.stderr, re.M)
    return {site: int(count) for count, site in found}


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def execute(self, *words, status=0, data="", **environment):
        ended = subprocess.run(
            list(map(str, words)),
            input=data,
            capture_output=True,
            encoding="latin-1",
            timeout=300,
            check=False,
            cwd=self.folder,
            env=os.environ | environment,
        )
        if ended.returncode == 77:
            print(f"SKIPPED {words[-1]}: it needs two GPUs that can reach each other")
            self.skipTest("too few GPUs")
        self.assertEqual(ended.returncode, status, ended.stdout + ended.stderr)
        return ended

    def start(self, *words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(list(map(str, words)), cwd=self.folder, **pipes)
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def report(self, name):
        found = json.loads(self.execute(COMMAND, "report", "--json", name).stdout)
        return {finding["kind"]: finding for finding in found["findings"]}
