//! The bytes on the wire. Nothing here touches a socket, and no input makes it panic.
//!
//! Every TCP connection begins with an [`Opening`]. One for control goes on with frames: a 32-bit
//! length and JSON. UDP carries only [`Datagram`]s, and only towards a server.

mod control;
mod orders;

pub use control::*;
pub use orders::*;

const MAGIC: [u8; 4] = *b"dspr";
/// Raised only for a change that an older build would misread.
pub const VERSION: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Opening {
    /// Known only to the caller that opened the session, and to those it told.
    pub session: u64,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Control,
    /// Messages of `size` bytes come back. With `once`, the server closes after the first.
    Echo {
        connection: u64,
        size: u16,
        once: bool,
    },
    /// The server discards what it gets.
    Sink,
    /// The server sends for this long, at no more than this rate unless it is zero.
    Source {
        millis: u64,
        bits_per_second: u64,
    },
    /// Another server asks whether this one takes part in the session.
    Confirm {
        challenge: u64,
    },
    /// Back-to-back segments from a mesh peer.
    Burst {
        sender: u16,
        serial: u16,
        bytes: u64,
    },
    /// A neighbouring rank's messages.
    Halo {
        rank: u16,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    Garbage,
    OtherVersion(u8),
}

impl Opening {
    pub const LENGTH: usize = 32;

    pub fn encode(&self) -> [u8; Self::LENGTH] {
        let (kind, short, first, second): (u8, u16, u64, u64) = match self.purpose {
            Purpose::Control => (0, 0, 0, 0),
            Purpose::Echo { connection, size, once } => (1, size, connection, once.into()),
            Purpose::Sink => (2, 0, 0, 0),
            Purpose::Source { millis, bits_per_second } => (3, 0, millis, bits_per_second),
            Purpose::Confirm { challenge } => (4, 0, challenge, 0),
            Purpose::Burst { sender, serial, bytes } => (5, sender, serial.into(), bytes),
            Purpose::Halo { rank } => (6, rank, 0, 0),
        };
        let mut bytes = [0; Self::LENGTH];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&[VERSION, kind]);
        bytes[6..8].copy_from_slice(&short.to_be_bytes());
        bytes[8..]
            .copy_from_slice([self.session, first, second].map(u64::to_be_bytes).as_flattened());
        bytes
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Rejection> {
        let mut fields = Fields::after_magic(bytes)?;
        let ([kind], short) = (fields.take()?, u16::from_be_bytes(fields.take()?));
        let mut long = || fields.take().map(u64::from_be_bytes);
        let (session, first, second) = (long()?, long()?, long()?);
        let purpose = match kind {
            0 => Purpose::Control,
            1 => Purpose::Echo { connection: first, size: short, once: second != 0 },
            2 => Purpose::Sink,
            3 => Purpose::Source { millis: first, bits_per_second: second },
            4 => Purpose::Confirm { challenge: first },
            5 => Purpose::Burst { sender: short, serial: first as u16, bytes: second },
            6 => Purpose::Halo { rank: short },
            _ => return Err(Rejection::Garbage),
        };
        Ok(Self { session, purpose })
    }
}

/// The start of a UDP datagram; the rest is padding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Datagram {
    pub session: u64,
    /// The receiver counts each flow by itself.
    pub flow: u16,
    pub sequence: u64,
}

impl Datagram {
    pub const LENGTH: usize = 23;

    pub fn encode(&self) -> [u8; Self::LENGTH] {
        let mut bytes = [VERSION; Self::LENGTH];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[5..7].copy_from_slice(&self.flow.to_be_bytes());
        bytes[7..]
            .copy_from_slice([self.session, self.sequence].map(u64::to_be_bytes).as_flattened());
        bytes
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Rejection> {
        let mut fields = Fields::after_magic(bytes)?;
        Ok(Self {
            flow: u16::from_be_bytes(fields.take()?),
            session: u64::from_be_bytes(fields.take()?),
            sequence: u64::from_be_bytes(fields.take()?),
        })
    }
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn after_magic(bytes: &'a [u8]) -> Result<Self, Rejection> {
        let mut fields = Self(bytes.strip_prefix(&MAGIC).ok_or(Rejection::Garbage)?);
        match fields.take()? {
            [VERSION] => Ok(fields),
            [other] => Err(Rejection::OtherVersion(other)),
        }
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Rejection> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Rejection::Garbage)?;
        self.0 = rest;
        Ok(*field)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_parses_survives_encoding(kind in 0..9u8, rest in prop::collection::vec(any::<u8>(), 0..40)) {
            let bytes = [&MAGIC[..], &[VERSION, kind], &rest].concat();
            let opening = Opening::parse(&bytes);
            prop_assert_eq!(opening.is_ok(), kind < 7 && bytes.len() >= Opening::LENGTH);
            if let Ok(opening) = opening {
                prop_assert_eq!(Opening::parse(&opening.encode()), Ok(opening));
            }
            if let Ok(datagram) = Datagram::parse(&bytes) {
                prop_assert_eq!(&datagram.encode()[..], &bytes[..Datagram::LENGTH]);
            }
            prop_assert!(parse_frame::<Request>(&bytes).is_err());
        }
    }

    #[test]
    fn other_protocols_and_versions_are_told_apart() {
        assert_eq!(
            Opening::parse(b"GET / HTTP/1.1\r\nHost: example.org\r\n"),
            Err(Rejection::Garbage)
        );
        let mut newer = Opening { session: 1, purpose: Purpose::Control }.encode();
        newer[4] = 9;
        assert_eq!(Opening::parse(&newer), Err(Rejection::OtherVersion(9)));
    }
}
