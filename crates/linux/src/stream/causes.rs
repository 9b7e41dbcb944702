//! Names each kind of drop, and decides whether the stream shows it.

use std::collections::HashMap;

use dropsleuth_core::model::{DropSite, Namespace, Recording, Snapshot, Tally, Tracing};
use dropsleuth_core::tables::healthy;

use super::layout::{Kind, KindTotal};
use super::program::Program;
use super::{Filter, Why};
use crate::bpf::text;
use crate::trace::reasons::Reasons;
use crate::trace::symbols::Symbols;

/// Frames that only show how the tracer was called.
const TRACER_FRAMES: [&str; 4] = ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Shown,
    Healthy,
    /// Another reason or function was asked for.
    Unwanted,
    /// The buffer was put to use.
    NoDrop,
}

pub struct Causes {
    filter: Filter,
    pub reasons: Reasons,
    pub symbols: Symbols,
    judged: HashMap<Kind, (Why, Verdict)>,
}

impl Causes {
    pub fn new(filter: Filter, reasons: Reasons) -> Self {
        Self { filter, reasons, symbols: Symbols::default(), judged: HashMap::new() }
    }

    /// The first call for a kind that is not shown also stops its samples.
    pub fn judge(&mut self, kind: &Kind, program: &Program) -> (Why, Verdict) {
        if let Some(judged) = self.judged.get(kind) {
            return judged.clone();
        }
        let total = program.get::<KindTotal>("totals", kind);
        match total.and_then(|total| text(&total.function)) {
            Some(function) => self.symbols.learn(kind.location, &function),
            None => self.symbols.resolve([kind.location].into_iter()),
        }
        let site = kind.site(self.reasons.name(kind.reason), self.symbols.name(kind.location));
        let healthy = healthy::explain(&site).filter(|_| !is_loss(&site, self.reasons.exist()));
        let verdict = if !self.reasons.is_drop(kind.reason) {
            Verdict::NoDrop
        } else if !self.filter.matches_cause(&site) {
            Verdict::Unwanted
        } else if healthy.is_some() && !self.filter.healthy && !self.filter.names_causes() {
            Verdict::Healthy
        } else {
            Verdict::Shown
        };
        if verdict != Verdict::Shown {
            program.set("muted", kind, &1u8);
        }
        let function = Some(site.function).filter(|function| !function.is_empty());
        let judged = (Why { reason: site.reason, function, healthy }, verdict);
        self.judged.insert(*kind, judged.clone());
        judged
    }

    pub fn stack(&self, addresses: impl Iterator<Item = u64>) -> Vec<String> {
        let names = addresses.map(|address| self.symbols.name(address));
        let is_tracer = |name: &str| TRACER_FRAMES.iter().any(|start| name.starts_with(start));
        names
            .skip_while(|name| name.is_empty() || is_tracer(name))
            .map(|name| if name.is_empty() { "?".to_owned() } else { name })
            .collect()
    }
}

/// The table of healthy drops is meant for what no rule claims, so the rules are asked first:
/// a TCP checksum error or multicast at a full socket is loss, although both are in the table.
fn is_loss(site: &DropSite, reasons: bool) -> bool {
    let snapshot = |drops| Snapshot {
        namespaces: vec![Namespace { id: 1, ..Namespace::default() }],
        drops,
        ..Snapshot::default()
    };
    let site = DropSite { netns: Some(1), ..site.clone() };
    let recording = Recording {
        tracing: Some(Tracing { reasons, ..Tracing::default() }),
        snapshots: vec![
            snapshot(Vec::new()),
            snapshot(vec![Tally { site, events: 1, packets: 1, ..Tally::default() }]),
        ],
        ..Recording::default()
    };
    dropsleuth_core::diagnose(&recording).has_loss()
}

#[cfg(test)]
mod tests {
    use dropsleuth_core::model::{Audience, ETHERTYPE_IPV4};

    use super::*;

    #[test]
    fn what_a_rule_calls_loss_is_not_hidden_as_healthy() {
        let site = |reason: &str, function: &str, audience| DropSite {
            reason: Some(reason.into()),
            function: function.into(),
            ethertype: ETHERTYPE_IPV4,
            audience,
            ..DropSite::default()
        };
        let cases = [
            (site("TCP_CSUM", "tcp_v4_rcv", Audience::Unicast), true),
            (site("TCP_ZEROWINDOW", "tcp_data_queue", Audience::Unicast), true),
            (site("SOCKET_RCVBUFF", "udp_queue_rcv_one_skb", Audience::Group), true),
            (site("TCP_OLD_DATA", "tcp_data_queue", Audience::Unicast), false),
            (site("QUEUE_PURGE", "skb_queue_purge_reason", Audience::Unicast), false),
        ];
        for (site, loss) in cases {
            assert!(healthy::explain(&site).is_some());
            assert_eq!(is_loss(&site, true), loss, "{site:?}");
        }
    }
}
