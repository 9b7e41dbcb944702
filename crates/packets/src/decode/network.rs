//! IPv4, IPv6 and the tunnels that IP carries directly.

use super::*;

const MAPPED: u64 = 0xffff << 32;

impl Walk<'_> {
    #[inline]
    pub(super) fn ip(&mut self) -> Result<Next, Undecoded> {
        let ip_at = self.at;
        let continued = match self.peek::<1>()?[0] >> 4 {
            4 => self.ipv4()?,
            6 => self.ipv6()?,
            _ => return Err(Undecoded::NotIp),
        };
        if self.at > self.end {
            return Err(Undecoded::NotIp);
        }
        let packet = &mut *self.packet;
        packet.layer =
            Layer { ip_at: ip_at as u32, transport_at: self.at as u32, end: self.end as u32 };
        if packet.depth == 0 {
            (packet.outer_len, packet.outer_ttl) = ((self.end - ip_at) as u32, packet.ttl);
        }
        (packet.flow.source_port, packet.flow.destination_port) = (0, 0);
        match self.packet.flow.protocol {
            _ if continued => self.finish(Transport::Continuation),
            protocol::TCP => self.tcp(),
            protocol::UDP => self.udp(),
            protocol::ICMP | protocol::ICMPV6 => self.icmp(),
            _ if !self.has_room() => self.finish(Transport::Other),
            4 | 41 => Ok(self.enter(TunnelKind::IpInIp, Next::Ip)),
            137 => Ok(self.enter(TunnelKind::IpInIp, Next::EtherType(0x8847))),
            47 => self.gre(),
            _ => self.finish(Transport::Other),
        }
    }

    /// Returns whether this is a fragment other than the first.
    #[inline]
    fn ipv4(&mut self) -> Result<bool, Undecoded> {
        let header = self.peek::<20>()?;
        let header_len = usize::from(header[0] & 0xf) * 4;
        if header_len < 20 {
            return Err(Undecoded::NotIp);
        }
        self.limit(be16(header, 2), 0);
        self.at += header_len;
        let packet = &mut *self.packet;
        packet.flow.from = [0, MAPPED | u64::from(be32(header, 12))];
        packet.flow.to = [0, MAPPED | u64::from(be32(header, 16))];
        (packet.flow.protocol, packet.ttl, packet.ip_id) = (header[9], header[8], be16(header, 4));
        let field = be16(header, 6);
        Ok(field & 0x3fff != 0
            && self.fragment(be16(header, 4).into(), (field & 0x1fff) << 3, field & 0x2000 == 0))
    }

    fn ipv6(&mut self) -> Result<bool, Undecoded> {
        let header = self.peek::<40>()?;
        self.limit(be16(header, 4), 40);
        self.at += 40;
        let word = |at| u64::from(be32(header, at)) << 32 | u64::from(be32(header, at + 4));
        let packet = &mut *self.packet;
        (packet.flow.from, packet.flow.to) = ([word(8), word(16)], [word(24), word(32)]);
        (packet.flow.protocol, packet.ttl, packet.ip_id) = (header[6], header[7], 0);
        while let kind @ (0 | 43 | 44 | 51 | 60) = self.packet.flow.protocol {
            let extension = self.take::<8>()?;
            self.packet.flow.protocol = extension[0];
            self.packet.source_routed |= kind == 43 && extension[3] != 0;
            let field = be16(extension, 2);
            match kind {
                44 if field & 0xfff9 == 0 => {}
                44 if self.fragment(be32(extension, 4), field & !7, field & 1 == 0) => {
                    return Ok(true);
                }
                44 => {}
                51 => self.at += usize::from(extension[1]) * 4,
                _ => self.at += usize::from(extension[1]) * 8,
            }
        }
        Ok(false)
    }

    /// Takes the packet's end from its length field. BIG TCP and some TSO leave that zero.
    #[inline]
    fn limit(&mut self, length: u16, uncounted: usize) {
        if length != 0 {
            self.end = self.at + uncounted + usize::from(length);
        }
    }

    fn fragment(&mut self, id: u32, offset: u16, last: bool) -> bool {
        let Flow { from, to, .. } = self.packet.flow;
        let datagram = from.into_iter().chain(to).fold(id.into(), mix);
        let depth = self.packet.depth;
        let len = self.end.saturating_sub(self.at) as u32;
        self.packet.fragment.get_or_insert(Fragment {
            datagram,
            offset: offset.into(),
            len,
            last,
            depth,
        });
        offset != 0
    }

    fn gre(&mut self) -> Result<Next, Undecoded> {
        let header = self.take::<4>()?;
        let (flags, carried) = (be16(header, 0), be16(header, 2));
        // Source routes, and version 1, which carries PPP.
        if flags & 0x4007 != 0 {
            return self.finish(Transport::Other);
        }
        self.at += 4 * (flags & 0xb000).count_ones() as usize;
        match carried {
            // Type I has no sequence number and no header of its own.
            0x88be => self.at += if flags & 0x1000 == 0 { 0 } else { 8 },
            0x22eb => self.at += if self.take::<12>()?[11] & 1 == 0 { 0 } else { 8 },
            _ => return Ok(self.enter(TunnelKind::Gre, Next::EtherType(carried))),
        }
        Ok(self.enter(TunnelKind::Erspan, Next::Ethernet))
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        usize::from(self.packet.depth) < MOST_TUNNELS
    }

    #[inline]
    pub(super) fn enter(&mut self, kind: TunnelKind, next: Next) -> Next {
        let packet = &mut *self.packet;
        packet.tunnels[usize::from(packet.depth)] = Tunnel { kind, layer: packet.layer };
        packet.depth += 1;
        next
    }

    #[inline]
    pub(super) fn finish(&mut self, transport: Transport) -> Result<Next, Undecoded> {
        self.packet.transport = transport;
        self.packet.payload_at = self.at as u32;
        self.packet.payload_len = self.end.checked_sub(self.at).ok_or(Undecoded::NotIp)? as u32;
        Ok(Next::Done)
    }
}
