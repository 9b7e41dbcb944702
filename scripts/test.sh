#!/usr/bin/env bash
# Runs all tests, then lists those that were skipped. Arguments go to `cargo test`.
set -uo pipefail

log=$(mktemp)
trap 'rm -f "$log"' EXIT
cargo test --workspace --locked --no-fail-fast "$@" 2>&1 | tee "$log"
status=$?

if grep -q 'SKIPPED (' "$log"; then
    echo
    grep -o 'SKIPPED (.*' "$log" | sort -u
fi
if grep -q 'SKIPPED (needs root)' "$log"; then
    echo 'To run the tests that need root: make test SUDO_TESTS=1'
fi
exit "$status"
