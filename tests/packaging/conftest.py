import os

import pytest
from install_kit import CHEAP, only
from user_kit import BUILD, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The build, installed and then moved."""
    first = tmp_path_factory.mktemp("installed") / "first"
    run("cmake", "--install", BUILD, "--prefix", first)
    return first.rename(first.with_name("moved"))


@pytest.fixture(scope="session")
def cheap(tmp_path_factory):
    """The environment for a build without the toolkit. ccache sees the same paths in each."""
    return {
        "CC": "cc",
        "CXX": "c++",
        "CMAKE_ARGS": " ".join(CHEAP),
        "CMAKE_BUILD_PARALLEL_LEVEL": os.cpu_count(),
        "CMAKE_GENERATOR": "Unix Makefiles",
        "SKBUILD_BUILD_DIR": "build",
        "SKBUILD_CMAKE_BUILD_TYPE": "Debug",
        "TMPDIR": tmp_path_factory.mktemp("pip"),
        "CCACHE_BASEDIR": tmp_path_factory.getbasetemp(),
        "CCACHE_DIR": tmp_path_factory.mktemp("ccache"),
    }


@pytest.fixture
def source(tmp_path):
    """A copy of the project, with no build in it."""
    folder = tmp_path / "source"
    folder.mkdir()
    run("tar", "--extract", "--strip-components=1", "--file", only("*.tar.gz"), folder=folder)
    return folder
