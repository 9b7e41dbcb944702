#!/usr/bin/env bash
# Runs the tracer's and collectors' tests and every lab fault on stock kernels: test-kernels.sh BINARY SERIES...
set -euo pipefail

binary=$1
shift

test_program() {
    cargo test --workspace --locked --test "$1" --no-run --message-format json |
        sed -n 's/.*"executable":"\([^"]*\/'"$1"'-[^"]*\)".*/\1/p'
}

tracer_tests=$(test_program trace)
collector_tests=$(test_program collect)
stream_tests=$(test_program live_trace)
conntrack_tests=$(test_program conntrack)

for series in "$@"; do
    echo "== Linux $series"
    DROPSLEUTH_REQUIRE_ROOT=1 "$(dirname "$0")/guest.sh" "$series" -- "$tracer_tests"
    "$(dirname "$0")/guest.sh" "$series" -- "$collector_tests" --ignored --test-threads 1
    "$(dirname "$0")/guest.sh" "$series" -- "$binary" lab run --all
    [[ $series != 6.1 ]] || "$(dirname "$0")/guest.sh" "$series" -- "$conntrack_tests" kernel:: --include-ignored --test-threads 1
    [[ $series != 6.1 ]] || "$(dirname "$0")/racy-tap.sh" -- "$binary" lab run tap-phantom-full --check
    # These need kprobes, the racy module, or the fentry that stands in for a newer tracepoint.
    [[ $series != 6.1 ]] || "$(dirname "$0")/racy-tap.sh" -- "$stream_tests" --include-ignored \
        --test-threads 1 early_check really_full takes_the_probes almost_full
done
