//! Building requests.

use super::HEADER_LENGTH;

const NLM_F_REQUEST: u16 = 0x1;
const NLA_F_NESTED: u16 = 0x8000;

/// A message to the kernel: its type, the family's fixed header, and attributes.
#[derive(Debug, Clone)]
pub struct Request {
    kind: u16,
    flags: u16,
    payload: Vec<u8>,
}

impl Request {
    pub fn new(kind: u16, header: &[u8]) -> Self {
        Self { kind, flags: NLM_F_REQUEST, payload: header.to_vec() }.padded()
    }

    /// Adds flags such as `NLM_F_CREATE`. Those for dumps and acknowledgements are set on sending.
    pub fn flags(mut self, flags: u16) -> Self {
        self.flags |= flags;
        self
    }

    /// # Panics
    /// If the value is longer than the 64 KiB that an attribute can hold.
    pub fn attribute(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(value.len() + 4).expect("attribute fits in 64 KiB");
        self.payload.extend(length.to_ne_bytes());
        self.payload.extend(kind.to_ne_bytes());
        self.payload.extend(value);
        self.padded()
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.attribute(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.attribute(kind | NLA_F_NESTED, &fill(Self::new(0, &[])).payload)
    }

    /// The message as it is sent, for callers that batch several themselves.
    pub fn encode(&self, flags: u16, sequence: u32) -> Vec<u8> {
        let length = HEADER_LENGTH + self.payload.len();
        let mut message = Vec::with_capacity(length);
        message.extend((length as u32).to_ne_bytes());
        message.extend(self.kind.to_ne_bytes());
        message.extend((self.flags | flags).to_ne_bytes());
        message.extend(sequence.to_ne_bytes());
        message.extend(0u32.to_ne_bytes());
        message.extend(&self.payload);
        message
    }

    fn padded(mut self) -> Self {
        self.payload.resize(self.payload.len().next_multiple_of(4), 0);
        self
    }
}
