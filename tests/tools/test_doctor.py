"""`kintsu doctor` on a made-up /proc, with programs/fake_nvml.c for the driver."""

import json
import os
import sys
import tempfile
import unittest
from pathlib import Path

from report_kit import MIB, run


def gpu(used, processes=(), minor=0, node=-1):
    listed = [number for pair in dict(processes).items() for number in pair]
    return " ".join(map(str, [minor, node, used, len(listed) // 2, *listed]))


class Doctor(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        os.environ["FAKE_NVML"] = str(self.root / "nvml")
        self.process(1, "init", parent=0, files=())

    def process(self, pid, command, parent=1, state="S", forked=False, files=("0", "ctl")):
        folder = self.root / f"proc/{pid}"
        (folder / "fd").mkdir(parents=True)
        flags = 0x400000 + 0x40 * forked
        (folder / "stat").write_text(f"{pid} (a) R (b) {state} {parent} 5 5 0 -1 {flags} 0 0\n")
        (folder / "cmdline").write_text(command.replace(" ", "\0") + "\0")
        for number, name in enumerate(files):
            (folder / f"fd/{number}").symlink_to(f"/dev/nvidia{name}")

    def doctor(self, *moments, flags=(), status=0):
        (self.root / "nvml").write_text("\n".join(moments) + "\n")
        ended = run("--root", self.root, *flags, verb="doctor")
        self.assertEqual(ended.returncode, status, ended.stderr)
        return (ended.stderr if status else ended.stdout).decode()

    def gpus(self, moment):
        return json.loads(self.doctor(moment, flags=["--json"]))["gpus"]

    def test_each_kind_of_process(self):
        self.process(100, "python train.py", files=("0", "3"))
        self.process(101, "python train.py", parent=100, forked=True)
        self.process(200, "python old.py", forked=True)
        self.process(201, "python old.py", parent=200, forked=True)
        self.process(300, "python paused.py", state="T")
        self.process(400, "/usr/bin/nvidia-persistenced --verbose", forked=True)
        self.process(500, "vim", forked=True, files=("ctl", "-uvm"))
        moment = gpu(30_000, {300: 1000, 100: 9000, 999: 500}) + " " + gpu(0, minor=3)
        first, second = self.gpus(moment)
        self.assertEqual(
            [(each["pid"], each["role"], each["listed"]) for each in first["processes"]],
            [
                (100, "running", True),
                (300, "stopped", True),
                (999, "unseen", True),
                (101, "worker", False),
                (200, "orphan", False),
                (201, "orphan", False),
                (400, "idle", False),
            ],
        )
        self.assertEqual((first["unexplained"], second["processes"]), (19_500 * MIB, []))
        text = self.doctor(moment)
        self.assertIn("8.79 GiB  100 python train.py\n", text)
        self.assertIn("\n  kill 200 201\n", text)
        self.assertIn("\n  kill -KILL 300\n", text)

    def test_a_healthy_machine_with_many_processes(self):
        for pid in range(1000, 1100):
            self.process(pid, "serve")
        text = self.doctor(gpu(30_100, dict.fromkeys(range(1000, 1100), 300)))
        self.assertEqual((text.count("serve"), "kill" in text), (100, False))
        self.assertIn("No leftover process", text)

    def test_cached_files_in_a_gpu_that_is_a_numa_node(self):
        node = self.root / "sys/devices/system/node/node4"
        node.mkdir(parents=True)
        (node / "meminfo").write_text("Node 4 MemFree: 1 kB\nNode 4 FilePages:   20480000 kB\n")
        (found,) = self.gpus(gpu(20_010, node=4))
        self.assertEqual((found["file_cache"], found["unexplained"]), (20_000 * MIB, 10 * MIB))
        self.assertIn("drop_caches", self.doctor(gpu(20_010, node=4)))

    def test_what_nothing_explains_on_a_host_and_in_a_container(self):
        self.assertIn("it is the driver's", self.doctor(gpu(5000)))
        (self.root / "proc/self/ns").mkdir(parents=True)
        (self.root / "proc/self/ns/pid").symlink_to("pid:[4026532999]")
        self.assertIn("Run this on the host", self.doctor(gpu(5000)))

    def test_what_the_driver_does_not_know_is_not_made_up(self):
        found = self.gpus(" ".join([gpu(-1), gpu(900, {1: -1}), gpu(0, minor=-1)]))
        self.assertEqual([each["unexplained"] for each in found], [None] * 3)

    def test_a_command_stays_text(self):
        self.process(100, "\x1b[2J;\nrm", forked=True)
        self.assertIn("100 \\x1b[2J;\\x0arm (left behind", self.doctor(gpu(5000)))

    def test_watching_tells_the_jobs_growth_from_the_rest(self):
        self.process(100, "torchrun", files=())
        self.process(101, "python", parent=100)
        flags = ["--watch", 100, "--interval", 0.001, "--samples", 4]
        for own, other, hidden, verdict in [
            (500, 0, 0, "1000.00 MiB of growth is inside the job"),
            (0, 500, 0, "1000.00 MiB of growth is outside the job, in other processes"),
            (0, 0, 500, "1000.00 MiB of growth is outside the job, in no listed process"),
            (5, 0, 0, "Nothing grew by 64.00 MiB in 3 samples"),
        ]:
            moments = [
                gpu(2000 + i * (own + other + hidden), {101: 1000 + i * own, 7: 900 + i * other})
                + " "
                + gpu(i * 9000, minor=1)
                for i in range(3)
            ]
            last = self.doctor(gpu(900, {7: 900}), *moments, flags=flags).split("\n\n")[1]
            self.assertEqual((last.startswith(verdict), last.count("\n")), (True, 1), last)

    def test_mistakes(self):
        for flags, cause in [
            (["--watch", 77], "there is no process 77"),
            (["--watch", 1, "--samples", 1], "listed neither process 1"),
            (["--watch", "me"], "process id must be a whole number"),
            (["--watch", 1, "--interval", 0], "--interval takes"),
            (["--samples", 3], "go with --watch"),
            (["--root", self.root / "nowhere"], "cannot read"),
            (["12"], "follows no flag"),
        ]:
            self.assertIn(cause, self.doctor(gpu(0), flags=flags, status=2))
        self.assertIn("shows no GPU", self.doctor("", status=3))
        os.environ["FAKE_NVML"] = str(self.root / "missing")
        self.assertIn("does not start: Not Supported", self.doctor("", status=3))


if __name__ == "__main__":
    sys.exit(unittest.main())
