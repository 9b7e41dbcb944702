#!/bin/bash
# Makes the recordings that the snapshot tests read: scripts/record-faults.sh FAULT...
# Needs root, jq and zstd. Run it through scripts/guest.sh for a fault that changes the host.
set -euo pipefail
cd "$(dirname "$0")/.."

binary=${DROPSLEUTH:-target/debug/dropsleuth}
folder=${RECORDINGS:-crates/cli/tests/snapshots/recordings}
header_bytes=16

# The lab watches only its own namespaces, but a recording also names the host and its busy processes.
without_the_host='
    .host |= {name: "lab", kernel: (.kernel | capture("(?<it>[0-9]+[.][0-9]+)").it + ".0"),
              os: "Linux", boot_id: "1", uptime: 3600, cpus, page_size}
    | (.snapshots[].machine.tasks? // empty) |= map(select(
        .holds_tap or .vm or (.process.name | test("^(dropsleuth|sha256sum|vhost-[0-9]+)$"))))'

raw=$(mktemp -d)
trap 'rm -r "$raw"' EXIT
status=0
for fault in "${@:?name at least one fault}"; do
    if ! "$binary" lab run "$fault" --check --save "$raw/$fault" >/dev/null; then
        status=1
        continue
    fi
    {
        head -c "$header_bytes" "$raw/$fault"
        tail -c "+$((header_bytes + 1))" "$raw/$fault" | zstd -d | jq -c "$without_the_host" | zstd -9
    } >"$folder/$fault.drops"
done
exit "$status"
