#!/usr/bin/env bash
# Sends traffic through real drivers on emulated NICs, healthy and with faults: test-nics.sh BINARY SERIES
# The NICs share a hub inside QEMU. Each gets a namespace that is named after its driver.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

SENDER=virtio_net
RECEIVERS=(e1000e vmxnet3 e1000)
report=/tmp/report.json

fail() {
    printf 'FAILED %s\n' "$1"
    cat "$report"
    exit 1
}

# expect WHAT JQ_ARGUMENT...
expect() {
    jq -e "${@:2}" "$report" >/dev/null || fail "$1"
    printf 'ok     %3d s  %s\n' "$SECONDS" "$1"
}

# A jq filter for the cause and count of each loss in a namespace.
losses_of() {
    echo "[.findings[] | select(.place.netns == \"$1\" and .severity == \"loss\") | [.cause, .packets]]"
}

# diagnose STATUS STEP: watches one of the steps below.
diagnose() {
    local status=0
    "$binary" diagnose --json -- "$0" "$binary" --step "$2" >"$report" || status=$?
    ((status == $1)) || fail "$2: the status is $status, not $1"
}

wait_for_link() {
    local tries
    for ((tries = 0; tries < 600; tries++)); do
        [[ $(ip -n "$1" link show eth0) != *'state UP'* ]] || return 0
        sleep 0.1
    done
    fail "$1 has no link"
}

set_up() {
    local driver host=0
    for driver in "$SENDER" "${RECEIVERS[@]}"; do
        host=$((host + 1))
        modprobe "$driver"
        ip netns add "$driver"
        ip netns exec "$driver" sysctl -qw net.ipv6.conf.default.disable_ipv6=1
        ip link set eth0 netns "$driver"
        [[ $driver != vmxnet3 ]] || ip netns exec vmxnet3 ethtool -G eth0 rx 64
        ip -n "$driver" -batch - <<<"address add 10.9.0.$host/24 dev eth0
            link set eth0 up"
    done
    for driver in "${RECEIVERS[@]}"; do wait_for_link "$driver"; done
}

# The sender does not pad its ARP requests, so e1000e counts them as too short.
pings() {
    local host
    for host in 2 3 4; do
        ip netns exec "$SENDER" ping -q -A -c 20 -w 60 "10.9.0.$host" >/dev/null
    done
    touch /tmp/answered
}

oversized_pings() {
    ip netns exec "$SENDER" ping -q -c 20 -i 0.05 -W 1 -s 3000 10.9.0.2 >/tmp/pings || true
}

# Bursts that are longer than vmxnet3's ring, which the guest cannot refill in the middle of one.
flood() {
    ip netns exec "$SENDER" sh -ec "cd /proc/net/pktgen
        echo add_device eth0 >kpktgend_0
        for setting in 'count 3000' 'burst 200' 'dst_mac ff:ff:ff:ff:ff:ff' 'dst 10.9.0.255' 'src_min 10.9.0.1'; do
            echo \$setting >eth0
        done
        echo start >pgctrl"
}

# What the sender sent, less what the IP stack behind vmxnet3 got.
flood_lost() {
    local sent received
    sent=$(ip netns exec "$SENDER" cat /proc/net/pktgen/eth0 | awk '/pkts-sofar/ { print $2 }')
    received=$(ip netns exec vmxnet3 nstat -asz IpExtInBcastPkts | awk '/Bcast/ { print $2 }')
    echo $((sent - received))
}

in_guest() {
    set_up

    diagnose 0 pings
    [[ -e /tmp/answered ]] || fail "not every ping was answered"
    expect "pings that vmxnet3 sent are set aside" \
        '[.accounting.set_aside[] | select(.what | test("driver freed")).packets] | add >= 20'
    expect "short frames on e1000e are harmless" \
        'any(.findings[]; .place.netns == "e1000e" and .severity == "harmless" and (.summary | test("under 64 bytes")))'

    ip -n "$SENDER" link set eth0 mtu 4000
    diagnose 1 oversized_pings
    grep -q '20 packets transmitted, 0 received' /tmp/pings || fail "oversized pings were answered"
    expect "oversized frames on e1000e are loss" \
        "$(losses_of e1000e) == [[\"mtu-exceeded\", 20]]"

    # QEMU's e1000 counts a miss each time that it retries a frame, so its count is no truth.
    ip -n e1000 link set eth0 down
    modprobe pktgen
    diagnose 1 flood
    expect "the overflow of vmxnet3's ring is counted exactly" \
        "$(losses_of vmxnet3) == [[\"nic-ring-overflow\", $(flood_lost)]]"
}

on_host() {
    local model devices=''
    for model in virtio-net-pci "${RECEIVERS[@]}"; do
        devices+=" -netdev hubport,id=$model,hubid=0 -device $model,netdev=$model,romfile="
    done
    "$(dirname "$0")/guest.sh" "$1" --timeout 1200 --qemu "$devices" -- "$(realpath "$0")" "$binary" --in-guest
}

binary=$(realpath "$1")
case $2 in
--in-guest) in_guest ;;
--step) "$3" ;;
*) on_host "$2" ;;
esac
