#!/usr/bin/env bash
# Compiles the BPF programs as a build for arm64 would, with no header of this host in reach.
set -euo pipefail
cd "$(dirname "$0")/.."

headers=$(mktemp -d)
trap 'rm -r "$headers"' EXIT
libbpf=$(cargo metadata --locked --format-version 1 --filter-platform "$(rustc --print host-tuple)" |
    jq -r '.packages[] | select(.name == "libbpf-sys").manifest_path')
ln -s "${libbpf%/*}/libbpf/src" "$headers/bpf"
for program in crates/linux/src/bpf/*.bpf.c; do
    "${CLANG:-clang}" -target bpf -D__TARGET_ARCH_arm64 -mcpu=v2 -O2 -g -Wall -Werror -nostdinc \
        -I "$headers" -c "$program" -o /dev/null
done
