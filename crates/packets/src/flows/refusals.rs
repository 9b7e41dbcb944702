//! SYNs that ICMP turned away.

use crate::decode::{Packet, Transport, protocol};

/// The sequence number of the TCP segment that a "port unreachable" or "prohibited" quotes.
pub fn refused_seq(packet: &Packet, frame: &[u8]) -> Option<u32> {
    let Transport::Icmp { kind, code, .. } = packet.transport else { return None };
    let quote = packet.payload(frame);
    let (carried, header_len) = match (packet.flow.protocol, kind, code) {
        (protocol::ICMP, 3, 2 | 3 | 9 | 10 | 13) => (*quote.get(9)?, (quote[0] & 0xf) * 4),
        (protocol::ICMPV6, 1, 1 | 4..=6) => (*quote.get(6)?, 40),
        _ => return None,
    };
    let seq = quote.get(usize::from(header_len) + 4..)?.first_chunk()?;
    (carried == protocol::TCP).then_some(u32::from_be_bytes(*seq))
}
