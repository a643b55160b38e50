"""The preload library under driver-API programs, on the GPU or on the stand-in driver."""

import os
import re
import shutil
import signal
import subprocess
import unittest

from preload_kit import BUILD, COMMAND, HAS_GPU, PROGRAMS, RUN, Case, leaks, line_of, served

SCENARIOS, JOBS, FINDER = (PROGRAMS / name for name in ("scenarios", "jobs", "finder"))
FRAMEWORK = PROGRAMS / "framework"
PRELOAD = BUILD / "lib/libkintsu_preload.so"
WRAPPER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
static int wrapped(void) { return 0; }
void *dlsym(void *library, const char *name) {
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return strcmp(name, "cuMemFree_v2") ? next(library, name) : (void *)wrapped;
}
"""


def at(mark):
    return f"jobs.c:{line_of('jobs.c', mark)}"


class CannotTell(Case):
    # The allocations that each serves, and that it leaves to CUDA.
    COUNTS = (
        ("errors", 2, 0),
        ("pitches", 4, 0),
        ("waiting", 6, 0),
        ("attributes", 4, 0),
        ("freed_memory_is_free", 2, 0),
        ("reset", 4, 0),
        ("created_contexts", 5, 1),
        ("captures", 13, 2),
        ("pools", 1, 1),
        ("sticky_error", 2, 0),
        ("forks", 6, 0),
        ("peers", 4, 0),
    )

    def test_each_scenario_passes_with_kintsu_and_without(self):
        names = [name for name, *_ in self.COUNTS]
        self.assertEqual(self.execute(SCENARIOS).stdout.split()[:-2], names)
        for name, count, left in self.COUNTS:
            with self.subTest(name):
                bare = self.execute(SCENARIOS, name)
                ended = self.execute(*RUN, SCENARIOS, name)
                self.assertEqual(ended.stdout, bare.stdout)
                self.assertEqual(served(ended), count, ended.stderr)
                found = re.findall(r"It left (\d+) to CUDA", ended.stderr)
                self.assertEqual(sum(map(int, found)), left, ended.stderr)

    def test_threads_allocate_beside_one_that_captures(self):
        self.execute(SCENARIOS, "threads")
        ended = self.execute(*RUN, SCENARIOS, "threads")
        self.assertGreater(served(ended), 100)
        self.assertEqual(ended.stderr.count("\n"), 1, ended.stderr)

    def test_races_and_the_ends_of_contexts(self):
        races, stand_in = PROGRAMS / "races", {"LD_LIBRARY_PATH": str(PROGRAMS / "fake")}
        for name in self.execute(races, **stand_in).stdout.split():
            with self.subTest(name):
                self.execute(races, name, **stand_in)
                self.assertGreater(served(self.execute(*RUN, races, name, **stand_in)), 0)
        for name in self.execute(races, "served", **stand_in).stdout.split():
            with self.subTest(name):
                self.execute(*RUN, races, "served", name, **stand_in)

    def test_the_option_sanitize_does_not_take_a_created_context_for_a_reset(self):
        ended = self.execute(*RUN, "--option", "sanitize=on", JOBS, "in_created_context")
        self.assertEqual(served(ended), 3, ended.stderr)

    def test_a_block_that_was_never_used_waits_for_the_one_before_it(self):
        self.assertEqual(served(self.execute(*RUN, SCENARIOS, "unused_block_freed_at_once")), 3)

    def test_each_scenario_passes_while_it_is_only_recorded(self):
        for name in ("errors", "reset", "created_contexts", "captures", "forks", "threads"):
            with self.subTest(name):
                ended = self.execute(COMMAND, "record", "-o", name, SCENARIOS, name)
                self.assertEqual(served(ended), 0)
                self.report(name)

    def test_the_status_and_the_signal_are_the_programs(self):
        self.assertIn("never freed", self.execute(*RUN, JOBS, "status_3", status=3).stderr)
        self.execute(*RUN, JOBS, "terminated", status=-signal.SIGTERM)
        self.execute(*RUN, JOBS, "signalled", status=-signal.SIGUSR1)

    def test_a_closed_pipe_does_not_change_the_status(self):
        reading, writing = os.pipe()
        os.close(reading)
        words = [*RUN, JOBS, "status_3"]
        self.assertEqual(subprocess.run(words, stderr=writing, check=False).returncode, 3)
        os.close(writing)

    def test_a_file_in_the_place_of_standard_error_gets_no_summary(self):
        self.execute(*RUN, JOBS, "data_in_stderr")
        self.assertEqual((self.folder / "data").read_text(), "")

    def test_a_program_without_cuda_is_unaffected(self):
        bare = self.execute(FINDER, "no_cuda")
        ended = self.execute(*RUN, "--record", "run", FINDER, "no_cuda")
        self.assertEqual((ended.stdout, ended.stderr), (bare.stdout, ""))
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_program_with_address_sanitizer_starts(self):
        (self.folder / "a.c").write_text("int main(void) { return 5; }")
        self.execute("cc", "-fsanitize=address", "a.c")
        self.execute(*RUN, "./a.out", status=5, ASAN_OPTIONS="detect_leaks=0")


class WaysIn(Case):
    def test_dlsym_and_both_forms_of_get_proc_address_lead_to_kintsu(self):
        self.execute(FINDER, "routes")
        self.assertEqual(served(self.execute(*RUN, FINDER, "routes")), 5)

    def test_ld_preload_is_enough(self):
        ended = self.execute(JOBS, "leak", LD_PRELOAD=str(PRELOAD))
        self.assertEqual(leaks(ended), {at("kept"): 200})

    def test_a_librarys_constructor_may_come_first(self):
        # A library that is later in the list starts earlier, as does each that a program links.
        both = {"LD_PRELOAD": f"{PRELOAD}:{PROGRAMS / 'libearly.so'}"}
        ended = self.execute(JOBS, "in_created_context", **both)
        self.assertEqual(served(ended), 5, ended.stderr)
        ended = self.execute(JOBS, "in_created_context", KINTSU_PRELOAD_RECORD="run", **both)
        self.assertEqual(served(ended), 0)
        self.assertEqual(self.report("run")["peak"]["bytes"], 8 << 20)

    def test_no_preload_leaves_the_program_alone(self):
        self.assertEqual(self.execute(*RUN, "--no-preload", JOBS, "leak").stderr, "")

    def test_a_run_inside_a_run_counts_once(self):
        self.assertEqual(served(self.execute(*RUN, *RUN, JOBS, "leak")), 401)

    def test_a_program_that_links_kintsu_has_one_heap(self):
        self.assertEqual(self.execute(PROGRAMS / "linked").stdout, "4 MiB\n")
        self.assertEqual(self.execute(*RUN, PROGRAMS / "linked").stdout, "7 MiB\n")

    def test_it_may_be_installed_under_a_name_with_a_blank(self):
        for name in ("bin/kintsu", "lib/libkintsu_preload.so"):
            (self.folder / "a b" / name).parent.mkdir(parents=True)
            shutil.copy(BUILD / name, self.folder / "a b" / name)
        ended = self.execute("a b/bin/kintsu", "run", JOBS, "leak")
        self.assertEqual(leaks(ended), {at("kept"): 200})

    def test_a_mistake_in_the_options_leaves_the_program_to_cuda(self):
        ended = self.execute(JOBS, "leak", LD_PRELOAD=str(PRELOAD), KINTSU_CONF="limit=lots")
        self.assertRegex(ended.stderr, r"\Akintsu: .* keeps CUDA's allocator: .*limit.*\n\Z")

    @unittest.skipIf(HAS_GPU, "only the stand-in can be newer than today")
    def test_a_form_that_has_no_hook_leaves_the_program_to_cuda(self):
        ended = self.execute(*RUN, FINDER, "newer_cuda", FAKE_CUDA_NEWER="cuMemFree")
        self.assertIn("newer than this release", ended.stderr)
        self.assertEqual(served(ended), 0)

    def test_it_exports_hooks_and_kintsus_names_and_needs_only_libc(self):
        symbols = self.execute("nm", "-D", "--defined-only", "-j", PRELOAD).stdout.split()
        hooks = [symbol for symbol in symbols if re.match("cu[A-Z]", symbol)]
        others = {symbol for symbol in symbols if not symbol.startswith("kintsu_")} - {*hooks}
        self.assertEqual(others, {"dlsym"})
        needed = re.findall(r"NEEDED.*\[(lib\w+)", self.execute("readelf", "-d", PRELOAD).stdout)
        self.assertLessEqual({*needed}, {"libc", "libdl", "libpthread", "libjemalloclocal"})
        if HAS_GPU:
            ended = self.execute(*RUN, FINDER, "unreachable", data=" ".join(hooks))
            self.assertEqual(ended.stdout, "done\n")


class Summary(Case):
    def test_it_has_the_peak_the_calls_and_the_leak_by_its_line(self):
        ended = self.execute(*RUN, JOBS, "leak")
        self.assertRegex(
            ended.stderr, r"peaked at 405.00 MiB requested and 4[01]\d.00 MiB reserved"
        )
        self.assertIn("and kintsu served 401 allocations\n", ended.stderr)
        self.assertIn("200 blocks with 400.00 MiB were never freed", ended.stderr)
        self.assertEqual(leaks(ended), {at("kept"): 200})

    def test_with_nothing_to_act_on_it_is_one_line_that_names_the_rank(self):
        ended = self.execute(*RUN, SCENARIOS, "pitches", RANK="3", WORLD_SIZE="4")
        self.assertRegex(
            ended.stderr,
            r"\Akintsu: scenarios \(\d+, rank 3\) peaked at .* on device 0, "
            r"and kintsu served 4 allocations\n\Z",
        )

    def test_what_only_a_reset_freed_is_a_leak(self):
        self.assertEqual(leaks(self.execute(*RUN, JOBS, "leak_and_reset")), {at("reset"): 1})

    def test_callers_are_told_apart_above_the_runtimes_frames(self):
        ended = self.execute(*RUN, JOBS, "same_depth")
        for mark, size in (("first", 50), ("second", 100), ("third", 200)):
            self.assertRegex(ended.stderr, rf" {size}.00 KiB +50x .*/{at(mark)} in same_depth\n")

    def test_it_is_short(self):
        ended = self.execute(*RUN, JOBS, "many_sites")
        self.assertEqual(len(leaks(ended)), 8)
        self.assertRegex(ended.stderr, r"3 B +2x  2 more\n")

    def test_without_the_command_it_gives_offsets(self):
        copy = shutil.copy(PRELOAD, self.folder)
        ended = self.execute(JOBS, "leak", LD_PRELOAD=copy)
        offset = re.search(r"200x\n.*jobs\+(0x\w+)", ended.stderr)[1]
        self.assertIn(at("kept"), self.execute("addr2line", "-e", JOBS, offset).stdout)

    def test_offsets_are_given_for_the_three_largest_stacks(self):
        shutil.copy(PRELOAD, self.folder)
        ended = self.execute(JOBS, "many_sites", LD_PRELOAD=f"./{PRELOAD.name}")
        self.assertEqual(re.findall(r"(\d+) B +1x\n", ended.stderr), ["10", "9", "8"])

    def test_it_can_be_switched_off(self):
        self.assertEqual(self.execute(*RUN, "--option", "summary=off", JOBS, "leak").stderr, "")

    def test_a_limit_is_the_size_of_the_device(self):
        ended = self.execute(*RUN, "--limit", "512MiB", JOBS, "fill")
        self.assertEqual(ended.stdout, "512 of 512 MiB free, 8 blocks, 0 MiB left\ndone\n")
        self.assertIn("1 request of up to 64.00 MiB ran out of memory", ended.stderr)


class Spilling(Case):
    def test_a_program_that_does_not_fit_finishes_and_is_told_what_that_cost(self):
        ended = self.execute(*RUN, "--limit", "200MiB", "--spill", JOBS, "overflow")
        self.assertEqual(ended.stderr.count("now spills to the host's memory"), 1)
        self.assertIn("spilled 3 blocks of device 0 to the host: up to 60.00 MiB", ended.stderr)
        self.assertIn("the job must need 60.00 MiB less at its peak", ended.stderr)
        self.assertEqual(leaks(ended), {at("overflow"): 3})
        self.assertNotIn("never freed", ended.stderr)

    def test_a_size_after_the_flag_is_not_taken_for_the_program(self):
        show = "sh", "-c", "echo $KINTSU_CONF"
        self.assertEqual(self.execute(*RUN, "--spill", *show).stdout, "spill=on\n")
        self.assertEqual(self.execute(*RUN, "--spill", "64G", *show).stdout, "spill=64G\n")

    def test_without_the_flag_the_summary_names_it(self):
        ended = self.execute(*RUN, "--limit", "200MiB", JOBS, "overflow", status=1)
        self.assertIn("with --spill", ended.stderr)

    @unittest.skipIf(HAS_GPU, "it would fill the GPU")
    def test_what_the_program_is_told_is_free_does_not_spill(self):
        self.assertNotIn("spill", self.execute(*RUN, "--spill", JOBS, "take_what_is_free").stderr)

    def test_the_ranks_on_a_machine_share_its_memory(self):
        words = (*RUN, "--limit", "200MiB", "--spill", JOBS, "overflow")
        self.execute(*words, status=1, LOCAL_WORLD_SIZE="1000000")


class Recording(Case):
    def expect_leak(self, name):
        (site,) = self.report(name)["leak"]["sites"]
        self.assertEqual(site["line"], line_of("jobs.c", "kept"))

    def test_run_records_a_job_that_is_killed(self):
        self.execute(*RUN, "--record", "run", JOBS, "terminated", status=-signal.SIGTERM)
        self.expect_leak("run")

    def test_record_leaves_allocation_to_cuda(self):
        bare = self.execute(JOBS, "fill").stdout
        ended = self.execute(COMMAND, "record", JOBS, "fill")
        self.assertEqual(ended.stdout, bare)
        (file,) = self.folder.glob("kintsu-*.kintsu")
        self.assertIn(f"to {file}\n", ended.stderr)
        self.assertNotIn("served", ended.stderr)
        self.assertIn(at("full"), self.execute(COMMAND, "report", file).stdout)

    def test_record_goes_on_in_a_new_file_with_what_is_live(self):
        words = COMMAND, "record", "-o", "run.pickle", JOBS, "terminated"
        self.execute(*words, status=-signal.SIGTERM, KINTSU_CONF="record_limit=4000")
        self.assertTrue((self.folder / "run.earlier.kintsu").exists())
        self.assertIn("400.00 MiB    200x", self.execute(COMMAND, "report", "run.kintsu").stdout)

    def test_a_recording_that_cannot_start_leaves_the_program_alone(self):
        bare = self.execute(JOBS, "fill").stdout
        ended = self.execute(JOBS, "fill", LD_PRELOAD=str(PRELOAD), KINTSU_PRELOAD_RECORD="no/such")
        self.assertEqual(ended.stdout, bare)
        self.assertRegex(ended.stderr, r"\Akintsu: .* runs unrecorded: .*no/such.*\n\Z")

    def test_record_takes_a_snapshot_on_a_signal(self):
        job = self.start(COMMAND, "record", "-o", "run", JOBS, "signalled")
        self.assertTrue(any(b"put a snapshot" in line for line in job.stderr))
        job.communicate(b"")
        self.expect_leak("run")
        self.assertIn("1 on a signal", self.execute(COMMAND, "report", "run").stdout)

    def test_record_follows_kintsu_in_a_program_that_uses_it(self):
        self.assertEqual(
            self.execute(COMMAND, "record", "-o", "a", PROGRAMS / "linked").stdout, "4 MiB\n"
        )
        self.assertEqual(self.report("a")["peak"]["bytes"], 4 << 20)


class Sharing(Case):
    def share(self, sender, receiver, status=0):
        job = self.start(*sender, JOBS, "share")
        handle = job.stdout.read(64).decode("latin-1")
        ended = self.execute(*receiver, JOBS, "receive", data=handle, status=status)
        out, errors = job.communicate(b"" if status else b"w")
        self.assertEqual(job.returncode, 0, out + errors)
        return errors.decode(), ended

    def test_between_two_processes_under_kintsu(self):
        errors, _ = self.share(RUN, RUN)
        self.assertIn("served 3 allocations", errors)
        self.assertNotIn("no process opened", errors)

    @unittest.skipUnless(HAS_GPU, "the stand-in shares nothing of its own")
    def test_from_a_process_without_kintsu(self):
        self.share((), ())
        self.share((), RUN)

    def test_to_a_process_without_kintsu_fails_and_names_the_way_out(self):
        errors, ended = self.share(RUN, (), status=1)
        self.assertRegex(ended.stdout, "cuIpcOpenMemHandle.* is 1, not 0")
        self.assertIn("start it under `kintsu run` too", errors)
        _, ended = self.share(RUN, (COMMAND, "record"), status=1)
        self.assertIn("run this program that way too", ended.stderr)

    def test_after_the_sender_has_ended(self):
        handle = self.execute(*RUN, JOBS, "share").stdout[:64]
        ended = self.execute(*RUN, JOBS, "receive", data=handle, status=1)
        self.assertRegex(ended.stdout, "cuIpcOpenMemHandle.* is 1, not 0")
        self.assertRegex(ended.stderr, r"\Akintsu: cannot open .* has ended.*\n\Z")

    def test_a_freed_block_stays_out_of_use_until_its_peer_has_gone(self):
        self.execute(*RUN, FRAMEWORK, "killed_peer_gives_the_block_back")


class BesideAFramework(Case):
    def test_the_answers_are_the_same_with_the_preload_library_and_without(self):
        for name in (
            "answers",
            "peer_reaches_a_graphs_temporary",
            "hopeless_request_leaves_freed_tensors_mapped",
        ):
            with self.subTest(name):
                self.assertEqual(self.execute(FRAMEWORK, name).stderr, "")
                self.execute(*RUN, FRAMEWORK, name)

    def test_under_run_a_library_that_runs_out_gets_what_the_framework_has_freed(self):
        self.execute(*RUN, FRAMEWORK, "request_that_can_fit_gets_freed_tensors")

    def test_what_spilled_is_listed_for_both_the_framework_and_a_library(self):
        said = self.execute(*RUN, "--limit", "64MiB", "--spill", FRAMEWORK, "both_spill").stderr
        self.assertRegex(said, r"host:\n.* 8.00 MiB +1x  train.py:7 in step\n.* 4.00 MiB +1x ")

    def test_hooks_that_stand_by_serve_nothing_but_show_the_limit(self):
        standby = {"LD_PRELOAD": str(PRELOAD), "KINTSU_PRELOAD_STANDBY": "1"}
        for variables in ({}, standby):
            ended = self.execute(
                FRAMEWORK, "cuda_keeps_its_allocator", KINTSU_CONF="limit=64MiB", **variables
            )
            self.assertEqual((ended.stdout, ended.stderr), ("56 of 64 MiB\ndone\n", ""))
        ended = self.execute(JOBS, "fill", KINTSU_CONF="limit=64MiB", **standby)
        self.assertEqual((ended.stdout, ended.stderr), (self.execute(JOBS, "fill").stdout, ""))
        self.assertEqual(served(self.execute(*RUN, JOBS, "leak", **standby)), 401)

    def test_libraries_are_kept_off_the_paths_that_would_go_wrong(self):
        def variables(**given):
            return self.execute(FRAMEWORK, "environment", **given).stdout.split()[:3]

        self.assertEqual(variables(), ["-", "n", "-"])
        self.assertEqual(variables(KINTSU_CONF="driver_hooks=off"), ["0", "n", "-"])
        chosen = {"UCX_MEMTYPE_CACHE": "y", "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "True"}
        self.assertEqual(variables(**chosen), ["-", "y", "0"])

    def test_it_keeps_out_of_a_driver_that_another_library_wraps(self):
        (self.folder / "wrap.c").write_text(WRAPPER)
        self.execute("cc", "-shared", "-fPIC", "-o", "wrap.so", "wrap.c")
        ended = self.execute(FRAMEWORK, "environment", LD_PRELOAD="./wrap.so")
        self.assertEqual(ended.stdout.split()[0], "0")
        self.assertIn("another library stands in for cuMemFree_v2", ended.stderr)


if __name__ == "__main__":
    unittest.main()
