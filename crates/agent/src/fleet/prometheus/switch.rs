//! Findings from snmp_exporter's counters of switch ports (IF-MIB).

use dropsleuth_core::report::{Cause, Confidence, Direction, Finding, Place};
use dropsleuth_core::text::{count, number};

use super::counters::Counter;

/// Every switch has one of these.
pub const SIGNS: &[&str] = &["ifInErrors", "ifOutDiscards", "ifInDiscards"];

struct Meaning {
    metric: &'static str,
    cause: Cause,
    confidence: Confidence,
    direction: Direction,
    what: &'static str,
    advice: &'static str,
}

const MEANINGS: &[Meaning] = &[
    Meaning {
        metric: "ifInErrors",
        cause: Cause::PHYSICAL_LINK_ERRORS,
        confidence: Confidence::Likely,
        direction: Direction::Ingress,
        what: "that arrived damaged or too long",
        advice: "Reseat or replace the cable and optics, and compare speed, FEC and MTU at both ends.",
    },
    Meaning {
        metric: "ifOutDiscards",
        cause: Cause::QDISC_DROP,
        confidence: Confidence::Likely,
        direction: Direction::Egress,
        what: "that it should have sent, most often because bursts filled its queue",
        advice: "Give the port more buffer or speed, or pace the senders. Its queue counters tell which class lost.",
    },
    Meaning {
        metric: "ifInDiscards",
        cause: Cause::UNEXPLAINED_DROP,
        confidence: Confidence::Possible,
        direction: Direction::Ingress,
        what: "that arrived intact: a full input buffer, or as intended an ACL or a VLAN that it does not carry",
        advice: "Read the switch's own drop reasons for the port, and compare the VLANs at both ends.",
    },
    Meaning {
        metric: "ifOutErrors",
        cause: Cause::UNEXPLAINED_DROP,
        confidence: Confidence::Possible,
        direction: Direction::Egress,
        what: "that it failed to send: a duplex mismatch, frames over its MTU, or a fault of the port",
        advice: "Compare duplex and MTU at both ends, then try another port.",
    },
];

pub fn metrics() -> impl Iterator<Item = &'static str> + Clone {
    MEANINGS.iter().map(|meaning| meaning.metric)
}

pub fn is_metric(name: &str) -> bool {
    metrics().any(|metric| metric == name)
}

pub fn finding(counter: &Counter, packets: u64, address: &str) -> Option<Finding> {
    let meaning = MEANINGS.iter().find(|meaning| meaning.metric == counter.metric)?;
    let port = ["ifName", "ifDescr", "ifIndex"].into_iter().find_map(|name| counter.label(name));
    let direction = Some(meaning.direction);
    let place = Place { device: port.map(str::to_owned), direction, ..Place::default() };
    let mut finding = Finding::new(meaning.cause, meaning.confidence, Some(packets), place);
    let (port, frames) = (port.unwrap_or("?"), count(packets, "frame"));
    finding.summary = format!("Switch port {port} dropped {frames} {}.", meaning.what);
    let text = format!("{} rose by {}", meaning.metric, number(packets));
    finding.cite(text, format!("snmp_exporter for {address}"));
    finding.remedy(meaning.advice, None);
    Some(finding)
}
