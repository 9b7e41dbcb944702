//! Turns node_exporter's series into a recording, for the usual rules to judge.

use std::collections::BTreeMap;

use anyhow::Result;
use dropsleuth_core::model::{
    Conntrack, Counters, Device, FRAME_COLUMN, Host, Namespace, Qdisc, Recording, Snapshot,
    SoftnetCpu, Source,
};
use dropsleuth_core::report::{Finding, Unchecked};
use dropsleuth_input::text::kind_of;

use super::api::Server;
use super::bonds;
use super::targets::{Target, Targets};
use crate::fleet::Window;

/// Every node_exporter with something to tell has one of these.
pub const SIGNS: &[&str] = &["node_netstat_Udp_InErrors", RECEIVE_DROPS];
const RECEIVE_DROPS: &str = "node_network_receive_drop_total";
/// More than this between two scrapes, on average, is no trickle of control frames.
const TRICKLE_PER_SCRAPE: u64 = 120;

#[derive(Clone, Copy)]
enum Kept {
    Link(&'static str),
    Protocol(&'static str),
    Conntrack(&'static str),
    Softnet(&'static str),
    Qdisc(&'static str),
}

const METRICS: &[(&str, Kept)] = &[
    (RECEIVE_DROPS, Kept::Link("rx_dropped")),
    ("node_network_receive_errs_total", Kept::Link("rx_errors")),
    ("node_network_receive_fifo_total", Kept::Link("rx_fifo_errors")),
    ("node_network_receive_frame_total", Kept::Link(FRAME_COLUMN)),
    ("node_network_transmit_drop_total", Kept::Link("tx_dropped")),
    ("node_network_transmit_errs_total", Kept::Link("tx_errors")),
    ("node_qdisc_drops_total", Kept::Qdisc("drops")),
    ("node_softnet_dropped_total", Kept::Softnet("dropped")),
    ("node_nf_conntrack_stat_drop", Kept::Conntrack("drop")),
    ("node_nf_conntrack_stat_insert_failed", Kept::Conntrack("insert_failed")),
    ("node_nf_conntrack_stat_invalid", Kept::Conntrack("invalid")),
    ("node_nf_conntrack_stat_found", Kept::Conntrack("found")),
    ("node_netstat_Udp_InErrors", Kept::Protocol("UdpInErrors")),
    ("node_netstat_Udp_NoPorts", Kept::Protocol("UdpNoPorts")),
    ("node_netstat_Udp_RcvbufErrors", Kept::Protocol("UdpRcvbufErrors")),
    ("node_netstat_Udp6_InErrors", Kept::Protocol("Udp6InErrors")),
    ("node_netstat_Udp6_NoPorts", Kept::Protocol("Udp6NoPorts")),
    ("node_netstat_Udp6_RcvbufErrors", Kept::Protocol("Udp6RcvbufErrors")),
    ("node_netstat_TcpExt_ListenDrops", Kept::Protocol("TcpExtListenDrops")),
    ("node_netstat_TcpExt_ListenOverflows", Kept::Protocol("TcpExtListenOverflows")),
    ("node_netstat_TcpExt_TCPSynRetrans", Kept::Protocol("TcpExtTCPSynRetrans")),
    ("node_netstat_Tcp_RetransSegs", Kept::Protocol("TcpRetransSegs")),
    ("node_netstat_Tcp_OutSegs", Kept::Protocol("TcpOutSegs")),
];

pub fn metrics() -> impl Iterator<Item = &'static str> + Clone {
    METRICS.iter().map(|(name, _)| *name)
}

pub fn read_levels(server: &Server, targets: &mut Targets) -> Result<()> {
    let peak = |name| server.over("max_over_time", name);
    let refusing = format!("and on(job,instance) {}>0", peak("node_nf_conntrack_stat_drop"));
    let (most, least) = (peak(RECEIVE_DROPS), server.over("min_over_time", RECEIVE_DROPS));
    let changes = server.over("changes", RECEIVE_DROPS);
    let parts = [
        ("entries", format!("{} {refusing}", peak("node_nf_conntrack_entries"))),
        ("limit", format!("{} {refusing}", peak("node_nf_conntrack_entries_limit"))),
        ("burst", format!("{most}-{least}>{changes}*{TRICKLE_PER_SCRAPE}")),
    ];
    for series in server.parts(parts.into_iter().chain(bonds::queries(server)))? {
        if let Some(target) = targets.get_mut(&series.target()) {
            target.levels.insert(series.part().to_owned(), series.value());
            target.bonds.learn(&series);
        }
    }
    Ok(())
}

pub fn gap() -> Unchecked {
    Unchecked::new(
        "other namespaces, and drops that node_exporter has no counter for",
        "the agent on those hosts",
    )
}

pub fn findings(target: &Target, window: Window) -> Vec<Finding> {
    if target.rises.keys().all(|counter| counter.metric.ends_with("OutSegs")) {
        return Vec::new();
    }
    // Spread over the whole window, a burst would pass for a harmless trickle.
    let at = |time: u64| Some(time).filter(|_| !target.levels.contains_key("burst"));
    let kernel = target.host.traits.iter().find(|(name, _)| name == "kernel");
    let recording = Recording {
        host: Host { kernel: kernel.map(|(_, it)| it.clone()), ..Host::default() },
        source: Source::Text,
        snapshots: vec![
            Snapshot { time_us: at(window.since), ..snapshot(target, |_| 0) },
            Snapshot { time_us: at(window.until), ..snapshot(target, |rise| rise) },
        ],
        ..Recording::default()
    };
    dropsleuth_core::diagnose(&recording).findings
}

fn snapshot(target: &Target, value: impl Fn(u64) -> u64) -> Snapshot {
    let (mut snapshot, mut namespace) = (Snapshot::default(), Namespace::default());
    let mut devices: BTreeMap<&str, Device> = BTreeMap::new();
    for (counter, rise) in &target.rises {
        let Some(&(metric, kept)) = METRICS.iter().find(|(name, _)| *name == counter.metric) else {
            continue;
        };
        let name = counter.label("device").unwrap_or_default();
        let (counters, name): (&mut Counters, _) = match kept {
            Kept::Protocol(stat) => (&mut namespace.protocols, stat),
            Kept::Link(stat) => (&mut devices.entry(name).or_insert(device(name)).stats, stat),
            Kept::Conntrack(stat) => {
                let entries = target.levels.get("entries").copied();
                let table = Conntrack { entries, ..Conntrack::default() };
                (&mut namespace.conntrack.get_or_insert(table).stats, stat)
            }
            Kept::Softnet(stat) => {
                let cpu = counter.label("cpu").and_then(|cpu| cpu.parse().ok()).unwrap_or(0);
                snapshot.softnet.push(SoftnetCpu { cpu, ..SoftnetCpu::default() });
                (&mut snapshot.softnet.last_mut().expect("just added").stats, stat)
            }
            Kept::Qdisc(stat) => {
                let qdiscs = &mut devices.entry(name).or_insert(device(name)).qdiscs;
                let kind = counter.label("kind").unwrap_or_default().to_owned();
                qdiscs.push(Qdisc { kind, ..Qdisc::default() });
                (&mut qdiscs.last_mut().expect("just added").stats, stat)
            }
        };
        counters.set_from(name, value(*rise), metric);
    }
    if let Some(limit) = target.levels.get("limit") {
        snapshot.sysctls.insert("net.netfilter.nf_conntrack_max".into(), limit.to_string());
    }
    namespace.devices = devices.into_values().collect();
    target.bonds.take_out_ports(&mut namespace.devices);
    Snapshot { namespaces: vec![namespace], ..snapshot }
}

fn device(name: &str) -> Device {
    let device = Device { name: name.to_owned(), ..Device::default() };
    Device { kind: kind_of(&device).map(str::to_owned), ..device }
}
