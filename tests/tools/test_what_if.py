"""The replays in `kintsu report`, and the advice that follows from them."""

import json
import random
import sys
import unittest

from report_kit import GIB, KNOWN, MIB, Program, known, report, run


def what_if(found):
    return found["devices"][0]["what_if"]


def trial(found, **wanted):
    wanted = {"max_split_size": None, "frees_early": False} | wanted
    (one,) = [each for each in what_if(found)["trials"] if wanted.items() <= each.items()]
    return one


class Recorded(unittest.TestCase):
    def test_the_model_of_the_recorded_allocator_reserves_what_it_did(self):
        for name in (
            "healthy",
            "graph_leak",
            "carry_over",
            "carry_over_expandable",
            "repeated_runs",
        ):
            found = known(name)
            self.assertEqual(
                trial(found, current=True)["peak_reserved"],
                found["devices"][0]["peak_reserved"],
                name,
            )

    def test_the_advice(self):
        for name, advice, setting in [
            ("healthy", "stay", None),
            ("stranded_streams", "share", "kintsu run"),
            ("carry_over", "switch", "kintsu run"),
            ("pinned_segments", "switch", "expandable_segments:True"),
            ("activation_peak", "no-help", None),
            ("second_run", "no-help", None),
        ]:
            found = what_if(known(name))
            self.assertEqual((found["advice"], found["setting"]), (advice, setting), name)
            capacities = [each["capacity"] for each in found["trials"]]
            self.assertEqual(capacities, sorted(capacities))
        self.assertIsNone(what_if(known("healthy_no_history")))

    def test_no_allocator_saves_a_forward_pass_even_without_the_message(self):
        self.assertIn(b"No allocator would help", run(KNOWN / "activation_peak.pickle.xz").stdout)

    def test_a_leak_bounds_what_a_better_allocator_gains(self):
        self.assertIn(what_if(known("pinned_segments"))["steps_gained"], (10, 11))

    def test_each_capacity_is_one_that_a_replay_finishes_in(self):
        path = KNOWN / "pinned_segments.pickle.xz"
        for each in what_if(report(path))["trials"]:
            flags = ["--allocator", each["allocator"]]
            if each["max_split_size"]:
                flags += ["--max-split-size", each["max_split_size"]]
            for limit, status in ((each["capacity"], 0), (each["smallest"] - 32 * MIB, 1)):
                ended = run(*flags, "--limit", limit, path, verb="replay")
                self.assertEqual(ended.returncode, status, (each, ended.stderr))

    def test_deleting_the_carry_over_saves_about_its_size(self):
        found = known("carry_over")
        early = trial(found, allocator="pytorch", frees_early=True)
        saved = trial(found, current=True)["capacity"] - early["capacity"]
        self.assertAlmostEqual(saved / found["by_kind"]["carry-over"]["bytes"], 1, delta=0.25)

    def test_a_partial_history_is_said_to_understate(self):
        self.assertEqual(
            [what_if(known(name))["partial"] for name in ("carry_over", "carry_over_wrapped")],
            [False, True],
        )
        self.assertIn(b"understates", run(KNOWN / "carry_over_wrapped.pickle.xz").stdout)


class MadeUp(unittest.TestCase):
    def setUp(self):
        random.seed(0)
        self.program = Program()

    def advice(self, capacity):
        return what_if(report("--capacity", capacity, "-", data=self.program.pickled()))

    def test_a_failed_step_is_taken_to_end_as_the_earlier_ones_did(self):
        for size in [100 * MIB] * 8:
            self.program.give(*[self.program.take(line, size) for line in (1, 2, 3, 4)])
        self.program.take(1, GIB)
        self.program.fail(2, GIB)
        self.assertEqual(self.advice("3GiB")["advice"], "no-help")
        self.assertAlmostEqual(self.advice("3GiB")["need"] / GIB, 4, delta=0.1)
        self.assertEqual(self.advice("5GiB")["advice"], "switch")

    def test_an_earlier_higher_peak_is_not_added_to_the_failed_step(self):
        for size in [100 * MIB] * 4 + [1100 * MIB] + [100 * MIB] * 4:
            self.program.give(*[self.program.take(line, size) for line in (1, 2, 3, 4)])
        self.program.take(1, GIB)
        self.program.fail(2, GIB)
        self.assertAlmostEqual(self.advice("5GiB")["need"] / MIB, 4400, delta=100)

    def test_a_climb_is_extended(self):
        for _ in range(12):
            self.program.take(1, GIB, "forward")
        self.program.fail(1, GIB, "forward")
        self.assertEqual(self.advice("14GiB")["advice"], "no-help")
        text = run("--capacity", "20.5GiB", "-", data=self.program.pickled()).stdout
        self.assertIn(b"only if that line runs at most 7 more times", text)

    def test_a_request_beyond_any_device(self):
        self.program.take(1)
        self.program.fail(2, 1 << 60)
        ended = run("--capacity", "80GiB", "-", data=self.program.pickled())
        self.assertIn(b"the request alone is too large", ended.stdout)

    def test_a_graphs_pool_counts_whole_and_from_its_start(self):
        self.program.give(self.program.take(1, 3 * GIB))
        self.program.events.append({"action": "segment_alloc", "addr": 1 << 32, "size": GIB})
        for action in ("alloc", "free_completed"):
            self.program.events.append({"action": action, "addr": 1 << 32, "size": 512 * MIB})
        self.program.give(self.program.take(2, 2560 * MIB))
        pool = {"address": 1 << 32, "total_size": GIB, "segment_pool_id": (0, 1)}
        pool["blocks"] = [{"size": GIB, "state": "inactive"}]
        ended = run("--json", "-", data=self.program.pickled(segments=[pool]), verb="replay")
        self.assertEqual(json.loads(ended.stdout)["peak_requested"], 3584 * MIB)

    def test_of_a_long_history_the_part_around_the_peak_is_replayed(self):
        for step in self.program.steps(200_000):
            if step == 1000:
                self.program.give(self.program.take(2, 9 * GIB))
        found = self.advice("80GiB")
        self.assertEqual((found["events"], found["partial"]), (300_000, False))
        self.assertGreater(found["trials"][0]["capacity"], 9 * GIB)


if __name__ == "__main__":
    sys.exit(unittest.main())
