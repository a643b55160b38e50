"""`kintsu top` and `kintsu report PID`, on jobs that were started with no flag for them."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
import unittest
from pathlib import Path

from preload_kit import BUILD, COMMAND, PROGRAMS, RUN, Case, line_of

JOB = (PROGRAMS / "jobs", "watched")
WEIGHTS, LEAK = (f"jobs.c:{line_of('jobs.c', mark)}" for mark in ("weights", "watched"))
NOBODY = 65534

# The status thread waits for the loader's lock, whose holder waits for the thread that forks.
FORK_UNDER_THE_LOADER = """
import ctypes, os, subprocess, sys, threading
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(1))
entered, forked = threading.Event(), threading.Event()
visit = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: entered.set() or forked.wait())
threading.Thread(target=ctypes.CDLL(None).dl_iterate_phdr, args=(visit, None)).start()
entered.wait()
subprocess.run([sys.argv[1], "top", str(os.getpid())])
if not os.fork():
    os._exit(0)
forked.set()
assert os.wait()[1] == 0
"""


class Watching(Case):
    def job(self, *words):
        job = self.start(*words or (*RUN, *JOB))
        self.assertTrue(job.stdout.readline())
        return job

    def step(self, job, count=1):
        for _ in range(count):
            job.stdin.write(b"\n")
            job.stdin.flush()
            job.stdout.readline()

    def top(self, *words, **keywords):
        return self.execute(COMMAND, "top", *words, **keywords)

    def test_each_look_is_fresh_and_names_the_lines(self):
        job = self.job()
        for blocks in (1, 4):
            said = self.top(job.pid).stdout
            self.assertEqual(said.count("GPU 0"), 1, "the forked worker is no job")
            self.assertIn(f"= {30 + 2 * blocks}.00 MiB requested", said)
            self.assertRegex(said, rf"30.00 MiB +1 .*{WEIGHTS} in watched\n")
            self.assertRegex(said, rf" {2 * blocks}.00 MiB +{blocks} .*{LEAK} in watched\n")
            self.step(job, 3)
        self.assertIn(f"{job.pid}: ", self.top().stdout)

    def test_a_launchers_pid_gives_all_ranks(self):
        rank = f"WORLD_SIZE=2 RANK=$rank {JOB[0]} {JOB[1]} <&3 &"
        launcher = self.job(*RUN, "sh", "-c", f"exec 3<&0; for rank in 0 1; do {rank} done; wait")
        launcher.stdout.readline()
        other = self.job()
        said = self.top(launcher.pid).stdout
        self.assertEqual((said.count(", rank 0"), said.count(", rank 1")), (1, 1), said)
        self.assertNotIn(f"{other.pid}: ", said)
        found = json.loads(self.execute(COMMAND, "report", "--json", launcher.pid).stdout)
        self.assertEqual([device["requested"] for device in found["devices"]], [32 << 20] * 2)

    def test_a_stopped_job_shows_its_last_status_and_goes_on_afterwards(self):
        job = self.job()
        self.top(job.pid)
        job.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, job.pid, os.WSTOPPED)
        self.assertRegex(self.top(job.pid).stdout, rf"(?s)stopped, as of \d+ s ago.*{WEIGHTS}")
        self.assertIn(WEIGHTS, self.execute(COMMAND, "report", job.pid).stdout)
        job.send_signal(signal.SIGCONT)
        self.step(job)
        self.assertIn("= 34.00 MiB requested", self.top(job.pid).stdout)

    def test_a_job_that_nobody_has_looked_at_has_a_status_too(self):
        job = self.job()
        for _ in range(20):
            time.sleep(1.2)
            job.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, job.pid, os.WSTOPPED)
            ended = subprocess.run([COMMAND, "top", str(job.pid)], capture_output=True, check=False)
            if not ended.returncode:
                break
            job.send_signal(signal.SIGCONT)
        self.assertIn(WEIGHTS.encode(), ended.stdout)

    def test_in_a_terminal_it_follows_the_job_and_q_restores_the_screen(self):
        job = self.job()
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        before = termios.tcgetattr(theirs)

        def wait_for(text):
            seen = b""
            while text not in seen:
                self.assertTrue(select.select([ours], [], [], 60)[0] and len(seen) < 1e6, seen)
                seen += os.read(ours, 4096)

        words = [COMMAND, "top", "--interval", "0.05", str(job.pid)]
        with subprocess.Popen(words, stdin=theirs, stdout=theirs) as top:
            try:
                wait_for(LEAK.encode())
                self.step(job, 3)
                wait_for(b"+6.00 MiB")
            finally:
                os.write(ours, b"q")
            wait_for(b"\033[?1049l")
        self.assertEqual((top.returncode, termios.tcgetattr(theirs)), (0, before))

    def test_a_fork_does_not_wait_for_good_behind_the_loaders_lock(self):
        self.execute(*RUN, sys.executable, "-c", FORK_UNDER_THE_LOADER, COMMAND)

    def test_another_user_is_refused(self):
        if os.getuid():
            print("SKIPPED another user's look at a job: only root can become one")
            self.skipTest("not root")
        job = self.job()
        # That user may have no way into the build's folder.
        self.folder.chmod(0o755)
        for part, pattern in (("bin", "kintsu*"), ("lib", "libkintsu*.so*")):
            (self.folder / part).mkdir()
            for file in (BUILD / part).glob(pattern):
                shutil.copy(file, self.folder / part, follow_symlinks=False)
        for words, status, text in (
            (("top", job.pid), 2, f"only the user of process {job.pid} may look"),
            (("report", job.pid), 2, f"only the user of process {job.pid} may look"),
            (("top",), 0, "None of your processes"),
        ):
            ended = subprocess.run(
                [self.folder / "bin/kintsu", *map(str, words)],
                user=NOBODY,
                group=NOBODY,
                extra_groups=(),
                env={"LD_LIBRARY_PATH": str(self.folder / "lib")},
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual(ended.returncode, status, ended.stderr)
            self.assertIn(text, ended.stdout + ended.stderr)
            self.assertNotIn("jobs.c", ended.stdout)

    def test_what_cannot_be_watched_is_said(self):
        unused = Path("/proc/sys/kernel/pid_max").read_text().strip()
        self.assertIn("no such file or process", self.top(unused, status=2).stderr)
        self.assertIn("takes one process id", self.top("12x", status=2).stderr)
        for job in (self.job(*JOB), self.job(*RUN, "--option", "status=off", *JOB)):
            self.assertIn("has not used a GPU under", self.top(job.pid, status=2).stderr)

    def test_a_file_that_is_named_like_a_pid_comes_first(self):
        job = self.job()
        (self.folder / str(job.pid)).write_text("hello")
        self.assertIn(
            "no memory snapshot", self.execute(COMMAND, "report", job.pid, status=2).stderr
        )


if __name__ == "__main__":
    unittest.main()
