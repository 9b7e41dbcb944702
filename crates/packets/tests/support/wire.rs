//! Builds frames byte by byte, independently of the decoder.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wrap {
    Vlan,
    Mpls,
    Vxlan,
    Geneve,
    Gre,
    Erspan,
    IpInIp,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Body {
    Tcp { seq: u32, ack: u32, flags: u8, stamp: Option<u32>, sack: Option<(u32, u32)> },
    Udp { number: u32 },
    Echo { number: u16, reply: bool },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sum {
    Right,
    Unfinished,
    Wrong,
}

pub const SERVER: (u8, u16) = (100, 5201);
pub const SYN: u8 = 2;
pub const ACK: u8 = 16;
pub const MSS: u32 = 1360;

#[derive(Debug, Clone, Copy)]
pub struct Datagram {
    /// Host number and port.
    pub from: (u8, u16),
    pub to: (u8, u16),
    pub ipv6: bool,
    pub id: u16,
    pub ttl: u8,
    pub body: Body,
    pub len: u32,
    pub sum: Sum,
}

fn sum(parts: &[&[u8]]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let total: u32 = parts.iter().flat_map(|part| part.chunks(2)).map(word).sum();
    ((total + 0xfffe) % 0xffff + 1) as u16
}

fn address(host: u8, ipv6: bool) -> Vec<u8> {
    if ipv6 { [&[0xfd; 1][..], &[0; 14], &[host]].concat() } else { vec![10, 0, 0, host] }
}

impl Datagram {
    /// The IP packet. Its payload is zeros, but for a datagram's number.
    pub fn packet(&self) -> Vec<u8> {
        let ports = [self.from.1.to_be_bytes(), self.to.1.to_be_bytes()].concat();
        let (protocol, at, mut header, content) = match self.body {
            Body::Tcp { seq, ack, flags, stamp, sack } => {
                let mut options = Vec::new();
                if flags & SYN != 0 {
                    options.extend([2, 4, (MSS >> 8) as u8, MSS as u8]);
                }
                if let Some(stamp) = stamp {
                    options.extend([[1, 1, 8, 10], stamp.to_be_bytes(), [0; 4]].concat());
                }
                if let Some((left, right)) = sack {
                    options
                        .extend([[1, 1, 5, 10], left.to_be_bytes(), right.to_be_bytes()].concat());
                }
                let rest = [(5 + options.len() as u8 / 4) << 4, flags, 0xff, 0xff, 0, 0, 0, 0];
                (
                    6,
                    16,
                    [&ports[..], &seq.to_be_bytes(), &ack.to_be_bytes(), &rest, &options].concat(),
                    0,
                )
            }
            Body::Udp { number } => (
                17,
                6,
                [&ports[..], &(8 + self.len as u16).to_be_bytes(), &[0, 0]].concat(),
                number,
            ),
            Body::Echo { number, reply } => {
                let kind = [[8, 0], [128, 129]][usize::from(self.ipv6)][usize::from(reply)];
                let id = if self.from.0 == SERVER.0 { self.to.1 } else { self.from.1 };
                let header = [[kind, 0], [0, 0], id.to_be_bytes(), number.to_be_bytes()].concat();
                (if self.ipv6 { 58 } else { 1 }, 2, header, 0)
            }
        };
        let len = header.len() + self.len as usize;
        header.extend(content.to_be_bytes().iter().take(self.len as usize));
        let (from, to) = (address(self.from.0, self.ipv6), address(self.to.0, self.ipv6));
        let pseudo = [&from[..], &to, &[0, protocol], &(len as u16).to_be_bytes()].concat();
        let right = !sum(&[if protocol == 1 { &[] } else { &pseudo }, &header]);
        let checksum = match self.sum {
            Sum::Right if right == 0 && protocol == 17 => 0xffff,
            Sum::Right => right,
            Sum::Unfinished => sum(&[&pseudo]),
            Sum::Wrong => right ^ 0x0180,
        };
        header[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
        header.resize(len, 0);
        ip(&from, &to, protocol, self.id, self.ttl, &header)
    }

    /// An Ethernet frame, wrapped from the inside out.
    pub fn frame(&self, wraps: &[Wrap]) -> Vec<u8> {
        let ethernet =
            |kind: u16, payload: &[u8]| [&[2; 12][..], &kind.to_be_bytes(), payload].concat();
        let outer = |protocol, header: &[u8], payload: &[u8]| {
            let packet = ip(
                &[172, 16, 0, 1],
                &[172, 16, 0, 2],
                protocol,
                0,
                64,
                &[header, payload].concat(),
            );
            ethernet(0x0800, &packet)
        };
        let udp = |port: u16, header: &[u8], frame: &[u8]| {
            let len = (8 + header.len() + frame.len()) as u16;
            outer(
                17,
                &[&[0xc0, 1][..], &port.to_be_bytes(), &len.to_be_bytes(), &[0, 0], header]
                    .concat(),
                frame,
            )
        };
        let plain = ethernet(if self.ipv6 { 0x86dd } else { 0x0800 }, &self.packet());
        wraps.iter().fold(plain, |frame, wrap| match wrap {
            Wrap::Vlan => ethernet(0x8100, &[&[0, 7], &frame[12..]].concat()),
            Wrap::Mpls => ethernet(0x8847, &[&[0, 1, 1, 64], &frame[14..]].concat()),
            Wrap::Vxlan => udp(4789, &[8, 0, 0, 0, 0, 0, 7, 0], &frame),
            Wrap::Geneve => {
                udp(6081, &[2, 0, 0x65, 0x58, 0, 0, 7, 0, 1, 2, 0x80, 1, 0, 0, 0, 0], &frame)
            }
            Wrap::Gre => outer(47, &[0x20, 0, frame[12], frame[13], 0, 0, 0, 9], &frame[14..]),
            Wrap::Erspan => {
                outer(47, &[0x10, 0, 0x88, 0xbe, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0], &frame)
            }
            Wrap::IpInIp => outer(if frame[12] == 0x86 { 41 } else { 4 }, &[], &frame[14..]),
        })
    }
}

fn ip(from: &[u8], to: &[u8], protocol: u8, id: u16, ttl: u8, payload: &[u8]) -> Vec<u8> {
    let len = payload.len() as u16;
    if from.len() == 16 {
        return [&[0x60, 0, 0, 0][..], &len.to_be_bytes(), &[protocol, ttl], from, to, payload]
            .concat();
    }
    let fields =
        [[0x45, 0], (20 + len).to_be_bytes(), id.to_be_bytes(), [0x40, 0], [ttl, protocol], [0, 0]];
    let mut header = [fields.as_flattened(), from, to].concat();
    let checksum = !sum(&[&header]);
    header[10..12].copy_from_slice(&checksum.to_be_bytes());
    [&header, payload].concat()
}
