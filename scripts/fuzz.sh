#!/usr/bin/env bash
# Fuzzes parsers, each for some time: fuzz.sh SECONDS [TARGET...]. Finds go to fuzz/artifacts.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1
shift
corpus=$PWD/fuzz/corpus
pastes=crates/cli/tests/pastes
recording=crates/cli/tests/fixtures/recording-v1.drops
segments=(crates/agent/fixtures/*/*.segment)

# The JSON records of a segment, one on each line.
records() {
    local at=24 length
    while length=$(od -An -tu4 -j $at -N4 "$1" 2>/dev/null) && [[ -n $length ]]; do
        dd if="$1" iflag=skip_bytes,count_bytes skip=$((at + 8)) count=$((length)) status=none
        at=$((at + 8 + length))
    done | { zstd -dcq 2>/dev/null || true; } | jq -c .
}

seed() {
    mkdir -p "$corpus"/{text,archive,packets,recording,segment,plan}
    cp -r fuzz/seeds/* "$corpus"
    cp "$pastes"/*.txt "$corpus/text"
    cp crates/core/src/plan/tests/*.json "$corpus/plan"
    cp "$recording" "$corpus/recording"
    # Cut down to fit, since counters at zero and spare devices would take most of the mutations.
    tail -c +17 "$recording" | zstd -dcq | jq -c 'del(.snapshots[].namespaces[].devices[3:]) |
        walk(if type == "object" and length > 20 then with_entries(select(.value != 0)) else . end)
        ' >"$corpus/recording/json"
    cp "${segments[@]}" "$corpus/segment"
    records "${segments[0]}" >"$corpus/segment/json"
    tar -b1 -C "$pastes" -cf "$corpus/archive/loose" tap-tx-dropped.txt fq-flow-limit.txt
    tar -b1 -C "$pastes" -cf "$corpus/archive/sos" udp-rcvbuf-nstat.txt \
        --transform 's|.*|sosreport-a/sos_commands/networking/nstat_-zas|'
    gzip -kf "$corpus/archive/sos"
    cargo run -q --locked -p dropsleuth-packets --example simulate -- 40 "$corpus"/packets/{1,2,3} >/dev/null
    cat "$corpus"/packets/{1,2,3} >"$corpus/packets/path"
}

cargo fuzz --version >/dev/null 2>&1 || cargo install cargo-fuzz --locked
targets=("$@")
(($#)) || mapfile -t targets < <(cargo fuzz list)
seed
status=0
# Without a sanitizer it runs on stable Rust, and the parsers have no unsafe code for one to watch.
for target in "${targets[@]}"; do
    cargo fuzz run --sanitizer none --codegen-units 16 "$target" -- -max_total_time="$seconds" \
        -timeout=10 -rss_limit_mb=1024 -max_len=65536 -print_final_stats=1 || status=1
done
exit "$status"
