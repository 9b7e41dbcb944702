//! Who talks to whom.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
}

/// An IPv6 address, or an IPv4 address mapped into one, as two words.
pub(crate) type Address = [u64; 2];

/// One direction of a conversation. An ICMP echo's identifier stands in for both ports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub(crate) from: Address,
    pub(crate) to: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u8,
}

impl Flow {
    pub fn source(&self) -> IpAddr {
        ip(self.from)
    }

    pub fn destination(&self) -> IpAddr {
        ip(self.to)
    }

    #[inline]
    pub fn reversed(&self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            source_port: self.destination_port,
            destination_port: self.source_port,
            protocol: self.protocol,
        }
    }

    /// The same value for both directions, and which of the two (0 or 1) this one is.
    #[inline]
    pub(crate) fn conversation(&self) -> (Self, usize) {
        let from = (self.from[1], self.from[0], self.source_port);
        if from <= (self.to[1], self.to[0], self.destination_port) {
            (*self, 0)
        } else {
            (self.reversed(), 1)
        }
    }

    /// The inverse of [`Flow::conversation`].
    pub(crate) fn side(&self, side: usize) -> Self {
        if side == 0 { *self } else { self.reversed() }
    }
}

fn ip([high, low]: Address) -> IpAddr {
    Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical()
}

impl Hash for Flow {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let ports = u64::from(self.source_port) << 16 | u64::from(self.destination_port);
        state.write_u64(self.from[1]);
        state.write_u64(self.to[1]);
        state.write_u64(self.from[0] ^ self.to[0].rotate_left(29));
        state.write_u64(ports << 8 | u64::from(self.protocol));
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, destination) = (self.source(), self.destination());
        let from = SocketAddr::new(source, self.source_port);
        let to = SocketAddr::new(destination, self.destination_port);
        match self.protocol {
            protocol::TCP => write!(f, "TCP {from} > {to}"),
            protocol::UDP => write!(f, "UDP {from} > {to}"),
            protocol::ICMP | protocol::ICMPV6 => write!(f, "ICMP {source} > {destination}"),
            other => write!(f, "protocol {other} {source} > {destination}"),
        }
    }
}
