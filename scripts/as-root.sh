#!/usr/bin/env bash
# Runs a command as root, through sudo if need be, keeping PATH and our own variables.
set -euo pipefail

((EUID != 0)) || exec "$@"
kept=()
for name in PATH ${!DROPSLEUTH_@} ${!CARGO_@}; do
    kept+=("$name=${!name}")
done
exec sudo env "${kept[@]}" "$@"
