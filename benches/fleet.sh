#!/usr/bin/env bash
# `fleet` over 5,000 simulated hosts in VictoriaMetrics, beside curl sending the very same queries.
# shellcheck source=benches/lib.sh
source "$(dirname "$0")/lib.sh"
isolate "$@"

readonly hosts=5000 faulty=140 rounds=${ROUNDS:-5} url=http://127.0.0.1:8428
end=$(($(date +%s) - 120))

# An hour of samples, a minute apart. The first hosts have both the new kernel and one driver, and
# lose 100 packets a minute; one in ten has a firewall at work; one in five has node_exporter only.
simulate() {
    awk -v hosts="$hosts" -v faulty="$faulty" -v end="$end" '
    function series(name, labels, first, slope,    minute, values, times) {
        for (minute = 0; minute <= 60; minute++) {
            values = values (minute ? "," : "") first + slope * minute
            times = times (minute ? "," : "") (end - 3600 + minute * 60) "000"
        }
        printf "{\"metric\":{\"__name__\":\"%s\",%s%s},\"values\":[%s],\"timestamps\":[%s]}\n",
            name, target, labels, values, times
    }
    function label(name, value) { return ",\"" name "\":\"" value "\"" }
    BEGIN {
        lost = "dropsleuth_place_lost_packets_total"
        for (i = 0; i < hosts; i++) {
            is_node = i >= hosts * 0.8
            kernel = i < faulty || i % 3 == 0 ? "6.8.0" : "6.1.0"
            driver = i < faulty || i % 3 == 1 ? "ice" : "mlx5_core"
            target = "\"job\":\"" (is_node ? "node" : "dropsleuth") "\"" label("instance", "h" i)
            target = target label("rack", "r" i % 125) label("group", i < 50 ? "few" : "rest")
            series("up", "", 1, 0)
            if (is_node) {
                series("node_uname_info", label("nodename", "h" i) label("release", kernel), 1, 0)
                series("node_netstat_Tcp_OutSegs", "", 0, 60000)
                series("node_netstat_Tcp_RetransSegs", "", 0, 6)
                series("node_netstat_Udp_InErrors", "", 4, 0)
                series("node_network_receive_drop_total", label("device", "eth0"), 0, 30)
                continue
            }
            series("dropsleuth_info", label("host", "h" i) label("kernel", kernel) label("drivers", driver), 1, 0)
            series(lost, label("cause", "nic-ring-overflow") label("device", "eth0"), 7, i < faulty ? 100 : 0)
            if (i % 10 == 0) series(lost, label("cause", "firewall-drop"), 0, 5)
        }
    }'
}

fleet() {
    "$dropsleuth" fleet --prometheus "$url" --since "@$((end - 3600))" --until "@$end" --json "$@" \
        >"$scratch/report" || (($? == 1))
}

# shellcheck disable=SC2317 # called through `timed`
replay() {
    curl --config "$scratch/requests" >"$scratch/answers"
}

# Appends the milliseconds that a command takes to a file of its name.
timed() {
    local start=$EPOCHREALTIME
    "$1"
    calculate "($EPOCHREALTIME - $start) * 1000" >>"$scratch/$1.ms"
}

victoria-metrics -storageDataPath="$scratch/data" -httpListenAddr="${url#*//}" 2>"$scratch/log" &
server=$!
trap 'kill $server; wait; rm -rf "$scratch"' EXIT
export no_proxy='*'
curl -fs --retry 60 --retry-delay 1 --retry-connrefused "$url/health" >/dev/null
simulate >"$scratch/series"
curl -fsS -T "$scratch/series" "$url/api/v1/import"
for ((try = 0; ; try++)); do
    ((try < 60)) || fail "VictoriaMetrics did not take all the series"
    curl -fsS "$url/internal/force_flush"
    (($(curl -fsS "$url/api/v1/series/count" | jq '.data[0]') < $(wc -l <"$scratch/series"))) || break
    sleep 1
done

fleet --select group=few --show-queries 2>"$scratch/few"
fleet --show-queries 2>"$scratch/queries"
jq -r '.patterns[].summary' "$scratch/report"
jq -e --argjson hosts "$hosts" --argjson faulty "$faulty" '(.hosts | length) == $hosts
    and .patterns[0].traits == {driver: ["ice"], kernel: ["6.8.0"]}
    and [.findings[] | select(.cause == "nic-ring-overflow").packets] == [range($faulty) | 6000]' \
    "$scratch/report" >/dev/null || fail "the answer is wrong"
jq -r --arg url "$url" '"next", "fail", "silent", "url = \($url + .path)",
    "data = \(.fields | to_entries | map("\(.key)=\(.value | @uri)") | join("&"))"' \
    "$scratch/queries" | tail -n +2 >"$scratch/requests"
for ((round = 0; round < rounds; round++)); do
    timed fleet
    timed replay
done
ratio_at_most "queries, 5,000 hosts and 50" "$(wc -l <"$scratch/queries")" "$(wc -l <"$scratch/few")" 1
ratio_at_most "ms, fleet and its queries" "$(median "$scratch/fleet.ms")" "$(median "$scratch/replay.ms")" 2
finish
