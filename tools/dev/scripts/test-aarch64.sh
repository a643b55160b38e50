#!/bin/sh
# test-aarch64.sh JOBS
# Cross-compiles the libraries and the command, and runs the core's tests and tests/cross under qemu.
set -eu
jobs=$1
cd "$(dirname "$0")/../../.."

if ! tools/dev/scripts/get-aarch64-libraries.sh; then
    # Ubuntu keeps arm64 in another archive. Anywhere else, this is a failure.
    if grep -qsx ID=debian /etc/os-release; then exit 1; fi
    echo "SKIPPED aarch64: this machine's package sources have no arm64 libraries"
    exit 0
fi

# The stand-in driver needs only cuda.h, which is the same for every architecture.
tools/dev/scripts/make-venv.sh .deps/cuda tools/dev/scripts/cuda-requirements.txt
header=$(find "$PWD/.deps/cuda" -name cuda.h)
cmake --preset aarch64 -DKINTSU_CUDA_HEADERS="${header%/*}"

cmake --build build-aarch64 --parallel "$jobs" --target cross_programs
# qemu takes memory for each address that a test reserves. A test that reserves too many has to
# fail by itself, before the host runs out.
# shellcheck disable=SC3045
ulimit -d $((4 << 20))
# The longest cases would take minutes under qemu.
CK_EXCLUDE_TAGS=long ctest --test-dir build-aarch64 --parallel "$jobs" --output-on-failure \
    --no-tests=error --tests-regex "$(cat build-aarch64/tests/cross/tests.regex)"
grep '^SKIPPED' build-aarch64/Testing/Temporary/LastTest.log | sort -u
