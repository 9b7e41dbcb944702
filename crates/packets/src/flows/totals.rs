//! The sums over all connections of one capture, and the few worth naming.

use super::Connection;
use super::sender::{Record, Sender};
use crate::decode::Flow;
use crate::summary::{self, Troubles};

const MOST_NAMED: usize = 20;

/// One kind of trouble over all senders, with the sender that had most of it.
#[derive(Default)]
pub struct Symptom {
    pub packets: u64,
    pub senders: u64,
    pub worst: Option<Example>,
}

pub struct Example {
    pub flow: Flow,
    pub packets: u64,
    pub frame: u64,
    pub troubles: Troubles,
    pub handshake_times: Vec<i64>,
    /// The segment size that never got through, and the largest that did.
    pub sizes: (u16, u16),
    pub peer_alive: bool,
    pub peer_seen: bool,
}

#[derive(Default)]
pub struct Totals {
    pub connections: u64,
    pub segments: u64,
    pub missed: u64,
    pub troubles: Troubles,
    pub lost_before: Symptom,
    pub lost_after: Symptom,
    pub acks_lost: Symptom,
    pub syn_acks_lost: Symptom,
    pub syns_lost: Symptom,
    pub handshakes_unfinished: Symptom,
    pub black_hole: Symptom,
    /// The first MTU that an ICMP message named, and its frame.
    pub reported_mtu: Option<(u32, u64)>,
    /// With their weights, heaviest first.
    pub worst: Vec<(u64, summary::Sender)>,
    /// The sender to plot, and the frame where its trouble starts.
    pub to_draw: Option<(Flow, u64)>,
    drawn_weight: (u64, u64),
}

impl Symptom {
    fn add(&mut self, packets: u64, example: &impl Fn() -> Example) {
        if packets == 0 {
            return;
        }
        self.packets += packets;
        self.senders += 1;
        if self.worst.as_ref().is_none_or(|worst| packets > worst.packets) {
            self.worst = Some(Example { packets, ..example() });
        }
    }
}

impl Totals {
    /// What the flows tell of their capture.
    pub fn capture(&self) -> summary::Capture {
        summary::Capture {
            retransmissions: self.troubles.retransmissions,
            tcp_flows: self.connections,
            missed_packets: self.missed,
            flows: self.worst.iter().map(|(_, sender)| sender.clone()).collect(),
            ..summary::Capture::default()
        }
    }

    pub(super) fn add(&mut self, connection: &Connection) {
        self.connections += 1;
        for (side, sender) in connection.senders.iter().enumerate() {
            let flow = connection.flow.side(side);
            self.segments += sender.segments;
            let (weight, frame) = sender.record.as_deref().map_or((0, 0), |record| {
                self.diagnose(flow, sender, record, &connection.senders[1 - side]);
                (self.name(flow, sender, record), record.first_frame)
            });
            if (weight, sender.segments) > self.drawn_weight {
                (self.drawn_weight, self.to_draw) =
                    ((weight, sender.segments), Some((flow, frame)));
            }
        }
    }

    fn diagnose(&mut self, flow: Flow, sender: &Sender, record: &Record, peer: &Sender) {
        let troubles = &record.troubles;
        self.missed += record.missed;
        self.troubles.retransmissions += troubles.retransmissions;
        let example = || Example {
            flow,
            packets: 0,
            frame: record.first_frame,
            troubles: troubles.clone(),
            handshake_times: record.handshake_times.clone(),
            sizes: (record.large_size, sender.largest_acked),
            peer_alive: record.answered_since,
            peer_seen: sender.acked.is_some(),
        };
        let only_large_fail = record.large_timeouts >= 2
            && sender.acked.is_some()
            && sender.largest_acked < record.large_size;
        let after = if only_large_fail { &mut self.black_hole } else { &mut self.lost_after };
        after.add(troubles.lost_after, &example);
        self.lost_before.add(troubles.lost_before, &example);
        self.acks_lost.add(troubles.acks_lost, &example);
        self.syns_lost.add(record.syns_unanswered, &example);
        let theirs = peer.record.as_deref();
        if record.syns_after_answer > 0 {
            let answers = 1 + theirs.map_or(0, |theirs| theirs.syn_acks_repeated);
            let arrived = u64::from(peer.acked.is_some());
            self.syn_acks_lost.add(answers - arrived, &example);
        }
        if theirs.is_none_or(|theirs| theirs.syns_after_answer == 0) {
            self.handshakes_unfinished.add(record.syn_acks_repeated, &example);
        }
    }

    /// Lists the sender if it is among the worst, and returns its weight.
    fn name(&mut self, flow: Flow, sender: &Sender, record: &Record) -> u64 {
        let troubles = &record.troubles;
        let weight = troubles.retransmissions - troubles.keep_alive
            + troubles.lost_before
            + troubles.zero_windows
            + 10 * (troubles.stalls + troubles.handshake);
        let rank = self.worst.partition_point(|(other, _)| *other >= weight);
        if weight > 0 && rank < MOST_NAMED {
            let named = summary::Sender {
                flow: flow.to_string(),
                segments: sender.segments,
                troubles: troubles.clone(),
                first_trouble_frame: record.first_frame,
            };
            self.worst.insert(rank, (weight, named));
            self.worst.truncate(MOST_NAMED);
        }
        weight
    }
}
