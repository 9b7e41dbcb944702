//! The classic pcap format.

use super::{Input, LONGEST_RECORD, LinkType, Located, Order, ReadError};

/// Writers are careless with the snap length, so only lengths past tcpdump's own limit count.
const ALWAYS_POSSIBLE: usize = 262_144;

pub struct Header {
    order: Order,
    nanos_per_tick: i64,
    record_header: usize,
    longest: usize,
    link: LinkType,
}

impl Header {
    pub fn read(input: &mut Input) -> Result<Self, ReadError> {
        let magic = input.peek(4)?.unwrap_or(&[0; 4]);
        let order = Order { big: magic[0] == 0xa1 };
        let (nanos_per_tick, record_header) = match order.u32(magic, 0) {
            0xa1b2_c3d4 => (1000, 16),
            0xa1b2_3c4d => (1, 16),
            0xa1b2_cd34 => (1000, 24),
            _ if magic.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) => {
                return Err(ReadError::NotACapture(": it looks like text; use `tcpdump -w FILE`"));
            }
            _ => return Err(ReadError::NotACapture("")),
        };
        let header = input.peek(24)?.ok_or(ReadError::NotACapture(": its header is cut short"))?;
        let longest = (order.u32(header, 16) as usize).clamp(ALWAYS_POSSIBLE, LONGEST_RECORD);
        let link = LinkType(order.u32(header, 20) as u16);
        input.consume(24);
        Ok(Self { order, nanos_per_tick, record_header, longest, link })
    }

    #[inline]
    pub fn next(&self, input: &mut Input) -> Result<Option<Located>, ReadError> {
        let Some(record) = input.peek(16)? else { return Ok(None) };
        let field = |at| self.order.u32(record, at);
        let time = i64::from(field(0)) * 1_000_000_000 + i64::from(field(4)) * self.nanos_per_tick;
        let (len, wire_len) = (field(8) as usize, field(12));
        if len > self.longest {
            return Err(input.damaged(format!("impossible packet length of {len} bytes")));
        }
        if input.peek(self.record_header + len)?.is_none() {
            return Ok(None);
        }
        let at = input.consume(self.record_header + len) + self.record_header;
        Ok(Some(Located { time, link: self.link, interface: 0, wire_len, bytes: at..at + len }))
    }
}
