"""pip, into a Python that has nothing else."""

import re
import shutil

import pytest
from install_kit import (
    STORE,
    check_binaries,
    check_jobs_without_gpu,
    check_run,
    make_venv,
    only,
    pip,
)
from user_kit import run

IMPORT = "import kintsu.attribution, kintsu._frames; print(kintsu.__file__)"


def install_and_check(what, folder, **environment):
    venv = make_venv(folder / "venv")
    run(*pip(venv), "install", "--no-cache-dir", what, folder=folder, **environment)
    assert run(venv / "bin/python", "-c", IMPORT, folder=folder).startswith(str(venv))
    check_binaries(venv / "lib")
    check_jobs_without_gpu(venv / "bin/kintsu", folder / "jobs")
    check_run(venv / "bin/kintsu")
    return venv / "bin/kintsu"


def test_from_the_wheel(tmp_path):
    install_and_check(only("*.whl"), tmp_path)


def test_from_the_source_distribution_without_the_toolkit(tmp_path, cheap):
    command = install_and_check(only("*.tar.gz"), tmp_path, **cheap)
    words = [command, "attribute", "--train", STORE, "--self-influence", "out.npy"]
    assert "built without the CUDA toolkit" in run(*words, folder=tmp_path, status=3)


def test_from_a_git_url_without_the_toolkit(tmp_path, source, cheap):
    (source / "PKG-INFO").unlink()
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "All")
    install_and_check(f"git+{source.as_uri()}", tmp_path, **cheap)


def test_all_missing_libraries_are_named_by_their_packages(tmp_path, cheap):
    hidden = f" -DCMAKE_FIND_ROOT_PATH={tmp_path} -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    environment = cheap | {"CMAKE_ARGS": cheap["CMAKE_ARGS"] + hidden}
    words = [*pip(make_venv(tmp_path / "venv")), "install", "--no-cache-dir", only("*.tar.gz")]
    said = run(*words, status=1, **environment)
    named = set(" ".join(re.findall(r"apt-get install (.*)", said)).split())
    libraries = "libdw libelf libjson-c liblzma libzstd zlib1g"
    assert named >= {f"{name}-dev" for name in libraries.split()}


@pytest.mark.parametrize("present", [(), ("cc", "as", "ld")])
def test_a_missing_compiler_is_named_by_its_package(present, source, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("make", *present):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    words = [shutil.which("cmake"), "-S", source, "-B", tmp_path / "build"]
    words += ["-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF", "-DCMAKE_BUILD_TYPE=Debug"]
    said = run("env", "-u", "CC", "-u", "CXX", f"PATH={tmp_path}/bin", *words, status=1)
    assert ("(c++, " if present else "(cc, ") in said
    assert "apt-get install gcc g++" in said
