#!/usr/bin/env bash
# The agent watches a whole host while namespaces and devices come, lose packets in storms, and go.
# That host is a QEMU guest, so that nothing else is traced.
# shellcheck source=benches/lib.sh
source "$(dirname "$0")/lib.sh"

rounds=${DROPSLEUTH_SOAK_ROUNDS:-300}
if [[ ! -v DROPSLEUTH_DISPOSABLE_HOST ]]; then
    exec "$repository/scripts/guest.sh" 6.12 --timeout $((120 + 10 * rounds)) -- "$0"
fi

scratch=$(mktemp -d)
cc -O2 -o "$scratch/storm" "$repository/benches/storm.c"
"$dropsleuth" agent --state-dir "$scratch/state" 2>"$scratch/log" &
agent=$!
trap 'kill $agent; rm -rf "$scratch"' EXIT

# The sum of the series that begin with this.
metric() {
    curl --silent --fail --noproxy '*' --retry 60 --retry-connrefused --retry-delay 1 127.0.0.1:9742/metrics |
        awk -v name="dropsleuth_$1" 'index($0, name) == 1 { sum += $NF } END { printf "%.0f\n", sum }'
}

catch_up() {
    local wanted=$(($(metric ticks_total) + 3))
    for _ in $(seq 120); do
        (($(metric ticks_total) < wanted)) || return 0
        sleep 0.5
    done
    fail "the agent has stopped: $(<"$scratch/log")"
}

# The least of some looks, since a reading holds a few for a moment.
descriptors() {
    for _ in 1 2 3 4 5; do
        find "/proc/$agent/fd" -mindepth 1 | wc -l
        sleep 0.1
    done | sort -n | head -n 1
}

# Each namespace lives for three rounds, so several come and go at a time.
round() {
    local name=soak$1 net=10.$(($1 / 250)).$(($1 % 250)) lost
    ip -batch - <<<"netns add $name
        link add $name up type veth peer name eth0 netns $name
        addr add $net.1/24 dev $name"
    ip -n "$name" -batch - <<<"link set lo up
        addr add $net.2/24 dev eth0
        link set eth0 up"
    ip netns exec "$name" "$scratch/storm" $((5000 + RANDOM % 10000)) "$scratch/result"
    read -r _ lost _ <"$scratch/result"
    ((overflowed += lost, unheard += 20))
    for port in {1..20}; do echo >"/dev/udp/$net.2/$((2000 + $1 * 20 + port))"; done
    (($1 <= 3)) || ip netns del "soak$(($1 - 3))"
}

RANDOM=1 overflowed=0 unheard=0
sysctl -qw net.ipv6.conf.default.disable_ipv6=1
catch_up
for ((n = 1; n <= rounds; n++)); do
    round $n
    if ((n == rounds / 2)); then
        catch_up
        memory=$(metric resident_memory_bytes) open=$(descriptors)
    fi
done
catch_up

"$dropsleuth" history --state-dir "$scratch/state" --since 1d --json >"$scratch/report" || (($? == 1))
miscounted=0
for truth in "udp-rcvbuf-overflow $overflowed" "udp-no-listener $unheard"; do
    read -r cause lost <<<"$truth"
    recorded=$(jq --arg cause "$cause" '[.findings[] | select(.cause == $cause).packets] | add // 0' "$scratch/report")
    for counted in "$recorded" "$(metric "lost_packets_total{cause=\"$cause\"")"; do
        ((counted == lost)) || echo "$cause: $lost were lost, and $counted counted"
        miscounted=$((miscounted + (counted > lost ? counted - lost : lost - counted)))
    done
done

echo "$rounds namespaces lost $((overflowed + unheard)) packets in $SECONDS s; $((memory >> 20)) MiB at half time"
at_most "packets miscounted, in history and metrics" "$miscounted" 0
at_most "descriptors more than at half time" $(($(descriptors) - open)) 0
# In a short run, the agent's bounded tables are still filling.
((rounds < 200)) || at_most "memory (half time)" "$(calculate "$(metric resident_memory_bytes) / $memory")" 1.1
finish
