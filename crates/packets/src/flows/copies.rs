//! Notices packets that a capture holds more than once, as from a mirror port or `-i any`.

use crate::decode::{Packet, Tcp, mix};

const SLOTS: usize = 4096;
/// Times are kept in ticks of about a microsecond.
const TICK_BITS: u32 = 10;

/// The fingerprints and times of recent packets. A newer one may push out an older.
pub struct Recent(Box<[(u32, u32); SLOTS]>);

impl Recent {
    pub fn new() -> Self {
        Self(Box::new([(0, 0); SLOTS]))
    }

    /// Remembers the packet, and returns how far in time it is from one with the same headers.
    #[inline]
    pub fn twin(&mut self, packet: &Packet, tcp: &Tcp, time: i64) -> Option<i64> {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let halves = |high: u16, low: u16| u32::from(high) << 16 | u32::from(low);
        let flow = &packet.flow;
        let ports = halves(flow.source_port, flow.destination_port);
        let header = halves(packet.ip_id, tcp.window.unwrap_or(0));
        let options = pair(tcp.stamp.unwrap_or(0), tcp.sack.map_or(0, |(_, right)| right));
        let size = pair(packet.payload_len, tcp.flags.into());
        let print = mix(mix(pair(tcp.seq, tcp.ack), flow.from[1].rotate_left(16)), options)
            ^ mix(mix(pair(ports, header), flow.to[1].rotate_left(16)), size);
        let now = ((print >> 32) as u32, (time >> TICK_BITS) as u32);
        let then = std::mem::replace(&mut self.0[print as usize % SLOTS], now);
        (then.0 == now.0).then(|| i64::from(now.1.wrapping_sub(then.1) as i32).abs() << TICK_BITS)
    }
}
