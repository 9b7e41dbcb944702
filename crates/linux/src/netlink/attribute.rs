//! Reading replies. Whatever is shorter than expected reads as `None`.

use std::borrow::Cow;
use std::net::IpAddr;

/// The top bits of an attribute's type mark nesting and byte order.
const TYPE_MASK: u16 = 0x3fff;

/// The payload of a message or of an attribute. Numbers are in host order unless named `be`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn array_at<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        self.0.get(offset..)?.first_chunk().copied()
    }

    pub fn u8_at(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub fn u16_at(self, offset: usize) -> Option<u16> {
        self.array_at(offset).map(u16::from_ne_bytes)
    }

    pub fn u32_at(self, offset: usize) -> Option<u32> {
        self.array_at(offset).map(u32::from_ne_bytes)
    }

    pub fn i32_at(self, offset: usize) -> Option<i32> {
        self.array_at(offset).map(i32::from_ne_bytes)
    }

    pub fn u64_at(self, offset: usize) -> Option<u64> {
        self.array_at(offset).map(u64::from_ne_bytes)
    }

    pub fn be16_at(self, offset: usize) -> Option<u16> {
        self.array_at(offset).map(u16::from_be_bytes)
    }

    pub fn be32_at(self, offset: usize) -> Option<u32> {
        self.array_at(offset).map(u32::from_be_bytes)
    }

    pub fn be64_at(self, offset: usize) -> Option<u64> {
        self.array_at(offset).map(u64::from_be_bytes)
    }

    /// A number of 32 or 64 bits, whichever was sent.
    pub fn uint(self) -> Option<u64> {
        self.u64_at(0).or_else(|| self.u32_at(0).map(u64::from))
    }

    /// An IPv4 or IPv6 address, told apart by length.
    pub fn address(self) -> Option<IpAddr> {
        match self.0.len() {
            4 => self.array_at::<4>(0).map(IpAddr::from),
            16 => self.array_at::<16>(0).map(IpAddr::from),
            _ => None,
        }
    }

    /// The text before the first NUL.
    pub fn text(self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.0.split(|&byte| byte == 0).next().unwrap_or_default())
    }

    pub fn nested(self) -> Attributes<'a> {
        Attributes(self.0)
    }

    /// The attributes that follow a fixed header.
    pub fn attributes_after(self, header_length: usize) -> Attributes<'a> {
        Attributes(self.0.get(header_length.next_multiple_of(4)..).unwrap_or_default())
    }
}

/// Yields each attribute's type and payload, and stops at a malformed one.
#[derive(Debug, Clone, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    /// The first attribute of a type.
    pub fn get(&self, kind: u16) -> Option<Bytes<'a>> {
        self.clone().find(|(found, _)| *found == kind).map(|(_, payload)| payload)
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, Bytes<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let header = Bytes(self.0);
        let (length, kind) = (usize::from(header.u16_at(0)?), header.u16_at(2)?);
        let payload = self.0.get(4..length)?;
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind & TYPE_MASK, Bytes(payload)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::Request;

    #[test]
    fn reads_what_a_request_wrote_and_survives_any_cut() {
        let message = Request::new(16, &[0])
            .attribute(999, b"odd")
            .nested(2, |inner| inner.text(1, "veth").attribute(2, &7u32.to_ne_bytes()))
            .encode(0, 1);
        let inner = Bytes(&message).attributes_after(17).get(2).unwrap().nested();
        assert_eq!(inner.get(1).unwrap().text(), "veth");
        assert_eq!(inner.get(2).unwrap().uint(), Some(7));
        for cut in 0..message.len() {
            assert!(Bytes(&message[..cut]).attributes_after(17).get(2).is_none());
        }
    }

    #[test]
    fn a_length_of_zero_ends_the_walk() {
        assert_eq!(Bytes(&[0; 64]).nested().count(), 0);
    }
}
