# shellcheck shell=bash
# Helpers for the benchmarks. Source this file, call `isolate "$@"`, and end with `finish`.

set -euo pipefail
export LC_ALL=C

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
dropsleuth=${DROPSLEUTH_BINARY:-$repository/target/release/dropsleuth}
missed=0

fail() {
    echo "$0: $*" >&2
    exit 2
}

[[ -x $dropsleuth ]] || fail "$dropsleuth is missing; run 'make bench'"

# Starts the script again in network and mount namespaces of its own, which end with it.
# Sets `scratch` to a directory that is removed at the end.
isolate() {
    ((EUID == 0)) || fail "needs root"
    [[ -v BENCH_ISOLATED ]] || BENCH_ISOLATED=1 exec unshare --net --mount "$0" "$@"
    ip link set lo up
    mkdir -p /run/netns
    mount -t tmpfs tmpfs /run/netns
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
}

# For bpftrace. Only this script's mount namespace sees it.
mount_tracefs() {
    mount -t tmpfs tmpfs /sys/kernel/debug
    mkdir /sys/kernel/debug/tracing
    mount -t tracefs tracefs /sys/kernel/debug/tracing
    mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing
}

# Prints the value of an arithmetic expression with fractions.
calculate() {
    awk "BEGIN { print ($1) }"
}

# median FILE: of one number on each line.
median() {
    sort -g "$1" | awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'
}

# at_most WHAT VALUE LIMIT
at_most() {
    local verdict=ok
    (($(calculate "$2 <= $3"))) || verdict=MISSED missed=1
    printf '%-52s %9.2f   at most %-6s %s\n' "$1" "$2" "$3" "$verdict"
}

# ratio_at_most WHAT OURS PEERS LIMIT
ratio_at_most() {
    (($(calculate "$3 > 0"))) || fail "$1: the peer measured $3; the machine is too noisy"
    at_most "$(printf '%s: %.0f against %.0f' "$1" "$2" "$3")" "$(calculate "$2 / $3")" "$4"
}

finish() {
    exit "$missed"
}
