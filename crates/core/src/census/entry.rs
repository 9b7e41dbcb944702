//! One entry of a table, whichever way it was read.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

const PROTOCOLS: [(u8, &str); 9] = [
    (1, "icmp"),
    (2, "igmp"),
    (TCP, "tcp"),
    (UDP, "udp"),
    (33, "dccp"),
    (47, "gre"),
    (58, "icmpv6"),
    (132, "sctp"),
    (136, "udplite"),
];

pub fn protocol_name(number: u8) -> Cow<'static, str> {
    let known = PROTOCOLS.iter().find(|(known, _)| *known == number);
    known.map_or_else(|| format!("protocol {number}").into(), |(_, name)| (*name).into())
}

/// From a name in any letter case, or a number.
pub fn protocol_number(name: &str) -> Option<u8> {
    let known = PROTOCOLS.iter().find(|(_, known)| known.eq_ignore_ascii_case(name));
    known.map(|(number, _)| *number).or_else(|| name.parse().ok())
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Entry {
    pub protocol: u8,
    pub state: Option<TcpState>,
    pub zone: u16,
    pub replied: bool,
    pub assured: bool,
    /// Whole seconds until it expires.
    pub timeout_s: Option<u32>,
    pub original: Tuple,
    pub reply: Tuple,
}

/// Ports are zero in protocols that have none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub source_port: u16,
    pub destination_port: u16,
}

impl Default for Tuple {
    fn default() -> Self {
        let nowhere = Ipv4Addr::UNSPECIFIED.into();
        Self { source: nowhere, destination: nowhere, source_port: 0, destination_port: 0 }
    }
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TcpState(u8);

/// Linux's states in the order of their numbers, then those that only Open vSwitch has.
const STATES: [&str; 15] = [
    "NONE",
    "SYN_SENT",
    "SYN_RECV",
    "ESTABLISHED",
    "FIN_WAIT",
    "CLOSE_WAIT",
    "LAST_ACK",
    "TIME_WAIT",
    "CLOSE",
    "SYN_SENT2",
    "CLOSED",
    "CLOSING",
    "FIN_WAIT_1",
    "FIN_WAIT_2",
    "LISTEN",
];

impl TcpState {
    pub const SYN_SENT: Self = Self(1);
    pub const LAST_ACK: Self = Self(6);
    pub const TIME_WAIT: Self = Self(7);
    pub const CLOSE: Self = Self(8);
    const SYN_SENT2: Self = Self(9);
    const CLOSED: Self = Self(10);
    const CLOSING: Self = Self(11);

    pub fn from_linux(number: u8) -> Option<Self> {
        (number <= Self::SYN_SENT2.0).then_some(Self(number))
    }

    pub fn named(name: &str) -> Option<Self> {
        STATES.iter().position(|known| known.eq_ignore_ascii_case(name)).map(|at| Self(at as u8))
    }

    pub fn name(self) -> &'static str {
        STATES[usize::from(self.0)]
    }

    /// Both ends have sent their FIN, or one has reset it.
    pub fn is_closed(self) -> bool {
        [Self::LAST_ACK, Self::TIME_WAIT, Self::CLOSE, Self::CLOSED, Self::CLOSING].contains(&self)
    }
}
