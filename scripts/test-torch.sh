#!/bin/sh
# test-torch.sh BUILD_DIR JOBS
# Installs PyTorch and this package into .deps/torch, and runs tests/torch: on the GPU if there is
# one, and otherwise over the simulated driver. Then runs attribution's tests, on the GPU or the
# CPU, and compiles the adapter for other PyTorch releases.
set -eu
build=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."

venv=$PWD/.deps/torch
scripts/make-venv.sh "$venv" scripts/torch-requirements.txt
"$venv/bin/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps .
export KINTSU_CACHE="$build/adapters"

simulated=$build/sim-cuda
if [ "$(scripts/find-driver.sh "$build")" = cuda ]; then
    "$venv/bin/python" -m pytest --quiet --numprocesses "$2"
elif [ -d "$simulated" ]; then
    LD_PRELOAD=$simulated/libkintsu.so.0 LD_LIBRARY_PATH=$simulated \
        "$venv/bin/python" -m pytest --quiet --numprocesses "$2"
else
    echo "SKIPPED tests/torch: they need a GPU, or the CUDA toolkit's headers to simulate one"
fi
"$venv/bin/python" -m pytest --quiet --numprocesses "$2" tests/projection tests/engine
"$venv/bin/python" scripts/check_adapter.py 2.8.0 2.11.0 2.16.0
