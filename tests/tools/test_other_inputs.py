"""Traces and RMM's logs in `kintsu report`, every history in `kintsu replay`, and `kintsu diff`."""

import gzip
import json
import os
import random
import sys
import tempfile
import unittest
from pathlib import Path

from report_kit import KNOWN, MIB, Program, report, run

TRACES = Path(__file__).parents[2] / "bench/traces"
HEADER = "Thread,Time,Action,Pointer,Size,Stream"


def rmm_log(leak, steps=40):
    """A loop of varying sizes, past midnight."""
    dice = random.Random(0)
    rows = [("allocate", 0x1000, 64 * MIB)]
    for step in range(steps):
        blocks = [(0x2000, 8 * MIB), (0x3000, dice.randint(1, 90) * 1000), (0x4000, 256)]
        rows += [("allocate", *block) for block in blocks]
        rows += [("allocate", 0x5000 + step * 256, leak)] * bool(leak)
        rows += [("free", *block) for block in blocks]
    lines = [
        f"71,{(23 + i // 60) % 24:02}:{i % 60:02}:00.000001,{action},{pointer:#x},{size},0"
        for i, (action, pointer, size) in enumerate(rows)
    ]
    return "\n".join([HEADER, *lines, ""])


class Traces(unittest.TestCase):
    def test_a_healthy_trace_has_its_steps_and_peak_and_no_sheet(self):
        found = report(TRACES / "lstm_varlen.trace.xz")
        (device,) = found["devices"]
        self.assertEqual((device["steps"], set(found["by_kind"])), (150, {"peak"}))
        self.assertEqual(
            (round(device["peak_requested"] / 2**30, 2), device["reserved"]), (8.04, None)
        )

    def test_a_leak_with_and_without_marks(self):
        for mark in ("g\n", ""):
            steps = (f"{mark}a 1 900000 0\na 2{i} 2048 0\nf 1\n" for i in range(30))
            text = "# A job\r\n\r\na 0 5000000 0\n" + "".join(steps)
            for encoding in ("utf-8-sig", "utf-16"):
                leak = report("-", data=text.upper().encode(encoding))["by_kind"]["leak"]
                self.assertEqual(leak["bytes_per_step"], 2048)
                self.assertLessEqual(leak["bytes"], 30 * 2048)

    def test_the_remedy_assumes_no_framework(self):
        steps = "".join(f"g\na 1 900000 0\na 2{i} 2048 0\nf 1\n" for i in range(30))
        text = run("-", data=steps.encode()).stdout.decode()
        self.assertIn("misses their free", text)
        self.assertNotRegex(text, "detach|backward|kintsu run|use PYTORCH")

    def test_a_mistake_is_given_with_its_line(self):
        ended = run("-", data=b"a 1 5 0\nf 2\n")
        self.assertEqual(ended.returncode, 2)
        self.assertIn(b":2: block 2 is freed, but was never allocated", ended.stderr)


class Rmm(unittest.TestCase):
    def test_steps_and_a_leak_are_found_from_sizes(self):
        for leak, kinds in ((0, {"peak"}), (768, {"peak", "leak"})):
            found = report("-", data=rmm_log(leak).encode())
            self.assertEqual((found["devices"][0]["steps"], set(found["by_kind"])), (40, kinds))
            self.assertEqual(found["devices"][0]["allocated"], 64 * MIB + 40 * leak)
        self.assertEqual(found["by_kind"]["leak"]["bytes_per_step"], 768)

    def test_the_words_are_not_pytorchs(self):
        text = run("-", data=rmm_log(768).encode()).stdout.decode()
        self.assertIn("misses their free", text)
        self.assertNotRegex(text, r"(?i)pytorch|detach|expandable|backward|kintsu run")

    def test_as_spreadsheets_save_it(self):
        log = rmm_log(768)
        rows = [line.split(",") for line in log.splitlines()]
        forms = [log.replace("\n", "\r\n").encode("utf-8-sig"), log.encode("utf-16")]
        forms += [log.replace(",", mark).encode() for mark in (";", "\t", ", ")]
        forms += [log.upper().encode(), log.rstrip().encode(), (log + ",,,,,\n").encode()]
        forms += ["\n".join(",".join(f'"{cell}"' for cell in row) for row in rows).encode()]
        forms += ["\n".join(",".join(row[:0:-1]) for row in rows).encode()]
        forms += [f"sep=,\nMy job\n\n{log}".encode()]
        expected = report("-", data=log.encode())
        for form in forms:
            self.assertEqual(report("-", data=form), expected, form[:80])

    def test_a_failure_a_null_pointer_and_a_last_row_cut_short(self):
        rows = ["1,x,allocate,(nil),0,0", "1,x,allocate failure,(nil),999,0x5a", "1,x,free,0x10"]
        found = report("-", data=(rmm_log(0) + "\n".join(rows)).encode())
        self.assertEqual(found["by_kind"]["peak"]["failed_request"], 999)
        self.assertIn("cut short", found["devices"][0]["notes"][0])

    def test_the_log_of_a_job_that_died_may_end_at_any_byte(self):
        for stream in ("0x5a", "(nil)"):
            row = f"1,x,allocate,0x10,512,{stream}"
            for length in range(1, len(row) + 1):
                (device,) = report("-", data=(rmm_log(0, 1) + row[:length]).encode())["devices"]
                added = 0 if device["notes"] else 512
                self.assertEqual(device["requested"], 64 * MIB + added, row[:length])
            self.assertEqual(device["notes"], [])

    def test_each_mistake_is_given_with_its_line(self):
        for row, cause in [
            ("1,x,allocate,0x10,1.5E+09,0", "the size must be a whole number"),
            ("1,x,allocate,zz,1,0", "the pointer must be a hexadecimal"),
            ("1,x,steal,0x10,1,0", 'the action "steal"'),
            ("1,x,free,0x10", "the row has 4 fields"),
            (f"1,x,allocate,0x10,{1 << 50},0", "a size of"),
        ]:
            ended = run("-", data=f"{HEADER}\n{row}\n".encode())
            self.assertEqual(ended.returncode, 2)
            self.assertIn(f":2: {cause}", ended.stderr.decode())


class Recordings(unittest.TestCase):
    """Small files that could keep the reader busy. Numbers are LEB128."""

    BEGUN = b"\x89KINTSU\n\1" + bytes(15) + b"\x08\0"

    def record(self, kind, *fields, text=b""):
        def number(value):
            return (
                bytes([value & 127 | 128]) + number(value >> 7) if value > 127 else bytes([value])
            )

        payload = text + b"".join(map(number, fields))
        return bytes([kind]) + number(len(payload)) + payload

    def test_records_that_are_skipped_count_towards_a_limit(self):
        filler = gzip.compress(self.record(100, text=bytes(4096)) * 4096)
        ended = run("-", data=gzip.compress(self.BEGUN) + filler * 130)
        self.assertEqual((ended.returncode, b"over 2 GiB" in ended.stderr), (2, True))

    def test_a_binary_is_opened_once_however_its_path_is_spelt(self):
        """The second path leads nowhere, so only the first one's index can serve it."""
        program = Path(os.environ["KINTSU_COMMAND"]).with_name("leaky_anonymous")
        status = program.stat()
        data = self.BEGUN
        for number, path in enumerate((program, Path("/no/such") / program.name), 1):
            data += self.record(1, text=bytes(path))
            data += self.record(2, number, 0, status.st_size, int(status.st_mtime))
        data += self.record(14, 4, 2 * MIB, 1, 1) + self.record(10, 0, 100) + self.record(9)
        self.assertEqual(report("-", data=data)["devices"][0]["notes"], [])


class OnKintsu(unittest.TestCase):
    def test_a_signed_snapshot_is_not_taken_for_expandable_segments(self):
        program = Program()
        for _ in program.steps(8):
            program.take(2)
        segments = [each | {"is_expandable": True} for each in program.snapshot()["segments"]]
        for settings, name in (({}, "pytorch-expandable"), ({"backend": "kintsu"}, "kintsu")):
            data = program.pickled(segments=segments, allocator_settings=settings)
            trials = report("-", data=data)["devices"][0]["what_if"]["trials"]
            self.assertEqual([each["allocator"] for each in trials if each["current"]], [name])
        text = run("-", data=data).stdout.decode()
        self.assertIn(".detach()", text)
        self.assertNotRegex(text, "kintsu run|use PYTORCH")


class Replay(unittest.TestCase):
    def test_a_snapshot_and_a_log_replay_to_their_peaks(self):
        for data in (rmm_log(768).encode(), (KNOWN / "graph_leak.pickle.xz").read_bytes()):
            replayed = json.loads(run("--json", "-", data=data, verb="replay").stdout)
            peak = report("-", data=data)["devices"][0]["peak_requested"]
            self.assertEqual((replayed["finished"], replayed["peak_requested"]), (True, peak))

    def test_the_model_fails_where_pytorch_did(self):
        flags = ["--allocator", "pytorch", "--limit", "4GiB", KNOWN / "pinned_segments.pickle.xz"]
        self.assertIn(b"asking for 284.00 MiB", run(*flags, verb="replay").stderr)

    def test_no_history_is_an_error(self):
        for flags in (["healthy_no_history"], ["--device", "1", "healthy"]):
            ended = run(*flags[:-1], KNOWN / f"{flags[-1]}.pickle.xz", verb="replay")
            self.assertEqual((ended.returncode, b"no history" in ended.stderr), (2, True))


class Diff(unittest.TestCase):
    def diff(self, before, after, *flags):
        with tempfile.NamedTemporaryFile() as file:
            file.write(before)
            file.flush()
            return run(*flags, file.name, "-", data=after, verb="diff")

    def test_lines_are_matched_by_their_text_and_ranked_by_their_change(self):
        first, second = Program(), Program()
        for line, size in ((1, MIB), (2, 5 * MIB), (3, MIB)):
            first.take(line, size)
        for line, size in ((4, 2 * MIB), (3, MIB), (3, 8 * MIB), (1, MIB)):
            second.take(line, size)
        (device,) = json.loads(self.diff(first.pickled(), second.pickled(), "--json").stdout)[
            "devices"
        ]
        changes = [(site["line"], site["bytes"] // MIB) for site in device["sites"]]
        self.assertEqual(changes, [(3, 8), (2, -5), (4, 2)])
        self.assertEqual([device[side]["reserved"] // MIB for side in ("before", "after")], [7, 12])
        text = self.diff(first.pickled(), second.pickled()).stdout.decode()
        self.assertIn("GPU 0: 5.00 MiB more is live.", text)
        self.assertRegex(text, r"\+8.00 MiB +1.00 MiB +9.00 MiB +\+1x  train.py:3 in main")

    def test_two_ranks_are_compared_though_their_devices_differ(self):
        program = Program()
        program.take(1)
        moved = [each | {"device": 3} for each in program.snapshot()["segments"]]
        ended = self.diff(program.pickled(), program.pickled(segments=moved, device_traces=[]))
        self.assertIn(b"GPU 3: as much is live as before.", ended.stdout)

    def test_bad_usage_and_input(self):
        healthy = KNOWN / "healthy.pickle.xz"
        for arguments, cause in [
            ([healthy], b"two files"),
            (
                [healthy, KNOWN / "second_run.oom.txt"],
                b"second_run.oom.txt: it is no memory snapshot",
            ),
            (["--csv", healthy, healthy], b"unknown flag --csv"),
        ]:
            ended = run(*arguments, verb="diff")
            self.assertEqual((ended.returncode, cause in ended.stderr), (2, True), ended.stderr)


if __name__ == "__main__":
    sys.exit(unittest.main())
