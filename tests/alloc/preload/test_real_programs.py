"""Unmodified programs on CUDA's runtime, its libraries, CuPy and JAX. They need a GPU."""

import contextlib
import ctypes
import importlib.util
import json
import os
import signal
import sys
import time
import unittest

from preload_kit import (
    BUILD,
    COMMAND,
    HAS_GPU,
    PROGRAMS,
    RUN,
    SOURCES,
    Case,
    leaks,
    line_of,
    served,
)

STATIC, SHARED = PROGRAMS / "libraries_static", PROGRAMS / "libraries_shared"
ARRAYS = (sys.executable, SOURCES / "arrays.py")


@contextlib.contextmanager
def only_free(size):
    """This process takes the rest of the GPU."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, free, other = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    try:
        assert cuda.cuCtxSetCurrent(context) == 0
        assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(other)) == 0
        if free.value > size:
            assert cuda.cuMemAlloc_v2(ctypes.byref(other), ctypes.c_size_t(free.value - size)) == 0
        yield
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(0)


class SameOutput(Case):
    def compare(self, *words, launcher=RUN, **environment):
        bare = self.execute(*words, **environment)
        ended = self.execute(*launcher, *words, **environment)
        self.assertTrue(bare.stdout)
        self.assertEqual(ended.stdout, bare.stdout)
        self.assertGreater(served(ended), 0, ended.stderr)
        return ended

    def require(self, module):
        if not importlib.util.find_spec(module):
            print(f"SKIPPED {module} under `kintsu run`: it is not installed")
            self.skipTest(module)

    def test_the_libraries_on_the_static_runtime(self):
        # More than the program's own vectors, so the library's memory too.
        for name, own in (("thrust", 12), ("cublas", 6), ("cusolver", 7), ("cufft", 2)):
            with self.subTest(name):
                ended = self.compare(STATIC, name)
                self.assertGreater(served(ended), own)
                self.assertNotIn("to CUDA", ended.stderr)

    def test_the_shared_runtime_with_per_thread_streams(self):
        self.compare(SHARED, "thrust", "cublas", "cusolver", "cufft", "runtime")

    def test_the_runtimes_own_calls(self):
        self.assertIn("It left 1 to CUDA", self.compare(STATIC, "runtime").stderr)

    def test_cuda_finds_room_in_what_kintsu_has_cached(self):
        self.compare(STATIC, "all_memory")

    def test_a_reset(self):
        where = f"libraries.cu:{line_of('libraries.cu', 'reset')}"
        self.assertEqual(leaks(self.compare(STATIC, "reset")), {where: 2})

    def test_cupy_through_the_package_and_through_the_hooks_alone(self):
        self.require("cupy")
        self.assertIn("through the Python package", self.compare(*ARRAYS, "cupy").stderr)
        preload = f"LD_PRELOAD={BUILD}/lib/libkintsu_preload.so"
        self.compare(*ARRAYS, "cupy", launcher=("env", preload))

    def test_cupy_spills(self):
        self.require("cupy")
        words = (*RUN, "--limit", "2GiB", "--spill", sys.executable, SOURCES / "overflow.py")
        ended = self.execute(*words)
        self.assertEqual(ended.stdout, "right\n")
        self.assertRegex(ended.stderr, r"\dx  .*overflow.py:")

    def spill_on_a_full_gpu(self, *words):
        with only_free(8 << 30):
            ended = self.execute(*RUN, "--spill", *words)
        self.assertIn("now spills to the host's memory", ended.stderr)
        return ended.stdout

    def test_a_c_program_spills_on_a_full_gpu(self):
        self.spill_on_a_full_gpu(PROGRAMS / "jobs", "overflow")

    def test_cupy_spills_on_a_full_gpu(self):
        self.require("cupy")
        self.assertEqual(
            self.spill_on_a_full_gpu(sys.executable, SOURCES / "overflow.py"), "right\n"
        )

    def test_cublas_cudnn_and_nccl_find_room_on_a_full_gpu(self):
        self.require("torch")
        said = self.spill_on_a_full_gpu(sys.executable, SOURCES / "late_libraries.py")
        self.assertIn("right\n", said)

    def test_jax(self):
        self.require("jax")
        self.compare(*ARRAYS, "jax")
        self.compare(*ARRAYS, "jax", XLA_PYTHON_CLIENT_ALLOCATOR="platform")


class Leaks(Case):
    def test_a_c_programs_leak_has_its_file_and_line(self):
        line = line_of("leak.c", "scratch")
        for program in ("leak", "leak_with_header"):
            with self.subTest(program):
                ended = self.execute(*RUN, "--record", "run", PROGRAMS / program)
                self.assertEqual(served(ended), 400)
                self.assertEqual(leaks(ended), {f"leak.c:{line}": 200})
                self.execute(COMMAND, "record", "-o", "record", PROGRAMS / program)
                for name in ("run", "record"):
                    (site,) = self.report(name)["leak"]["sites"]
                    self.assertEqual(site["line"], line)

    def test_a_vectors_leak_has_the_line_above_thrust(self):
        where = f"libraries.cu:{line_of('libraries.cu', 'vector')}"
        self.assertEqual(leaks(self.execute(*RUN, STATIC, "leak")), {where: 1})

    def test_doctor_names_the_child_of_a_killed_job(self):
        job = self.start(PROGRAMS / "jobs", "forks_a_worker")
        worker = int(job.stdout.readline())
        self.addCleanup(os.kill, worker, signal.SIGKILL)
        job.kill()
        job.wait()
        time.sleep(0.5)
        gpus = json.loads(self.execute(COMMAND, "doctor", "--json").stdout)["gpus"]
        roles = {each["pid"]: each["role"] for gpu in gpus for each in gpu["processes"]}
        self.assertEqual(roles[worker], "orphan")
        self.assertIn(f"kill {worker}\n", self.execute(COMMAND, "doctor").stdout)


if __name__ == "__main__":
    if not (HAS_GPU and STATIC.exists()):
        print("SKIPPED real programs under `kintsu run`: no GPU, or none when CMake ran")
        sys.exit(77)
    unittest.main()
