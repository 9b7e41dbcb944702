#!/usr/bin/env bash
# Runs the console blocks of a page with the dropsleuth on PATH, and looks for the output that they
# show: walk-through.sh PAGE. Numbers may differ; the lab's --check holds them against the truth.
set -euo pipefail
: "${DROPSLEUTH_DISPOSABLE_HOST:?run this in a guest, as docs/incidents.md shows}"
page=$(realpath "$1")
cd "$(mktemp -d)"
status=0

# On one line, without table padding or the value of any number.
plain() {
    tr -s '[:space:]' ' ' | sed -E 's/[0-9]+([,.][0-9]+)*/N/g; s/N packets/N packet/g; s/^ | $//g'
}

# A "$ " line is typed on the host, and the "lab# " lines after it in the shell that it opens.
run() {
    local started=$SECONDS output line missing=()
    [[ -n $command ]] || return 0
    # Status 1 only means that loss was found.
    output=$(bash -c "${command#sudo }" <<<"trap '((\$? == 1)) || exit 2' ERR"$'\n'"$inner" 2>&1) ||
        (($? == 1)) || missing+=("(it failed)")
    for line in "${shown[@]}"; do
        # "..." stands for anything, and nothing else is a pattern.
        line=$(plain <<<"$line" | sed -E 's/[][*?\\(]/\\&/g; s/ ?\.\.\. ?/*/g')
        [[ $(plain <<<"$output") == *$line* ]] || missing+=("$line")
    done
    if ((${#missing[@]})); then
        printf 'FAILED %3d s  %s\n%s\n' $((SECONDS - started)) "$command" "$output"
        printf 'missing: %s\n' "${missing[@]}"
        status=1
    else
        printf 'ok     %3d s  %s\n' $((SECONDS - started)) "$command"
    fi
}

command='' inner='' shown=()
# shellcheck disable=SC2016
while IFS= read -r line <&3; do
    case $line in
    '$ '*) run && command=${line#'$ '} inner='' shown=() ;;
    'lab# '*) inner+=${line#'lab# '}$'\n' ;;
    '```'* | ... | '') ;;
    *) shown+=("$line") ;;
    esac
done 3< <(sed -n '/^```console$/,/^```$/p' "$page")
[[ -n $command ]] || status=1
run
exit "$status"
