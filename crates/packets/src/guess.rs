//! Completes TCP headers that the snap length cut before their length and flags.
//!
//! The classic snap length of 96 bytes does this to every packet inside VXLAN.

use foldhash::HashSet;

use crate::decode::{Flow, Packet, Tcp, Transport};

/// A segment no longer than this may be all header.
pub const LONGEST_HEADER: u32 = 60;
const PLAIN_HEADER: u32 = 20;
const TIMESTAMP_OPTION: u8 = 12;
const MOST_FLOWS: usize = 10_000;

#[derive(Default)]
pub struct Guesser {
    /// Conversations that have shown a header without options.
    plain: HashSet<Flow>,
    pub guessed: u64,
}

impl Guesser {
    /// Returns whether enough of the header was there.
    #[cold]
    pub fn complete(&mut self, packet: &mut Packet) -> bool {
        let Transport::Tcp(tcp) = &mut packet.transport else { return false };
        let (conversation, len) = (packet.flow.conversation().0, packet.payload_len);
        if len == PLAIN_HEADER {
            if self.plain.len() >= MOST_FLOWS {
                self.plain.clear();
            }
            self.plain.insert(conversation);
        }
        tcp.options_len = if self.plain.contains(&conversation) { 0 } else { TIMESTAMP_OPTION };
        tcp.flags = if tcp.ack == 0 { 0 } else { Tcp::ACK };
        let header =
            if len > LONGEST_HEADER { PLAIN_HEADER + u32::from(tcp.options_len) } else { len };
        (packet.payload_at, packet.payload_len) = (packet.payload_at + header, len - header);
        self.guessed += 1;
        true
    }
}
