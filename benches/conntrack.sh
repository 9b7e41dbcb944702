#!/bin/bash
# conntrack show beside conntrack -L on full tables, the lazy table beside a hash map, and how the
# time of a plan grows with its load.
# shellcheck source=benches/lib.sh
source "$(dirname "$0")/lib.sh"

rounds=7

# measure NAME COMMAND...: adds its milliseconds of CPU and of waiting, and its peak KiB, to files.
measure() {
    local name=$1 TIMEFORMAT='%3U + %3S;%3R' times
    shift
    times=$({ time /usr/bin/time -a -o "$scratch/$name.kib" -f %M "$@" &>/dev/null; } 2>&1)
    calculate "(${times%;*}) * 1000" >>"$scratch/$name.cpu"
    calculate "${times#*;} * 1000" >>"$scratch/$name.wall"
}

# The lab fills a table, and then starts this script again.
if [[ ${1-} == --on-full-table ]]; then
    scratch=$2 fault=$3
    for _ in $(seq $rounds); do
        measure "$fault.ours" "$dropsleuth" conntrack show --netns "$DROPSLEUTH_LAB_SERVER"
        measure "$fault.peer" ip netns exec "$DROPSLEUTH_LAB_SERVER" conntrack -L
    done
    exit
fi

isolate "$@"
probe=$(dirname "$dropsleuth")/examples/insert_cost
[[ -x $probe ]] || fail "$probe is missing; run 'make bench'"

figure() {
    median "$scratch/$1"
}

echo "nf_conntrack_max is $(cat /proc/sys/net/netfilter/nf_conntrack_max)"
# Ten clients' closed connections, then a different source in every entry.
for fault in conntrack-table-full-closed conntrack-table-full; do
    "$dropsleuth" lab run "$fault" --no-trace -- "$0" --on-full-table "$scratch" "$fault" >/dev/null
    echo "$fault:"
    for clock in cpu wall; do
        ratio_at_most "  show, $clock ms (conntrack -L)" "$(figure "$fault.ours.$clock")" \
            "$(figure "$fault.peer.$clock")" 0.588
    done
    at_most "  show, MiB" "$(calculate "$(figure "$fault.ours.kib") / 1024")" 64
done

"$probe" | while read -r name value; do
    echo "$value" >"$scratch/$name"
done
ratio_at_most "lazy, ns a connection (hash map)" "$(figure lazy_ns)" "$(figure map_ns)" 2
at_most "lazy, worst work at a million entries" "$(figure worst_work)" 25

for _ in 1 2 3; do
    for seconds in 100 400; do
        measure "plan$seconds" "$dropsleuth" conntrack plan --table-size 13000 --clients 5 \
            --ports 2800 --rate 1000 --hold 20s --duration "${seconds}s"
    done
done
ratio_at_most "plan, ms for 4 times the load" "$(figure plan400.cpu)" "$(figure plan100.cpu)" 5
finish
