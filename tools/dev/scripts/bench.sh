#!/bin/sh
# bench.sh BUILD_DIR
# Runs every benchmark that this machine can, even after one has missed a target.
set -eu
build=$(cd "$1" && pwd)
cd "$(dirname "$0")/../../.."

driver=$(tools/dev/scripts/find-driver.sh "$build")
set -- --driver "$driver" --kintsu "$build/bin/kintsu"
if [ "$driver" = cuda ] && python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    set -- "$@" --peers
fi

status=0
python3 bench/memory.py "$@" || status=$?
echo
python3 bench/sweep.py --kintsu "$build/bin/kintsu" || status=$?
echo
python3 bench/report.py --kintsu "$build/bin/kintsu" || status=$?
echo
if [ "$driver" = cuda ] && [ -x "$build/bin/kintsu_speed" ]; then
    python3 bench/speed/run.py --program "$build/bin/kintsu_speed" || status=$?
else
    echo "Timing the peers needs a GPU and the CUDA toolkit. This is kintsu on the simulated driver."
    "$build/bin/kintsu_speed_sim" all || status=$?
fi
if [ "$driver" = cuda ] && cmake --build "$build" --target loops loops_with_header >/dev/null; then
    python3 bench/drop_in/time_loops.py --build "$build" || status=$?
else
    echo "SKIPPED bench/drop_in/time_loops.py: it needs a GPU and the CUDA toolkit"
fi
if [ "$driver" = cuda ] && python3 -c 'import kintsu, peft, torch_geometric, torchvision' 2>/dev/null; then
    python3 bench/jobs/compare.py || status=$?
    python3 bench/jobs/spill.py || status=$?
    python3 bench/jobs/split.py "$build/bin/kintsu" || status=$?
    python3 bench/jobs/turns.py || status=$?
    python3 bench/jobs/watch.py || status=$?
else
    echo "SKIPPED bench/jobs: it needs a GPU, and the packages that compare.py names"
fi
if [ "$driver" = cuda ] && python3 -c 'import kintsu, torch' 2>/dev/null; then
    for benchmark in adapter_latency memory_needed pinned recording attribution/caching attribution/speed attribution/level attribution/projection; do
        python3 "bench/$benchmark.py" || status=$?
    done
else
    echo "SKIPPED the benchmarks of the adapter, memory needed, recording and attribution: they need a GPU, PyTorch and kintsu's package"
fi
exit $status
