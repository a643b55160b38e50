"""Each file in samples/ is still read, and what is written today still looks like it.

Never replace a sample: users have such files. A new version of a format gets one more.
"""

import json
import pickle
import shutil
import struct

import numpy as np
import pytest
import writers
from user_kit import MIB, run
from writers import COMMAND, LAYERS, ROWS, SAMPLES

# ---- Shapes of plain data ----


def shape(value, path=""):
    """Each path through it, and the type at its end. A list's items share a path."""
    found = {path} if value is None else {path, f"{path}: {type(value).__name__}"}
    if isinstance(value, dict):
        return found.union(*(shape(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(shape(item, f"{path}[]") for item in value))
    return found


def differences(old, new, may_change=(), path=""):
    """Fields may be added. Under the keys in `may_change`, only the shape has to stay."""
    if path.rpartition(".")[2] in may_change:
        return sorted(shape(old, path) - shape(new, path))
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(f"{path}.{key}", old[key], new.get(key, ...)) for key in old]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = [(f"{path}[]", *pair) for pair in zip(old, new, strict=True)]
    else:
        return [] if (type(old), old) == (type(new), new) else [f"{path}: {old!r}, now {new!r}"]
    gone = [f"{at} is gone" for at, _, after in pairs if after is ...]
    return gone or [each for at, a, b in pairs for each in differences(a, b, may_change, at)]


def test_the_comparison_allows_additions_and_nothing_else():
    old = {"size": 1, "none": None, "free": [{"bytes": 2}]}
    assert differences(old, old | {"more": 3, "free": [{"bytes": 4, "more": 5}]}, ["free"]) == []
    for change in ({"size": 2}, {"size": 1.0}, {"free": [{"size": 2}]}, {"free": [{"bytes": ""}]}):
        assert differences(old, old | change, ["free"])
    assert differences(old, {"size": 1, "free": old["free"]}, ["none"])


# ---- Recordings and snapshots ----

# The writer; the peak and the end in MiB, and the blocks at the end, as its program has them.
HISTORIES = {
    "c.kintsu": (writers.c_recording, 240, 128, 7),
    "foreign.kintsu": (writers.foreign_recording, 23, 15, 5),
    "python.kintsu": (writers.python_recording, 26, 18, 6),
    "memory.pickle": (writers.snapshot, 26, 18, 8),  # A snapshot lists its two holes too.
}

# Of the kinds of record that the program alone decides, the fields that it does.
PROGRAMS_FIELDS = {8: (), 9: (0, 1), 10: (1, 3, 5), 12: (3,), 17: (0, 3), 18: (0,), 21: ()}


def check_history(path):
    _, peak, end, blocks = HISTORIES[path.name]
    report = json.loads(run(COMMAND, "report", "--json", path))
    (device,) = report["devices"]
    found = (device["peak_requested"], device["requested"], device["blocks"])
    assert found == (peak * MIB, end * MIB, blocks)
    sites = [site for finding in report["findings"] for site in finding.get("sites", ())]
    lines = {(site["file"], site["line"], site["function"]) for site in sites}
    if path.name in ("python.kintsu", "memory.pickle"):
        assert ("train.py", 5, "step") in lines
    return device


def take_number(data):
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            return value
    return None


def decode(path):
    """By docs/recording.md, and not by the code that is being checked."""
    magic, version = struct.unpack_from("<8sI", path.read_bytes())
    records, data = [], iter(path.read_bytes()[24:])
    while kind := next(data, 0):
        payload = iter([next(data) for _ in range(take_number(data))])
        if kind in PROGRAMS_FIELDS:
            fields = [*iter(lambda: take_number(payload), None), *[0] * 6]  # noqa: B023
            records.append((kind, *(fields[index] for index in PROGRAMS_FIELDS[kind])))
    return magic, version, records


@pytest.mark.parametrize("name", HISTORIES)
def test_an_old_history_is_read(name):
    check_history(SAMPLES / name)


@pytest.mark.parametrize("name", [name for name in HISTORIES if name.endswith(".kintsu")])
def test_a_new_recording_has_the_same_records(name, tmp_path):
    HISTORIES[name][0](tmp_path)
    check_history(tmp_path / name)
    assert decode(tmp_path / name) == decode(SAMPLES / name)


def test_a_new_snapshot_has_the_same_extra_key(tmp_path):
    writers.snapshot(tmp_path)
    old, new = (pickle.loads((each / "memory.pickle").read_bytes()) for each in (SAMPLES, tmp_path))
    assert differences(old["kintsu"], new["kintsu"], ("pid", "torch", "total", "samples")) == []
    for snapshot in (old, new):
        (device,) = snapshot["kintsu"]["devices"]
        time_us, device_used, _, reserved = device["samples"][-1][:4]
        assert abs(time_us - snapshot["device_traces"][0][-1]["time_us"]) < 1e9
        assert device_used <= device["total"]
        assert reserved == sum(each["total_size"] for each in snapshot["segments"])


def test_the_extra_key_of_an_old_snapshot_is_read():
    (device,) = pickle.loads((SAMPLES / "memory.pickle").read_bytes())["kintsu"]["devices"]
    assert check_history(SAMPLES / "memory.pickle")["capacity"] == device["total"]


# ---- Attribution ----


def preconditioned(damping):
    parts = []
    for layer in np.hsplit(np.float64(ROWS), [LAYERS["first"]]):
        gram = layer.T @ layer / len(layer)
        shift = damping * np.trace(gram) / len(gram) * np.eye(len(gram))
        parts.append(np.linalg.solve(gram + shift, layer.T).T)
    return np.hstack(parts)


def assert_close(found, wanted):
    assert (found.dtype, found.shape) == (np.float32, wanted.shape)
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["store", "store-bfloat16"])
def test_an_old_store_is_read(name):
    found = writers.attribution.ifvp(SAMPLES / name, device="cpu")
    assert_close(found, preconditioned(0.1))


def test_a_new_store_is_the_same(tmp_path):
    writers.stores(tmp_path)
    for new in (tmp_path / "store", tmp_path / "store-bfloat16"):
        old = SAMPLES / new.name
        assert (new / "gradients.npy").read_bytes() == (old / "gradients.npy").read_bytes()
        assert (
            differences(*(json.loads((each / "store.json").read_text()) for each in (old, new)))
            == []
        )


def test_new_outputs_are_the_same(tmp_path):
    writers.outputs(tmp_path)
    for name in ("scores.npy", "self.npy", "ifvp.npy"):
        assert_close(np.load(tmp_path / name), np.load(SAMPLES / name))
    old, new = np.load(SAMPLES / "top.npy"), np.load(tmp_path / "top.npy")
    assert (new.dtype, new["row"].tolist()) == (old.dtype, old["row"].tolist())
    assert_close(new["score"], old["score"])


def test_a_run_goes_on_from_an_old_checkpoint(tmp_path):
    shutil.copytree(SAMPLES / "resumed.npy.work", tmp_path / "resumed.npy.work")
    shutil.copy(SAMPLES / "resumed.npy.partial", tmp_path)
    seen = []
    with pytest.warns(UserWarning, match="going on from the checkpoint"):
        found = writers.score_in_chunks(tmp_path, seen.append)
    assert (seen[0].stage, seen[0].done >= 4) == ("gram", True)
    assert_close(found, preconditioned(0.1) @ ROWS[:3].T)


def test_a_new_checkpoint_has_the_same_header(tmp_path):
    writers.checkpoint(tmp_path)
    (old,), (new,) = (each.glob("resumed.npy.work/*.checkpoint-?") for each in (SAMPLES, tmp_path))
    # Up to the stamp: the magic, the version, the job, the plan, the budget and the serial.
    assert (new.name, new.read_bytes()[:48]) == (old.name, old.read_bytes()[:48])
    assert new.stat().st_size == old.stat().st_size


# ---- JSON ----

# What a better analysis, allocator or plan would change, and what depends on the machine.
MAY_CHANGE = {
    "report": "findings what_if notes",
    "report-oom": "findings what_if notes timeline",
    "diff": "label library",
    "replay": """peak_reserved ratio at_peak driver_calls last_step_with_calls calls_per_step waits
        views_built views_reused smallest_limit steady_limit limits_tried seconds""",
    "replay-failure": "message seconds",
    "plan": "chunk_rows peak_bytes read_bytes written_bytes scratch_bytes",
    "doctor": "in_container",
}


def test_new_json_has_every_field_of_the_old(tmp_path):
    writers.json_outputs(tmp_path)
    assert {path.stem for path in SAMPLES.glob("*.json")} == set(MAY_CHANGE)
    for name, may_change in MAY_CHANGE.items():
        old, new = (json.loads((each / f"{name}.json").read_text()) for each in (SAMPLES, tmp_path))
        assert differences(old, new, may_change.split()) == [], name
