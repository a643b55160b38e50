"""`kintsu report` on recorded snapshots, on made-up programs, and on damaged and hostile files."""

import collections
import gzip
import json
import lzma
import os
import pickle
import random
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from report_kit import KNOWN, MIB, Program, known, lines, load, report, run

PUBLIC = Path(os.environ["KINTSU_PUBLIC_SNAPSHOTS"])


class Recorded(unittest.TestCase):
    def test_the_kinds_and_steps_of_each(self):
        for name, steps, kinds in [
            ("healthy", 40, set()),
            ("healthy_no_history", 0, set()),
            ("graph_leak", 60, {"leak"}),
            ("graph_leak_cpp_frames", 60, {"leak"}),
            ("repeated_runs", 96, {"leak"}),
            ("second_run", 13, set()),
            ("carry_over", 120, {"carry-over"}),
            ("carry_over_expandable", 120, {"carry-over"}),
            ("carry_over_wrapped", 29, {"carry-over"}),
            ("pinned_segments", 46, {"fragmentation", "leak"}),
            ("activation_peak", 0, set()),
            ("stranded_streams", 24, {"stranded"}),
            ("attribution_loop", 40, {"churn", "carry-over"}),
        ]:
            with self.subTest(name):
                found = known(name)
                (device,) = found["devices"]
                self.assertEqual(
                    (device["steps"], set(found["by_kind"]) - {"peak"}), (steps, kinds)
                )
                parts = ("allocated", "pending", "pooled", "split", "expandable", "cached")
                self.assertEqual(sum(device[part] for part in parts), device["reserved"])

    def test_leaks(self):
        for name in ("graph_leak", "graph_leak_cpp_frames"):
            leak = known(name)["by_kind"]["leak"]
            self.assertEqual((lines(leak)[0], leak["bytes_per_step"] // MIB), (30, 6))
        leak = known("repeated_runs")["by_kind"]["leak"]
        self.assertEqual((lines(leak)[0], leak["leaking_steps"]), (15, 8))
        self.assertIn(
            b"256.38 MiB at a time, 8 times", run(KNOWN / "repeated_runs.pickle.xz").stdout
        )

    def test_pinned_holes_and_the_steps_left_under_the_messages_cap(self):
        found = known("pinned_segments")
        self.assertEqual(lines(found["by_kind"]["fragmentation"]), [56])
        self.assertEqual(found["devices"][0]["largest_hole"], 186.5 * MIB)
        self.assertEqual(found["by_kind"]["leak"]["steps_left"], 11)

    def test_a_rate_that_changed_is_not_given_as_if_for_every_step(self):
        said = run(KNOWN / "pinned_segments.pickle.xz").stdout
        self.assertIn(b"2.68 GiB so far in 46 steps, and lately 67.25 MiB a step", said)

    def test_a_capacity_in_which_the_request_would_have_passed_is_pointed_out(self):
        for capacity, passes in (("24GiB", True), ("4GiB", False)):
            said = run("--capacity", capacity, KNOWN / "pinned_segments.pickle.xz").stdout
            self.assertEqual(b"that request would have passed" in said, passes)

    def test_the_verdict_says_when_there_is_no_history(self):
        verdict = run(KNOWN / "healthy_no_history.pickle.xz").stdout.splitlines()[0]
        self.assertIn(b"it has no history", verdict)

    def test_each_large_hole_is_given_with_its_pins(self):
        holes = known("pinned_segments")["by_kind"]["fragmentation"]["holes"]
        sizes = [
            block["size"]
            for segment in load("pinned_segments")["segments"]
            for block in segment["blocks"]
            if block["state"] == "inactive"
        ]
        self.assertEqual([hole["bytes"] for hole in holes], sorted(sizes, reverse=True)[:10])
        self.assertEqual({pin["line"] for hole in holes for pin in hole["pinned_by"]}, {56})

    def test_the_largest_request_that_fits_falls_below_the_failed_one(self):
        fits = [
            point["largest_fit"] for point in known("pinned_segments")["devices"][0]["timeline"]
        ]
        self.assertGreater(fits[0], 3900 * MIB)
        self.assertEqual(fits[-1], 264 * MIB)

    def test_a_second_set_of_optimizer_state(self):
        second = known("second_run")["by_kind"]["peak"]["second_set"]
        self.assertEqual((second["line"], second["older_step"]), (15, 1))
        self.assertEqual((second["older_bytes"] // MIB, second["newer_bytes"] // MIB), (1024, 768))
        for name in ("healthy", "carry_over", "stranded_streams", "attribution_loop"):
            self.assertIsNone(known(name)["by_kind"]["peak"]["second_set"], name)

    def test_the_peaks_of_reserved_and_live_memory(self):
        for name, reserved, live in [
            ("carry_over", 13.7, 3.8),
            ("carry_over_wrapped", 13.7, 3.7),
            ("carry_over_expandable", 4.6, 3.8),
            ("stranded_streams", 6.4, 1.1),
        ]:
            (device,) = known(name)["devices"]
            peaks = [round(device[key] / 2**30, 1) for key in ("peak_reserved", "peak_requested")]
            self.assertEqual(peaks, [reserved, live], name)

    def test_several_ranks_give_every_verdict_and_then_the_worst(self):
        paths = [KNOWN / f"{name}.pickle.xz" for name in ("healthy", "second_run", "graph_leak")]
        summary, worst = run(*paths).stdout.decode().split("----")
        self.assertEqual(summary.count("GPU 0 in"), 3)
        self.assertIn("second_run.pickle.xz: out of memory", worst)
        self.assertEqual(run("--all", *paths).stdout.count(b"----"), 3)
        self.assertEqual([each["input"] for each in report(*paths)["devices"]], [*map(str, paths)])

    def test_who_holds_the_memory_at_the_failure(self):
        peak = known("activation_peak")["by_kind"]["peak"]
        top = peak["sites"][0]
        self.assertEqual((peak["at"], top["line"], top["bytes"]), ("failure", 65, 7 * 576 * MIB))
        self.assertEqual(
            (Path(top["library"]["file"]).name, top["library"]["line"]), ("modeling_llama.py", 208)
        )

    def test_carry_over_and_churn(self):
        carried = known("carry_over")["by_kind"]["carry-over"]
        self.assertEqual((lines(carried), round(carried["bytes"] / MIB)), ([40], 601))
        churn = known("attribution_loop")["by_kind"]["churn"]
        self.assertEqual((lines(churn), churn["count"], churn["bytes"] // MIB), ([93], 78, 6680))

    def test_checks_for_ci(self):
        for status, arguments, name in [
            (0, ["--fail-on", "leak", "--max-peak", "1GiB"], "healthy"),
            (1, ["--fail-on", "leak"], "graph_leak"),
            (1, ["--max-peak", "200MiB"], "healthy"),
            (2, ["--fail-on", "leak"], "healthy_no_history"),
            (2, ["--fail-on", "leek"], "healthy"),
            (2, ["--capacity", "lots"], "healthy"),
        ]:
            self.assertEqual(
                run(*arguments, KNOWN / f"{name}.pickle.xz").returncode, status, arguments
            )
        self.assertEqual(run("--fail-on", "leak", KNOWN / "second_run.oom.txt").returncode, 2)
        nothing = pickle.dumps({"segments": []})
        self.assertEqual(run("--fail-on", "leak", "-", data=nothing).returncode, 2)

    def test_a_failure_and_its_message_fit_one_screen(self):
        for name in ("pinned_segments", "activation_peak", "second_run"):
            text = run(*KNOWN.glob(name + ".*")).stdout.decode()
            self.assertLessEqual(text.count("\n"), 32, text)

    def test_every_encoding_reads_alike(self):
        snapshot = load("pinned_segments")
        text = json.dumps(snapshot)
        forms = [pickle.dumps(snapshot, protocol) for protocol in (2, 3, 5)]
        forms += [text.encode(), text.encode("utf-16"), gzip.compress(text.encode("utf-8-sig"))]
        forms += [json.dumps(snapshot, indent=2).replace("\n", "\r\n").encode()]
        expected = report("-", data=pickle.dumps(snapshot, 4))
        for form in forms:
            self.assertEqual(report("-", data=form), expected)
        alone = report("-", data=pickle.dumps(snapshot["segments"]))
        self.assertEqual(alone["devices"][0]["split"], expected["devices"][0]["split"])

    def test_public_snapshots(self):
        if not PUBLIC.is_dir():
            print(f"\nSKIPPED public snapshots: there are none in {PUBLIC}")
            return
        paths = sorted(PUBLIC.glob("*.pickle.xz"))
        self.assertTrue(paths, f"{PUBLIC} has no snapshots")
        for path in paths:
            segments = pickle.loads(lzma.decompress(path.read_bytes()))["segments"]
            live = [b for s in segments for b in s["blocks"] if b["state"] == "active_allocated"]
            found = report(path)
            (device,) = found["devices"]
            self.assertEqual(device["reserved"], sum(each["total_size"] for each in segments))
            self.assertEqual(device["allocated"], sum(each["size"] for each in live))
            self.assertEqual(device["requested"], sum(each["requested_size"] for each in live))
            self.assertNotIn("leak", found["by_kind"])


class MadeUp(unittest.TestCase):
    def setUp(self):
        random.seed(0)
        self.program = Program()

    def test_four_bytes_every_fifth_step_leak_among_varying_shapes(self):
        for step in self.program.steps():
            if step % 5 == 0:
                self.program.take(2, 4)
        for skip in (0, 45):
            self.assertEqual(lines(self.program.findings(skip)["leak"]), [2])

    def test_a_forecast_beyond_any_run_is_not_a_number(self):
        for size, has_number in ((4, False), (MIB, True)):
            program = Program()
            for _ in program.steps():
                program.take(2, size)
            said = run("--capacity", "80GiB", "-", data=program.pickled()).stdout
            self.assertEqual(b"steps later" in said, has_number)
            self.assertEqual(b"never fill the GPU" in said, not has_number)

    def test_one_tensor_that_grows_leaks_unless_it_is_a_modules(self):
        for function, leaks in (("main", True), ("forward", False)):
            program = Program()
            held = program.take(9)
            for step in program.steps():
                held, old = program.take(2, (step + 1) * 512, function), held
                program.give(old)
            self.assertEqual("leak" in program.findings(), leaks)

    def test_tensors_that_grow_are_given_a_rate_and_not_bursts(self):
        for count in (2, 4):
            program = Program()
            held = collections.deque()
            for step in program.steps(120):
                held.append(program.take(2, (step + 1) * 512))
                if len(held) > count:
                    program.give(held.popleft())
            said = run("-", data=program.pickled()).stdout
            self.assertIn(f"{count / 2:.2f} KiB a step".encode(), said)
            self.assertNotIn(b"at a time,", said)

    def test_runs_that_keep_their_state(self):
        for runs, kept, leaks, second in [
            (2, True, False, True),
            (3, True, True, False),
            (3, False, False, False),
        ]:
            program, state = Program(), []
            for step in program.steps(20 * runs):
                if step % 20 == 0:
                    program.give(*([] if kept else state))
                    state = [program.take(2, 600 * MIB) for _ in range(3)]
            found = program.findings()
            self.assertEqual(("leak" in found, bool(found["peak"]["second_set"])), (leaks, second))

    def test_a_cache_that_took_three_entries_early_does_not_leak(self):
        for step in self.program.steps():
            if step in (0, 8, 16):
                self.program.take(2)
        self.assertNotIn("leak", self.program.findings())

    def test_a_bounded_cache_does_not_leak(self):
        for bound in (3, 20, 40):
            program, cache = Program(), collections.deque()
            for _ in program.steps():
                cache.append(program.take(2))
                if len(cache) > bound:
                    program.give(cache.popleft())
            for skip in (0, 150):
                self.assertNotIn("leak", program.findings(skip), (bound, skip))

    def test_a_list_that_is_cleared_does_not_leak(self):
        for period in range(5, 30):
            program, losses = Program(), []
            for step in program.steps():
                if step % period == 0:
                    program.give(*losses)
                    losses.clear()
                losses.append(program.take(2))
            self.assertNotIn("leak", program.findings(), period)

    def test_warm_up_and_one_forward_pass_do_not_leak(self):
        for step in self.program.steps():
            if step < 12:
                self.program.take(2)
        self.assertNotIn("leak", self.program.findings())
        program = Program()
        program.take(1)
        for _ in range(48):
            program.take(2, function="forward")
        self.assertNotIn("leak", program.findings())

    def test_stitching_is_not_churn(self):
        for fetched, churn in ((2 * MIB, False), (20 * MIB, True)):
            program = Program()
            for _ in program.steps(600):
                program.events += [{"action": "segment_unmap", "addr": 0, "size": MIB}] * 2
                program.events += [{"action": "segment_map", "addr": 0, "size": fetched}]
            self.assertEqual("churn" in program.findings(), churn)

    def test_a_long_history_outgrows_the_small_vectors(self):
        for _ in self.program.steps(150_000):
            self.program.take(2, 512)
        leak = self.program.findings()["leak"]
        self.assertEqual((leak["count"], leak["bytes_per_step"]), (150_000, 512))

    def test_a_failure_that_the_program_got_over_is_not_the_story(self):
        for step in self.program.steps():
            if step == 5:
                self.program.fail(2, 80 << 30)
        self.assertEqual(self.program.findings()["peak"]["at"], "peak")
        self.assertIn(b"80.00 GiB failed on the way", run("-", data=self.program.pickled()).stdout)

    def test_an_optimizers_marks_give_the_steps_where_there_are_no_stacks(self):
        marks = []
        for step in self.program.steps(20):
            self.program.take(2, 4096)
            marks += [
                {"name": name, "stage": stage, "device": 0, "time_us": 3 * step + 3}
                for name in ("Optimizer.step#Adam.step", "Optimizer.zero_grad#Adam.zero_grad")
                for stage in ("START", "END")
            ]
        for number, event in enumerate(self.program.events):
            event.update(time_us=number + 1, frames=[])
        self.assertNotIn("leak", self.program.findings())
        found = report("-", data=self.program.pickled(external_annotations=marks))
        self.assertEqual(found["devices"][0]["steps"], 20)
        self.assertIn(
            b"in blocks of 4096 bytes",
            run("-", data=self.program.pickled(external_annotations=marks)).stdout,
        )

    def test_an_optimizers_marks_tell_steps_from_epochs(self):
        marks = []
        for _ in range(5):
            for _ in self.program.steps(20):
                self.program.take(2, 4096)
                marks.append(
                    {
                        "name": "Optimizer.step#SGD",
                        "stage": "END",
                        "time_us": len(self.program.events) + 1,
                    }
                )
            for line in (3, *[4] * 300):
                self.program.give(self.program.take(line))
        for number, event in enumerate(self.program.events):
            event["time_us"] = number + 1
        leak = report("-", data=self.program.pickled(external_annotations=marks))["by_kind"]["leak"]
        self.assertEqual(leak["bytes_per_step"], 4096)

    def test_growth_outside_the_allocator(self):
        self.program.take(1)
        for outside, reserved, grows in [
            (lambda i: i * 10 * MIB, lambda i: MIB, True),
            (lambda i: min(i, 30) * 50 * MIB, lambda i: MIB, False),  # Libraries load.
            (lambda i: (i > 60) * 900 * MIB, lambda i: MIB, False),
            (lambda i: i % 7 * 90 * MIB, lambda i: MIB, False),
            (lambda i: 0, lambda i: i * 100 * MIB, False),
        ]:
            used = [500 * MIB + outside(i) + reserved(i) for i in range(100)]
            samples = [[i * 10**6, used[i] + 700 * MIB, used[i], reserved(i)] for i in range(100)]
            device = {"device": 0, "total": 80 << 30, "cap": 20 << 30, "samples": samples}
            found = report(
                "-", data=self.program.pickled(kintsu={"version": 1, "devices": [device]})
            )
            self.assertEqual(found["devices"][0]["capacity"], 20 << 30)
            self.assertEqual("outside-growth" in found["by_kind"], grows)
            if grows:
                growth = found["by_kind"]["outside-growth"]
                self.assertEqual((growth["bytes"], growth["seconds"]), (740 * MIB, 74))

    def test_another_process_that_grows_is_no_finding(self):
        self.program.take(1)
        for own, says in ((600 * MIB, False), (None, True)):
            samples = [[i * 10**6, (900 + 10 * i) * MIB, own, MIB] for i in range(100)]
            device = {"device": 0, "total": 80 << 30, "cap": None, "samples": samples}
            data = self.program.pickled(kintsu={"version": 1, "devices": [device]})
            ended = run("--fail-on", "outside-growth", "-", data=data)
            self.assertEqual(ended.returncode, 0, ended.stderr)
            self.assertEqual(b"perhaps in another process" in ended.stdout, says)

    def test_a_workspace_from_the_leaking_line_is_no_part_of_the_leak(self):
        for step in self.program.steps(40):
            self.program.take(2, MIB // 2)
            if not step:
                self.program.take(2, 32 * MIB)
        self.assertEqual(self.program.findings()["leak"]["bytes"], 20 * MIB)

    def test_a_leak_that_the_end_of_main_frees_is_still_one(self):
        kept = [self.program.take(3, 100 * MIB, "__init__")]
        kept += [self.program.take(2) for _ in self.program.steps(40)]
        self.program.give(*kept)
        self.assertAlmostEqual(self.program.findings()["leak"]["bytes"], 40 * MIB, delta=MIB)

    def test_one_step_that_needs_far_more_is_named(self):
        for large, is_spike in ((8000, True), (1200, False)):
            program = Program()
            for step in range(1, 21):
                batch = program.take(1)
                program.give(program.take(2, (large if step == 13 else 1000) * MIB), batch)
            spike = {"step": 13, "bytes": 8001 * MIB, "usual_bytes": 1001 * MIB}
            self.assertEqual(program.findings()["peak"]["spike"], spike if is_spike else None)

    def test_the_failed_request_has_its_line_and_a_librarys_line_its_package(self):
        self.program.take(1, 900 * MIB)
        self.program.fail(7, 300 * MIB)
        inner = {"filename": "/env/site-packages/peft/tuners/lora.py", "line": 3, "name": "forward"}
        self.program.events[-1]["frames"].insert(0, inner)
        self.assertIn(
            b"came from train.py:7 in main, through lora.py:3 in forward (peft)\n",
            run("-", data=self.program.pickled()).stdout,
        )
        site = self.program.findings()["peak"]["failed_at"]
        self.assertEqual((site["line"], site["package"], site["module"]), (7, "peft", None))

    def test_the_variables_of_a_snapshot_stay_text(self):
        for _ in self.program.steps():
            self.program.take(2)
        added = {"version": 1, "devices": [], "holders": "held by\n  \x1b[2J" + "x" * 9000}
        said = run("-", data=self.program.pickled(kintsu=added)).stdout
        self.assertIn(b"\nheld by\n  \\x1b[2Jxxx", said)
        self.assertLess(len(said), 6000)

    def test_a_few_holes_are_blamed_for_a_failure_unless_a_leak_came_first(self):
        for leaks in (False, True):
            program = Program()
            for _ in program.steps(20):
                program.give(*[program.take(2, 100 * MIB)][leaks:])
            program.take(3, (2500 - 2000 * leaks) * MIB)
            program.fail(4, 100 * MIB)
            blocks = [
                {"size": size * MIB, "state": state}
                for size, state in ((2, "active_allocated"), (80, "inactive"))
            ]
            holed = [{"address": i << 44, "total_size": 82 * MIB, "blocks": blocks} for i in (1, 2)]
            data = program.pickled(segments=program.snapshot()["segments"] + holed)
            kinds = set(report("--capacity", "2700MiB", "-", data=data)["by_kind"])
            self.assertEqual(kinds, {"peak", "leak" if leaks else "fragmentation"})

    def test_one_graphs_pool_is_stranded_only_for_a_request_that_failed(self):
        self.program.take(1, 500 * MIB)
        for pools, fails, stranded in ((1, False, 0), (3, False, 2), (1, True, 1)):
            idle = [{"size": 1 << 30, "state": "inactive"}]
            segments = self.program.snapshot()["segments"] + [
                {
                    "address": i << 40,
                    "total_size": 1 << 30,
                    "segment_pool_id": (0, i),
                    "blocks": idle,
                }
                for i in range(1, pools + 1)
            ]
            if fails:
                self.program.fail(2, 2 * MIB)
            found = report("-", data=self.program.pickled(segments=segments))["by_kind"]
            self.assertEqual(found.get("stranded", {"bytes": 0})["bytes"], stranded << 30)

    def test_a_long_path_keeps_its_file_name(self):
        program = Program("/é" * 300 + "/train.py")
        program.take(7)
        said = run("-", data=program.pickled()).stdout.decode()
        self.assertRegex(said, r" \.\.\.[/é]+/train.py:7 ")

    def test_more_ranks_than_the_soft_limit_of_open_files(self):
        program = Program()
        program.take(7)
        with tempfile.NamedTemporaryFile() as file:
            file.write(program.pickled())
            file.flush()
            words = [os.environ["KINTSU_COMMAND"], "report", "--json", *[file.name] * 40]
            printed = subprocess.check_output(
                ["sh", "-c", 'ulimit -Sn 20; exec "$@"', "sh", *words]
            )
        self.assertEqual(len(json.loads(printed)["devices"]), 40)

    def test_names_stay_text(self):
        program = Program("\x1b[2J\udcff.py")
        program.take(1)
        self.assertIn(b"\\x1b[2J\\xed\\xb3\\xbf.py:1", run("-", data=program.pickled()).stdout)
        self.assertEqual(lines(program.findings()["peak"]), [1])


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


class Bad(unittest.TestCase):
    def test_each_is_refused_by_its_cause(self):
        good = pickle.dumps(load("pinned_segments"))
        block = {"size": 512, "state": "inactive"}
        segment = {"total_size": 512 * 10_000, "blocks": [block] * 10_000}
        loop = []
        loop.append(loop)
        for data, cause in [
            (pickle.dumps({"segments": RunsCode()}), "would run code"),
            (good[:5000], "truncated at byte 5000"),
            (b"\x80\x04" + b"(" * 100, "nested deeper than the limit of 64"),
            (b"\x80\x04" + b"N" * 2_000_000, "loose objects"),
            (b"\x80\x04X\xff\xff\xff\x7f", "string is longer"),
            (b"\x80\x04Nr\xff\xff\xff\x7f.", "bad memo"),
            (b"\x80\x04h\x07.", "never stored"),
            (pickle.dumps({"weights": [1.5]}), "no list of segments"),
            (pickle.dumps(loop), "total_size is missing"),
            (pickle.dumps([{"total_size": -1}]), "no count of bytes"),
            (pickle.dumps([{"total_size": 1 << 50}]), "over the limit"),
            (pickle.dumps([{"total_size": 1024, "blocks": [block]}]), "add up to 512 bytes"),
            (pickle.dumps({"segments": [], "device_traces": [[segment] * 10]}), "has no action"),
            (pickle.dumps([{**segment, "device": 300}]), "device 300"),
            (b'{"segments": [' + b"[" * 100, "nesting too deep"),
            (b'{"segments": [{"total_size": 5', "JSON is truncated"),
            (b"PK\x03\x04", "zip archive"),
            (b"", "it is empty"),
            (b"hello", "no memory snapshot"),
        ]:
            ended = run("-", data=data)
            self.assertEqual((ended.returncode, ended.stdout), (2, b""), cause)
            self.assertIn(cause, ended.stderr.decode())

    def test_seeded_damage_never_crashes(self):
        dice = random.Random(1)
        snapshot = load("pinned_segments")
        outcomes = collections.Counter()
        for form in (pickle.dumps(snapshot), json.dumps(snapshot).encode()):
            for _ in range(int(os.environ.get("KINTSU_TEST_SCALE", "1")) * 150):
                data = bytearray(form)
                for _ in range(dice.randint(1, 4)):
                    at, source = dice.randrange(len(data)), dice.randrange(len(data))
                    data[at] = dice.choice([data[source], dice.randrange(256), data[at] ^ 1])
                ended = run("--capacity", "4GiB", "-", data=bytes(data))
                self.assertIn(ended.returncode, (0, 2), ended.stderr)
                outcomes[ended.returncode] += 1
        self.assertGreater(min(outcomes[0], outcomes[2]), 20)


if __name__ == "__main__":
    sys.exit(unittest.main())
