//! The pcapng format: sections of interfaces, packets and statistics.

use super::{Input, LONGEST_RECORD, LinkType, Located, Order, ReadError, Recorded};

pub const MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
pub const BYTE_ORDER: u32 = 0x1a2b_3c4d;
pub const SECTION: u32 = 0x0a0d_0d0a;
pub const INTERFACE: u32 = 1;
const OLD_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
pub const STATISTICS: u32 = 5;
pub const PACKET: u32 = 6;

pub const IF_NAME: u16 = 2;
pub const IF_RESOLUTION: u16 = 9;
const IF_OFFSET: u16 = 14;
pub const STARTED: u16 = 2;
pub const STOPPED: u16 = 3;
const INTERFACE_DROPS: u16 = 5;
pub const SYSTEM_DROPS: u16 = 7;

const MOST_INTERFACES: usize = 65_536;
/// The year 2116. Later times are clamped, so that differences cannot overflow.
const LATEST: i64 = 1 << 62;

struct Interface {
    link: LinkType,
    snap_len: u32,
    resolution: u8,
    offset_s: i64,
    dropped: u64,
}

impl Interface {
    #[inline]
    fn time(&self, order: Order, bytes: &[u8], at: usize) -> i64 {
        let ticks = i128::from(order.u32(bytes, at)) << 32 | i128::from(order.u32(bytes, at + 4));
        let nanos = match u32::from(self.resolution) {
            9 => ticks,
            6 => ticks * 1000,
            digits @ 0..=8 => ticks * 10_i128.pow(9 - digits),
            digits @ 10..=127 => ticks / 10_i128.pow((digits - 9).min(30)),
            bits => (ticks * 1_000_000_000) >> (bits - 128),
        };
        (nanos + i128::from(self.offset_s) * 1_000_000_000).clamp(0, LATEST.into()) as i64
    }
}

#[derive(Default)]
pub struct Section {
    order: Order,
    interfaces: Vec<Interface>,
    begun: bool,
    interfaces_in_file: u64,
    /// Simple packet blocks have no time of their own.
    last_time: i64,
}

impl Section {
    #[inline]
    pub fn next(
        &mut self,
        input: &mut Input,
        recorded: &mut Recorded,
    ) -> Result<Option<Located>, ReadError> {
        loop {
            let Some(head) = input.peek(12)? else { return self.ended() };
            if head[..4] == MAGIC {
                self.order = Order { big: head[8] == 0x1a };
                if self.order.u32(head, 8) != BYTE_ORDER {
                    self.ended()?;
                    return Err(input.damaged("a section has no byte-order mark"));
                }
            }
            let (kind, len) = (self.order.u32(head, 0), self.order.u32(head, 4) as usize);
            if !(12..=LONGEST_RECORD).contains(&len) || !len.is_multiple_of(4) {
                return Err(input.damaged(format!("impossible block length of {len} bytes")));
            }
            let Some(block) = input.peek(len)? else { return self.ended() };
            let outcome = if self.order.u32(block, len - 4) as usize == len {
                self.block(kind, &block[8..len - 4], recorded)
            } else {
                Err("a block's two lengths differ")
            };
            let body = input.consume(len) + 8;
            if let Some(mut packet) = outcome.map_err(|what| input.damaged(what))? {
                packet.bytes = body + packet.bytes.start..body + packet.bytes.end;
                return Ok(Some(packet));
            }
        }
    }

    fn ended(&self) -> Result<Option<Located>, ReadError> {
        if self.begun { Ok(None) } else { Err(ReadError::NotACapture(": it has no whole header")) }
    }

    #[inline]
    fn block(
        &mut self,
        kind: u32,
        body: &[u8],
        recorded: &mut Recorded,
    ) -> Result<Option<Located>, &'static str> {
        const UNDESCRIBED: &str = "a packet names an interface that was not described";
        let order = self.order;
        match (kind, body.len()) {
            (PACKET | OLD_PACKET, 20..) => {
                let interface =
                    if kind == PACKET { order.u32(body, 0) } else { order.u16(body, 0).into() };
                let source = self.interfaces.get(interface as usize).ok_or(UNDESCRIBED)?;
                let (len, wire_len) = (order.u32(body, 12) as usize, order.u32(body, 16));
                if len > body.len() - 20 {
                    return Err("impossible packet length, longer than its block");
                }
                self.last_time = source.time(order, body, 4);
                let (time, link) = (self.last_time, source.link);
                return Ok(Some(Located { time, link, interface, wire_len, bytes: 20..20 + len }));
            }
            (SIMPLE_PACKET, 4..) => {
                let source = self.interfaces.first().ok_or(UNDESCRIBED)?;
                let wire_len = order.u32(body, 0);
                let snapped = if source.snap_len == 0 { wire_len } else { source.snap_len };
                let len = (wire_len.min(snapped) as usize).min(body.len() - 4);
                let (time, link) = (self.last_time, source.link);
                return Ok(Some(Located { time, link, interface: 0, wire_len, bytes: 4..4 + len }));
            }
            (SECTION, 16..) if order.u16(body, 4) == 1 => {
                self.begun = true;
                self.interfaces.clear();
            }
            (SECTION, 16..) => return Err("a section is of a newer pcapng version"),
            (INTERFACE, 8..) if self.interfaces.len() < MOST_INTERFACES => {
                self.describe(body, recorded);
            }
            (INTERFACE, 8..) => return Err("more than 65,536 interfaces"),
            (STATISTICS, 12..) => self.statistics(body, recorded),
            (PACKET | OLD_PACKET | SIMPLE_PACKET | SECTION | INTERFACE, _) => {
                return Err("impossible block length, shorter than its header");
            }
            _ => {}
        }
        Ok(None)
    }

    #[cold]
    fn describe(&mut self, body: &[u8], recorded: &mut Recorded) {
        let order = self.order;
        let (link, snap_len) = (LinkType(order.u16(body, 0)), order.u32(body, 4));
        let mut interface = Interface { link, snap_len, resolution: 6, offset_s: 0, dropped: 0 };
        self.interfaces_in_file += 1;
        recorded.device = None;
        for (code, value) in options(order, &body[8..]) {
            match (code, value.len()) {
                (IF_NAME, _) if self.interfaces_in_file == 1 => {
                    let name = String::from_utf8_lossy(value);
                    recorded.device = Some(name.trim_end_matches('\0').to_owned());
                }
                (IF_RESOLUTION, 1) => interface.resolution = value[0],
                (IF_OFFSET, 8) => interface.offset_s = order.u64(value, 0) as i64,
                _ => {}
            }
        }
        self.interfaces.push(interface);
    }

    #[cold]
    fn statistics(&mut self, body: &[u8], recorded: &mut Recorded) {
        let order = self.order;
        let Some(interface) = self.interfaces.get_mut(order.u32(body, 0) as usize) else { return };
        let mut dropped = 0_u64;
        for (code, value) in options(order, &body[12..]).filter(|(_, value)| value.len() == 8) {
            match code {
                STARTED => recorded.started = Some(interface.time(order, value, 0)),
                STOPPED => recorded.stopped = Some(interface.time(order, value, 0)),
                INTERFACE_DROPS | SYSTEM_DROPS => {
                    dropped = dropped.saturating_add(order.u64(value, 0));
                }
                _ => {}
            }
        }
        // Each block repeats the interface's running total.
        let more = dropped.saturating_sub(interface.dropped);
        interface.dropped += more;
        recorded.dropped = recorded.dropped.saturating_add(more);
    }
}

fn options(order: Order, mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let head = bytes.get(..4)?;
        let (code, len) = (order.u16(head, 0), usize::from(order.u16(head, 2)));
        let value = bytes.get(4..4 + len)?;
        bytes = bytes.get(4 + len.next_multiple_of(4)..).unwrap_or_default();
        (code != 0).then_some((code, value))
    })
}
