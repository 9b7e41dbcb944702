//! TCP, UDP, ICMP and the tunnels that UDP carries.

use dropsleuth_core::tables::tunnel_ports;

use super::*;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tcp {
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub options_len: u8,
    /// Not scaled. `None` when the snap length ends before it.
    pub window: Option<u16>,
    pub mss: Option<u16>,
    /// The sender's clock, from the timestamp option.
    pub stamp: Option<u32>,
    /// The first SACK block.
    pub sack: Option<(u32, u32)>,
}

impl Tcp {
    pub const FIN: u8 = 1;
    pub const SYN: u8 = 2;
    pub const RST: u8 = 4;
    pub const ACK: u8 = 16;

    /// Whether any of these flags is set.
    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    #[inline]
    fn read_options(&mut self, mut options: &[u8]) {
        if let [1, 1, 8, 10, a, b, c, d, _, _, _, _, rest @ ..] = options {
            self.stamp = Some(u32::from_be_bytes([*a, *b, *c, *d]));
            options = rest;
        }
        loop {
            let len = match *options {
                [1, ..] => 1,
                [kind @ 2..=255, len @ 2..=255, ..] => {
                    match (kind, options.len().min(len.into())) {
                        (2, 4) => self.mss = Some(be16(options, 2)),
                        (5, 10..) => self.sack = Some((be32(options, 2), be32(options, 6))),
                        (8, 6..) => self.stamp = Some(be32(options, 2)),
                        _ => {}
                    }
                    len
                }
                _ => return,
            };
            options = options.get(len.into()..).unwrap_or_default();
        }
    }
}

impl Walk<'_> {
    #[inline]
    pub(super) fn tcp(&mut self) -> Result<Next, Undecoded> {
        let header = match self.peek::<14>() {
            Err(Undecoded::Cut { .. }) => return Err(self.cut_tcp()),
            header => header?,
        };
        let options_len = ((header[12] >> 4) * 4).checked_sub(20).ok_or(Undecoded::NotIp)?;
        let rest = &self.data[self.at..];
        let mut tcp = Tcp {
            seq: be32(header, 4),
            ack: be32(header, 8),
            flags: header[13],
            options_len,
            window: (rest.len() >= 16).then(|| be16(rest, 14)),
            ..Tcp::default()
        };
        let header_len = 20 + usize::from(options_len);
        tcp.read_options(rest.get(20..header_len.min(rest.len())).unwrap_or_default());
        self.ports(be16(header, 0), be16(header, 2));
        self.at += header_len;
        self.finish(Transport::Tcp(tcp))
    }

    /// Leaves the ports and numbers, if they were captured, so that the rest can be guessed.
    #[cold]
    fn cut_tcp(&mut self) -> Undecoded {
        self.packet.transport = Transport::Other;
        if let Ok(header) = self.peek::<12>() {
            self.ports(be16(header, 0), be16(header, 2));
            let tcp = Tcp { seq: be32(header, 4), ack: be32(header, 8), ..Tcp::default() };
            let _ = self.finish(Transport::Tcp(tcp));
        }
        Undecoded::Cut { tcp: true }
    }

    #[inline]
    pub(super) fn udp(&mut self) -> Result<Next, Undecoded> {
        let header = self.take::<8>()?;
        let port = be16(header, 2);
        self.ports(be16(header, 0), port);
        let decoder = self.decoder;
        let tunnel = match port {
            _ if !self.has_room() => None,
            _ if decoder.geneve_ports.contains(&port) => self.geneve()?,
            _ if tunnel_ports::VXLAN.contains(&port) => self.vxlan()?,
            _ if decoder.vxlan_ports.contains(&port) => self.vxlan()?,
            tunnel_ports::GENEVE => self.geneve()?,
            6635 => Some(self.enter(TunnelKind::MplsInUdp, Next::EtherType(0x8847))),
            _ => None,
        };
        tunnel.map_or_else(|| self.finish(Transport::Udp), Ok)
    }

    /// A tunnel header, or `None` if the datagram is too short to be a tunnel's.
    fn tunnel_header(&self) -> Result<Option<[u8; 8]>, Undecoded> {
        if self.end < self.at + 22 { Ok(None) } else { self.peek().copied().map(Some) }
    }

    fn vxlan(&mut self) -> Result<Option<Next>, Undecoded> {
        // The flag that says the network identifier is valid, and no undefined ones.
        let Some(header) = self.tunnel_header()?.filter(|header| header[0] & 0x78 == 8) else {
            return Ok(None);
        };
        self.at += 8;
        let generic_ip = header[0] & 4 != 0 && matches!(header[3], 1 | 2);
        Ok(Some(self.enter(TunnelKind::Vxlan, if generic_ip { Next::Ip } else { Next::Ethernet })))
    }

    fn geneve(&mut self) -> Result<Option<Next>, Undecoded> {
        let known = |header: &[u8; 8]| {
            header[0] >> 6 == 0 && matches!(be16(header, 2), 0x6558 | 0x0800 | 0x86dd | 0x8847)
        };
        let Some(header) = self.tunnel_header()?.filter(known) else { return Ok(None) };
        self.at += 8 + usize::from(header[0]) * 4;
        Ok(Some(self.enter(TunnelKind::Geneve, Next::EtherType(be16(&header, 2)))))
    }

    pub(super) fn icmp(&mut self) -> Result<Next, Undecoded> {
        let header = self.take::<8>()?;
        if let (protocol::ICMP, 0 | 8) | (protocol::ICMPV6, 128 | 129) =
            (self.packet.flow.protocol, header[0])
        {
            self.ports(be16(header, 4), be16(header, 4));
        }
        self.finish(Transport::Icmp { kind: header[0], code: header[1], rest: be32(header, 4) })
    }

    #[inline]
    fn ports(&mut self, source: u16, destination: u16) {
        (self.packet.flow.source_port, self.packet.flow.destination_port) = (source, destination);
    }
}
