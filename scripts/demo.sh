#!/bin/sh
# demo.sh BUILD_DIR
set -eu
build=$(cd "$1" && pwd)
cd "$(dirname "$0")/../bench/traces"

driver=$(../../scripts/find-driver.sh "$build")
if [ "$driver" = cuda ]; then
    echo "Replaying twelve PyTorch jobs on the GPU, with every byte filled and checked."
else
    echo "No usable GPU, so replaying twelve PyTorch jobs on the simulated driver."
fi
echo
"$build/bin/kintsu" replay --driver "$driver" --verify -- *.trace.xz
