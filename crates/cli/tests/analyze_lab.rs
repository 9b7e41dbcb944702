//! What the real tools print while a lab fault is present must give the verdict that `diagnose` gives.

mod support;

use std::collections::BTreeMap;
use std::fs;

use dropsleuth_core::report::{Cause, Report};
use dropsleuth_lab::needs_root;
use support::dropsleuth;
use support::faults::skip_fault;

/// Prints each namespace's counters as an engineer would paste them.
const PASTE: &str = r#"
for netns in $DROPSLEUTH_LAB_NETNS; do
    run() { echo "root@hv:~# ip netns exec $netns $*"; ip netns exec "$netns" "$@" 2>/dev/null; }
    run ip -s -s -d link; run ifconfig -a; run tc -s qdisc; run nstat -asz; run netstat -s
    run cat /proc/net/udp; run ss -uanmp; run ss -ltnmp; run conntrack -S
    run sysctl net.netfilter.nf_conntrack_count net.netfilter.nf_conntrack_max
    for device in $(ip netns exec "$netns" ls /sys/class/net); do run ethtool -S "$device"; done
done >"$0"; true"#;

/// These show in no counter of a namespace, or lose nothing.
const LEFT_OUT: &[&str] = &[
    "neighbour-unresolved",
    "firewall-drop",
    "bridge-drop",
    "several",
    "healthy",
    "conntrack-eviction",
    "conntrack-table-full-",
    // Its count shows, but its queue is read only from a live host.
    "other-kernel-drop-macvlan",
    // A total also holds stale duplicates, so only an increase is taken for loss.
    "other-kernel-drop-paws",
];

fn lost_by_cause(report: &Report) -> BTreeMap<Cause, u64> {
    let mut lost = BTreeMap::new();
    report.losses().for_each(|finding| {
        *lost.entry(finding.cause).or_default() += finding.packets.unwrap_or(0)
    });
    lost
}

#[test]
fn pasted_output_gives_the_same_causes_and_counts() {
    needs_root!();
    let folder = tempfile::tempdir().unwrap();
    let paste = folder.path().join("paste").display().to_string();
    let mut compared = 0;
    for fault in dropsleuth_lab::FAULTS.iter().filter(|fault| {
        !fault.changes_host && !LEFT_OUT.iter().any(|name| fault.name.starts_with(name))
    }) {
        let live = dropsleuth([
            "lab",
            "run",
            fault.name,
            "--json",
            "--no-trace",
            "--",
            "sh",
            "-c",
            PASTE,
            &paste,
        ]);
        if live.stderr.contains("this host cannot") {
            skip_fault(fault, &live.stderr);
            continue;
        }
        let live = live.expect_status(0);
        compared += 1;
        let pasted = dropsleuth(["analyze", "--json", &paste]);
        assert_eq!(pasted.json()["not_understood"], serde_json::Value::Null, "{}", fault.name);
        assert_eq!(
            lost_by_cause(&pasted.report()),
            lost_by_cause(&live.report()),
            "{}",
            fault.name
        );
    }
    assert!(compared >= 30, "only {compared} faults could be run");
}

#[test]
fn a_real_sosreport_shows_the_fault_in_its_namespace() {
    needs_root!();
    let folder = tempfile::tempdir().unwrap();
    // Run inside one of the lab's namespaces, so that sos reads no device of the host.
    let sos = r#"ip netns exec "$DROPSLEUTH_LAB_CLIENT" /usr/bin/python3 /usr/bin/sos report --batch --quiet --tmp-dir "$0" \
        --only-plugins networking -k "networking.namespace_pattern=$DROPSLEUTH_LAB_SERVER*" >&2"#;
    let faults =
        ["lab", "run", "several", "--json", "--", "sh", "-c", sos, folder.path().to_str().unwrap()];
    let live = dropsleuth(faults).expect_status(0).report();
    let mut written = fs::read_dir(folder.path())
        .unwrap()
        .map(|entry| entry.unwrap().path().display().to_string());
    let archive = written.find(|path| path.ends_with(".tar.xz")).expect("sos wrote an archive");
    let report = dropsleuth(["analyze", "--json", &archive]).expect_status(1).report();
    for cause in [
        Cause::QDISC_DROP,
        Cause::UDP_RCVBUF_OVERFLOW,
        Cause::LISTEN_QUEUE_OVERFLOW,
        Cause::BAD_CHECKSUM,
        Cause::RP_FILTER,
    ] {
        let [live, read] = [&live, &report].map(|report| support::only_finding(report, cause));
        assert_eq!(read.packets, live.packets, "{cause}");
        assert_eq!(
            read.place.netns,
            live.place.netns.clone().filter(|_| cause != Cause::QDISC_DROP),
            "{cause}"
        );
    }
}
