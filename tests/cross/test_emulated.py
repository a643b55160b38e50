"""The preload library and the command of a cross build, under qemu-user."""

import json
import os
import re
import shutil
import unittest
from pathlib import Path

from preload_kit import BUILD, COMMAND, Case, line_of, served

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = os.environ["KINTSU_EMULATOR"].split()
PROGRAMS = BUILD / "tests/cross"
FINDER, JOBS = PROGRAMS / "cross_finder", PROGRAMS / "cross_jobs"


class Preload(Case):
    def preloaded(self, *words):
        # Away from the command, which only some machines could start from inside the emulator.
        library = shutil.copy(BUILD / "lib/libkintsu_preload.so", self.folder)
        variables = f"LD_PRELOAD={library},LD_LIBRARY_PATH={PROGRAMS}"
        return self.execute(*EMULATOR, "-E", variables, *words)

    def test_dlsym_keeps_its_caller(self):
        # The scenario ends with a shell of the host's, whose loader may speak of the library.
        ended = self.preloaded("-E", "LD_DEBUG=bindings", FINDER, "no_cuda")
        self.assertTrue(ended.stdout.endswith("done\n"))
        self.assertRegex(ended.stderr, r"cross_finder .* to \S*libkintsu_preload.so .*`dlsym'")

    def test_each_route_to_the_driver_leads_to_kintsu(self):
        self.assertEqual(served(self.preloaded(FINDER, "routes")), 5)

    def test_callers_are_told_apart_at_the_same_depth(self):
        summary = self.preloaded(JOBS, "same_depth").stderr
        for mark, size in (("first", 50), ("second", 100), ("third", 200)):
            found = re.search(rf" {size}.00 KiB +50x\n.*\n.*jobs\+(0x\w+)", summary)
            self.assertTrue(found, summary)
            line = self.execute(os.environ["ADDR2LINE"], "-e", JOBS, found[1]).stdout
            self.assertRegex(line, rf"jobs.c:{line_of('jobs.c', mark)}\b")


class Command(Case):
    def json(self, *words):
        return json.loads(self.execute(*EMULATOR, COMMAND, *words).stdout)

    def test_it_replays_a_job(self):
        found = self.json("replay", "--json", ROOT / "bench/traces/lstm_varlen.trace.xz")
        self.assertTrue(found["finished"])
        self.assertLess(found["ratio"], 1.02)

    def test_it_reports_a_leak(self):
        found = self.json("report", "--json", ROOT / "tests/tools/snapshots/graph_leak.pickle.xz")
        self.assertIn("leak", [finding["kind"] for finding in found["findings"]])


if __name__ == "__main__":
    unittest.main()
