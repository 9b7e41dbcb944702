#!/usr/bin/env bash
# Runs the tracer's tests and every lab fault on stock kernels: test-kernels.sh BINARY SERIES...
set -euo pipefail

binary=$1
shift
tracer_tests=$(cargo test --workspace --locked --test trace --no-run --message-format json |
    sed -n 's/.*"executable":"\([^"]*\/trace-[^"]*\)".*/\1/p')

for series in "$@"; do
    echo "== Linux $series"
    DROPSLEUTH_REQUIRE_ROOT=1 "$(dirname "$0")/guest.sh" "$series" -- "$tracer_tests"
    "$(dirname "$0")/guest.sh" "$series" -- "$binary" lab run --all
done
