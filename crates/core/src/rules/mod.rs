//! One file for each cause: its documentation, its check, its messages and its cases.

mod advice;
pub(crate) mod background;
mod conntrack;
mod firewall_blame;
mod guest;
mod known_bugs;
mod macvlan_backlog;
mod measured;
mod merged;
mod needs;
mod nic;
mod nic_length_errors;
#[cfg(test)]
mod nic_tests;
mod old_timestamps;
mod ovs_mtu;
mod qdisc_limits;
#[cfg(test)]
mod remedy_tests;
mod resent;
#[cfg(test)]
pub(crate) mod scene;
mod sockets;
mod tap_reader;
#[cfg(test)]
mod tap_reader_tests;
mod taps;
#[cfg(test)]
mod tests;
mod totals;
mod tunnels;
mod unread_driver_counters;

mod bad_checksum;
mod bond_lacp_down;
mod bpf_program_drop;
mod bridge_drop;
mod cloud_allowance_exceeded;
mod conntrack_eviction;
mod conntrack_insert_race;
mod conntrack_table_full;
mod fec_corrected_bits;
mod firewall_drop;
mod inactive_bond_slave;
mod ip_reassembly_failure;
mod listen_queue_overflow;
mod mtu_exceeded;
mod nat_port_exhaustion;
mod neighbour_table_overflow;
mod neighbour_unresolved;
mod nic_ring_overflow;
mod no_route;
mod other_kernel_drop;
mod ovs_flow_drop;
mod ovs_upcall_lost;
mod path_loss;
mod physical_link_errors;
mod qdisc_drop;
mod rp_filter;
mod softnet_backlog_full;
mod tap_phantom_full;
mod tap_queue_full;
mod tcp_memory_pressure;
mod tcp_rcvbuf_overflow;
mod ttl_exceeded;
mod tunnel_checksum_offload;
mod tunnel_gro_merge;
mod udp_no_listener;
mod udp_rcvbuf_overflow;
mod unexplained_drop;
mod unhandled_protocol;
mod unused_port;

use crate::ledger::Ledger;
use crate::model::Recording;
use crate::report::{Cause, Coverage, Report};
use crate::view::View;

/// What most rules use.
mod prelude {
    pub(super) use super::Rule;
    pub(super) use super::advice::*;
    pub(super) use super::background;
    pub(super) use super::needs::Need;
    #[cfg(test)]
    pub(super) use super::scene::{Cases, Scene};
    pub(super) use crate::ledger::Counter::{self, Conntrack, Link, Protocol};
    pub(super) use crate::ledger::{Ledger, Loss, Signature, Site};
    pub(super) use crate::plan::{DeviceKnob, Value};
    pub(super) use crate::report::{Cause, Confidence, Direction, Finding, Severity, Stage};
    pub(super) use crate::text::{bit_rate, count, list, number, percent, share, shell_word};
    pub(super) use crate::view::{Spot, TracedDrops, View};
}

struct Rule {
    cause: Cause,
    /// The input without which the rule is blind.
    needs: &'static [needs::Need],
    /// Paragraphs of Markdown: what it is, how it shows, what helps.
    doc: &'static str,
    check: for<'a> fn(&'a View<'a>, &mut Ledger<'a>),
    #[cfg(test)]
    cases: fn() -> scene::Cases,
}

/// In the order in which they claim: where two share evidence, the more specific comes first.
const RULES: &[Rule] = &[
    bond_lacp_down::RULE,
    inactive_bond_slave::RULE,
    physical_link_errors::RULE,
    nic_ring_overflow::RULE,
    cloud_allowance_exceeded::RULE,
    fec_corrected_bits::RULE,
    softnet_backlog_full::RULE,
    tap_phantom_full::RULE,
    tap_queue_full::RULE,
    qdisc_drop::RULE,
    bpf_program_drop::RULE,
    mtu_exceeded::RULE,
    bridge_drop::RULE,
    ovs_upcall_lost::RULE,
    ovs_flow_drop::RULE,
    tunnel_gro_merge::RULE,
    tunnel_checksum_offload::RULE,
    bad_checksum::RULE,
    rp_filter::RULE,
    ttl_exceeded::RULE,
    no_route::RULE,
    ip_reassembly_failure::RULE,
    neighbour_table_overflow::RULE,
    neighbour_unresolved::RULE,
    nat_port_exhaustion::RULE,
    conntrack_insert_race::RULE,
    conntrack_table_full::RULE,
    conntrack_eviction::RULE,
    firewall_drop::RULE,
    tcp_memory_pressure::RULE,
    tcp_rcvbuf_overflow::RULE,
    listen_queue_overflow::RULE,
    udp_rcvbuf_overflow::RULE,
    udp_no_listener::RULE,
    unused_port::RULE,
    unhandled_protocol::RULE,
    other_kernel_drop::RULE,
    unexplained_drop::RULE,
    path_loss::RULE,
];

/// Runs every rule over a recording.
pub fn diagnose(recording: &Recording) -> Report {
    let view = View::new(recording);
    let mut ledger = Ledger::new(&view);
    for rule in RULES {
        (rule.check)(&view, &mut ledger);
    }
    totals::weigh(&view, &mut ledger);
    let mut report = ledger.close();
    merged::qualify(&view, &mut report.findings);
    guest::explain(&view, &mut report.findings);
    known_bugs::annotate(&view, &mut report.findings);
    report.unchecked = needs::unchecked(&view, RULES);
    report.coverage = Some(coverage(&view));
    report.rank();
    report
}

/// One report on several recordings, whose findings then name their hosts.
pub fn diagnose_all(recordings: &[Recording]) -> Report {
    match recordings {
        [only] => diagnose(only),
        _ => Report::of_hosts(recordings.iter().map(diagnose)),
    }
}

/// The documentation of a cause, as paragraphs of Markdown.
pub fn documentation(cause: Cause) -> Option<&'static str> {
    RULES.iter().find(|rule| rule.cause == cause).map(|rule| rule.doc)
}

/// Whether no counter shows this cause.
pub fn needs_tracing(cause: Cause) -> bool {
    RULES.iter().any(|rule| rule.cause == cause && rule.needs.contains(&needs::Need::Tracing))
}

fn coverage(view: &View) -> Coverage {
    let recording = view.recording;
    Coverage {
        host: recording.host.name.clone(),
        kernel: recording.host.kernel.clone(),
        start_unix_s: recording
            .snapshots
            .first()
            .and_then(|first| first.time_us)
            .filter(|_| view.is_live())
            .map(|us| us as f64 / 1e6),
        seconds: view.seconds(),
        namespaces: view.namespaces.iter().filter(|namespace| namespace.label.is_some()).count(),
        devices: view.devices().filter(|(spot, _)| view.device_name(*spot).is_some()).count(),
        traced: view.is_traced(),
    }
}
