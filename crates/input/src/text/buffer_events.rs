//! The traced events that tell of a full UDP buffer.

use dropsleuth_core::model::{DropSite, ETHERTYPE_IPV4, Example, Origin, Tally};

/// One full UDP buffer fires up to three events, so these only add what `kfree_skb` lines lack.
#[derive(Default)]
pub struct BufferEvents {
    pub queue_full: u64,
    pub udp_failed: u64,
    pub ports: Vec<u16>,
    pub example: Option<Example>,
    pub origin: Origin,
}

impl BufferEvents {
    pub fn add_to(self, drops: &mut Vec<Tally>) {
        let packets = self.queue_full.max(self.udp_failed);
        if packets > 0 {
            let is_the_same = |tally: &Tally| match tally.site.reason.as_deref() {
                Some(reason) => reason == "SOCKET_RCVBUFF",
                None => tally.site.function.contains("_queue_rcv"),
            };
            let freed = drops
                .extract_if(.., |tally| is_the_same(tally))
                .map(|tally| tally.events)
                .fold(0, u64::saturating_add);
            let port = self.ports.first().copied().filter(|_| self.ports.len() == 1);
            let site = DropSite {
                reason: Some("SOCKET_RCVBUFF".into()),
                netns: Some(0),
                port,
                ethertype: ETHERTYPE_IPV4,
                ..DropSite::default()
            };
            let (packets, examples) = (packets.max(freed), self.example.into_iter().collect());
            drops.push(Tally {
                site,
                events: packets,
                packets,
                examples,
                origin: Some(self.origin),
                ..Tally::default()
            });
        }
        drops.retain(|tally| tally.events > 0);
    }
}
