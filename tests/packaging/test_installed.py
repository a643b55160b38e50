"""`cmake --install` and the .deb."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from install_kit import (
    CHEAP,
    HERE,
    check_binaries,
    check_jobs_without_gpu,
    check_licences,
    check_run,
    check_runpath,
    only,
)
from user_kit import BUILD, HAS_GPU, ROOT, driver, run, torch_driver


def libdir_of(prefix):
    (library,) = prefix.rglob("libkintsu.a")
    return library.parent


def check_attribution(program, folder):
    run(program, folder=folder)
    assert np.load(folder / "scores.npy").tolist() == [[5, 11], [11, 25]]


def check_find_package(prefix, folder, *flags):
    project = shutil.copytree(HERE / "project", folder / "project")
    run("cmake", "-S", project, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
    run("cmake", "--build", folder)
    assert str(libdir_of(prefix)) in run("ldd", folder / "shared")
    assert "libkintsu" not in run("ldd", folder / "static")
    check_attribution(folder / "attribute", folder)
    for name in ("shared", "static"):
        assert run(folder / name, **driver()) == "5 MiB\n"


def check_pkg_config(prefix, folder):
    def ask(*words):
        return shlex.split(run("pkg-config", *words, PKG_CONFIG_LIBDIR=libdir / "pkgconfig"))

    def build(source, *flags):
        run("cc", HERE / "project" / source, *flags, folder=folder)
        return folder / "a.out"

    libdir = libdir_of(prefix)
    rpath = f"-Wl,-rpath,{libdir}"
    assert prefix.samefile(*ask("--variable=prefix", "kintsu"))
    assert next(prefix.rglob("*preload.so")).samefile(*ask("--variable=preload", "kintsu"))
    flags = ask("--cflags", "--libs", "kintsu-attribution")
    check_attribution(build("attribute.c", *flags, rpath), folder)
    flags = ask("--cflags", "--libs", "kintsu")
    assert run(build("allocate.c", *flags, rpath), **driver()) == "5 MiB\n"
    flags = ask("--static", "--cflags", "--libs", "kintsu")
    program = build("allocate.c", "-Wl,-Bstatic", *flags, "-Wl,-Bdynamic")
    assert run(program, **driver()) == "5 MiB\n"


def test_a_project_finds_it_with_cmake(prefix, tmp_path):
    check_find_package(prefix, tmp_path)


def test_a_project_finds_it_with_pkg_config(prefix, tmp_path):
    check_pkg_config(prefix, tmp_path)


def test_the_command_does_its_jobs(prefix, tmp_path):
    assert "command's malloc: jemalloc" in run(prefix / "bin/kintsu", "--version")
    check_jobs_without_gpu(prefix / "bin/kintsu", tmp_path / "jobs")
    check_run(prefix / "bin/kintsu")


def test_the_library_and_the_command_find_the_cuda_module(prefix, tmp_path):
    if not (BUILD / "lib/kintsu_cuda.so").exists():
        pytest.skip("needs a build with the CUDA toolkit")
    libdir = libdir_of(prefix)
    flags = [f"-I{prefix}/include", f"-L{libdir}", "-lkintsu_attribution", f"-Wl,-rpath,{libdir}"]
    run("cc", HERE / "project/attribute.c", *flags, folder=tmp_path)
    store = ROOT / "tests/formats/samples/store"
    command = [prefix / "bin/kintsu", "attribute", "--train", store, "--self-influence", "out.npy"]
    for words, failure in ((["./a.out", "gpu"], 1), (command, 3)):
        log = run(*words, folder=tmp_path, status=0 if HAS_GPU else failure, LD_DEBUG="files")
        assert f"calling init: {libdir}/kintsu/" in "".join(re.findall(r".*kintsu_cuda.so", log))


def test_the_libraries_have_sonames_and_export_only_our_names(prefix):
    check_binaries(prefix)
    for name in ("libkintsu.so", "libkintsu_attribution.so"):
        assert f"[{name}.0]" in run("readelf", "--dynamic", libdir_of(prefix) / name)


def test_nothing_in_the_build_searches_the_current_folder():
    for binary in [BUILD / "bin/kintsu", *BUILD.glob("lib/*.so")]:
        check_runpath(binary)


def test_other_library_folders_work(source, cheap, tmp_path):
    build = source / "build"
    multiarch = "lib/" + run("cc", "-print-multiarch").strip()
    flags = [*CHEAP, "-DKINTSU_BUILD_TESTS=OFF", "-DKINTSU_HOST_ALLOCATOR=libc"]
    for number, libdir in enumerate((multiarch, "lib64")):
        folder = tmp_path / str(number)
        run("cmake", "-S", source, "-B", build, *flags, f"-DCMAKE_INSTALL_LIBDIR={libdir}", **cheap)
        run("cmake", "--build", build, **cheap, DESTDIR=folder)
        run("cmake", "--install", build, "--prefix", "/usr", DESTDIR=folder)
        prefix = folder / "usr"
        assert list(folder.iterdir()) == [prefix]
        assert libdir_of(prefix) == prefix / libdir
        check_run(prefix / "bin/kintsu")
        check_pkg_config(prefix, folder)
        # Debian's CMake does not look in lib64.
        check_find_package(prefix, folder, f"-Dkintsu_DIR={prefix / libdir}/cmake/kintsu")


def test_make_needs_no_root_no_check_and_no_dependency_in_the_systems_folders(source, cheap):
    """As on a cluster: apt refuses, and a library is a shared one in the user's own prefix."""
    own = source / "env"
    for name, script in {"dpkg-query": "exit 1", "apt-get": "exit 100", "sudo": "exit 1"}.items():
        (own / "bin").mkdir(parents=True, exist_ok=True)
        (own / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (own / "bin" / name).chmod(0o755)
    (own / "lib").mkdir()
    system = Path(run("cc", "-print-file-name=libjson-c.so").strip()).resolve().parent
    for library in system.glob("libjson-c.so*"):
        shutil.copy(library, own / "lib")
    (own / "lib/libjemalloc_pic.so").write_text("A shared one must be passed over.")
    flags = [*CHEAP, "-DKINTSU_HOST_ALLOCATOR=libc", "-Dkintsu__check_INCLUDE_DIR="]
    words = ["make", f"CMAKE_FLAGS={' '.join(flags)}"]
    path = f"{own}/bin:{os.environ['PATH']}"
    environment = cheap | {"PATH": path, "CMAKE_PREFIX_PATH": own, "MAKEFLAGS": ""}
    assert "Going on without them" in run(*words, folder=source, **environment)
    for binary in ("bin/kintsu", "lib/libkintsu_attribution.so"):
        assert f"{own}/lib/libjson-c" in run("ldd", source / "build" / binary)
    tests = ["ctest", "--test-dir", source / "build", "--output-on-failure"]
    assert "apt-get install check" in run(*tests, status=8)


def test_the_deb_names_what_it_needs():
    def field(name):
        return re.findall(r"(?:^|, )(\S[^\s,]*)", run("dpkg-deb", "--field", only("*.deb"), name))

    # The command's other libraries are linked statically, and the modules are optional.
    assert field("Depends") == ["libc6", "libgcc-s1", "libstdc++6"]
    assert "libopenblas0" in field("Recommends")
    assert (
        any("mpi" in name for name in field("Suggests")) == (BUILD / "lib/kintsu_mpi.so").exists()
    )
    assert "Inst kintsu" in run("apt-get", "--simulate", "--reinstall", "install", only("*.deb"))


@pytest.mark.skipif(
    not Path("/usr/share/doc/libdw-dev/copyright").exists(), reason="this system keeps no notices"
)
def test_the_deb_and_the_wheel_carry_the_licences_of_what_they_link(tmp_path):
    run("dpkg-deb", "--extract", only("*.deb"), tmp_path / "deb")
    shutil.unpack_archive(only("*.whl"), tmp_path / "wheel", "zip")
    check_licences(tmp_path / "deb")
    check_licences(tmp_path / "wheel")


def test_the_deb_installs_runs_pytorch_and_leaves_nothing(tmp_path):
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", "--log=/dev/null", "--force-not-root,bad-path,depends"]
    dpkg.append("--force-script-chrootless")
    run(*dpkg, "--install", only("*.deb"))
    assert sorted(path.name for path in root.iterdir()) == ["usr", "var"]
    assert (root / "usr/share/zsh/vendor-completions/_kintsu").exists()
    command = root / "usr/bin/kintsu"
    check_binaries(root)
    check_jobs_without_gpu(command, tmp_path / "jobs")
    check_run(command)
    check_find_package(root / "usr", tmp_path)

    script = (HERE / "train.py").read_text() + "import kintsu; print(kintsu.__file__)"
    words = [command, "run", sys.executable, "-c", script]
    printed = run(*words, PYTHONDONTWRITEBYTECODE="", **torch_driver())
    assert f"allocator: kintsu\n{libdir_of(root)}/kintsu/__init__.py\n" in printed
    assert list(root.rglob("__pycache__"))
    run(*dpkg, "--purge", "kintsu")
    assert not (root / "usr").exists()
