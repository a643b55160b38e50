"""The README's examples, as they stand there. One that this cannot check is a failure."""

import json
import re
import shlex
import shutil

import pytest
from install_kit import HERE, check_leak_summary, check_scores, make_venv, pip, write_queries
from user_kit import BUILD, HAS_GPU, MIB, ROOT, driver, run, torch_driver

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
COMMANDS = [
    words
    for language, text in BLOCKS
    for line in re.split(r"\n|&& ", text)
    if language == "sh" and (words := shlex.split(line.removeprefix("sudo "), comments=True))
]


def starting_with(program):
    found = [words for words in COMMANDS if words[0] == program]
    assert found, f"the README no longer shows {program}"
    return found


def test_each_example_is_of_a_kind_that_is_checked():
    """The one in Python is run by tests/compute/projection/test_attribute.py."""
    assert {language for language, _ in BLOCKS} <= {"sh", "c", "python", "text"}
    assert {words[0] for words in COMMANDS} <= {"apt", "make", "pip", "kintsu"}


def test_what_make_and_apt_are_given_exists():
    """They are not run here: the rest of CI does their work."""
    for words in starting_with("make"):
        assert "Nothing to be done" not in run(*words, "--dry-run", folder=ROOT, LC_ALL="C")
    for words in COMMANDS:
        if words[0] == "apt":
            assert "Inst kintsu" in run(
                "sh", "-c", f"{' '.join(words)} -s --reinstall", folder=ROOT
            )


def test_the_c_example_compiles_and_runs(prefix, tmp_path):
    (libdir,) = (path.parent for path in prefix.rglob("libkintsu.a"))
    header, library = re.search(r"include `(<.*?>)` and link with `(.*?)`", README).groups()
    (body,) = (text for language, text in BLOCKS if language == "c")
    source = f"#include {header}\n#include <stdio.h>\nint main(void) {{\n{body}}}\n"
    (tmp_path / "example.c").write_text(source)
    paths = [f"-I{prefix}/include", f"-L{libdir}", f"-Wl,-rpath,{libdir}"]
    run("cc", "-Wall", "-Werror", "example.c", *paths, library, folder=tmp_path)
    assert re.search("driver|CUDA", run(tmp_path / "a.out", CUDA_VISIBLE_DEVICES=""))
    assert run("./a.out", folder=tmp_path, KINTSU_CONF="record=run.kintsu", **driver()) == ""
    report = run(prefix / "bin/kintsu", "report", "--json", tmp_path / "run.kintsu")
    (device,) = json.loads(report)["devices"]
    assert (device["peak_requested"], device["requested"]) == (64 * MIB, 0)


def run_example(words, venv, folder):
    """Runs a line that starts with kintsu, and checks what the README says of it."""

    def kintsu(*more, **environment):
        return run("sh", "-c", script, "sh", *words, *more, folder=folder, **environment)

    script = f'. {venv}/bin/activate && exec "$@"'
    match words[1:]:
        case ["run", "python", "train.py"] | ["run", "--spill", "python", "train.py"]:
            assert "allocator: kintsu" in kintsu(**torch_driver())
        case ["record", "-o", file, "python", "train.py"]:
            assert "allocator: native" in kintsu(**torch_driver())
            assert (folder / file).exists()
        case ["report", _, "--html", page]:
            assert "train.py:8" in kintsu()
            assert "train.py" in (folder / page).read_text()
        case ["run", "./app"]:
            check_leak_summary(kintsu(**driver()))
        case ["attribute", *_]:
            has_kernels = HAS_GPU and list(venv.rglob("kintsu_cuda.so"))
            kintsu(*(() if has_kernels else ("--device", "cpu")))
            check_scores(folder)
        case _:
            pytest.fail(f"nothing here checks the README's `{shlex.join(words)}`")


def test_pip_and_then_each_command_in_turn(source, cheap, tmp_path):
    venv = make_venv(tmp_path / "venv")
    for words in starting_with("pip"):
        run(*pip(venv), *words[1:], folder=source, **cheap)
    shutil.rmtree(source)
    make_venv(venv, borrows_torch=True)

    shutil.copy(HERE / "train.py", tmp_path)
    shutil.copy(BUILD / "bin/leaking_app", tmp_path / "app")
    write_queries(tmp_path)
    for words in starting_with("kintsu"):
        run_example(words, venv, tmp_path)

    (first_line,) = re.findall(r"`(import kintsu; .*?)`", README)
    script = first_line + "\n" + (HERE / "train.py").read_text()
    assert "allocator: kintsu" in run(venv / "bin/python", "-c", script, **torch_driver())
