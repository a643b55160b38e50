#!/bin/sh
# sanitize-projection.sh BUILD_DIR [TOOL...]
# Runs the projectors' GPU tests under each tool of compute-sanitizer. Needs a GPU with 32 GiB.
set -eu
program=$1/bin/test_projection_exact
shift
[ $# -gt 0 ] || set -- memcheck racecheck initcheck synccheck

status=0
for tool in "$@"; do
    echo "compute-sanitizer: $tool"
    CK_FORK=no CK_RUN_CASE=gpu compute-sanitizer --tool "$tool" --error-exitcode 1 "$program" ||
        status=$?
done
exit $status
