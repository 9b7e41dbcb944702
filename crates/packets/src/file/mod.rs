//! pcap and pcapng files, read as a stream in constant memory.

mod input;
mod pcap;
mod pcapng;
mod writer;

use std::io::{self, Read};
use std::ops::Range;

use input::Input;
pub use writer::Writer;

/// No packet or block is longer. BIG TCP, the largest real case, stops at 512 KiB.
const LONGEST_RECORD: usize = 16 << 20;

/// A `LINKTYPE_` number: what the first header of each frame is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkType(pub u16);

impl LinkType {
    pub(crate) const NULL: Self = Self(0);
    pub const ETHERNET: Self = Self(1);
    pub const RAW: Self = Self(101);
    pub(crate) const LOOP: Self = Self(108);
    pub(crate) const SLL: Self = Self(113);
    pub(crate) const IPV4: Self = Self(228);
    pub(crate) const IPV6: Self = Self(229);
    pub(crate) const SLL2: Self = Self(276);
}

/// One captured packet.
#[derive(Debug, Clone, Copy)]
pub struct Frame<'a> {
    /// Counted from 1, as Wireshark does.
    pub number: u64,
    /// Nanoseconds since 1970.
    pub time: i64,
    pub link: LinkType,
    pub interface: u32,
    /// The length before the snap length cut it.
    pub wire_len: u32,
    pub data: &'a [u8],
}

/// What a pcapng file says about its own recording, as far as it has been read.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Recorded {
    /// The name of the interface, when the file has only one.
    pub device: Option<String>,
    pub started: Option<i64>,
    pub stopped: Option<i64>,
    /// Packets that the capturing program had no room for.
    pub dropped: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("not a pcap or pcapng capture{0}")]
    NotACapture(&'static str),
    #[error("damaged after frame {frame}: {what}")]
    Damaged { frame: u64, what: String },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A frame whose bytes are still in the input buffer.
struct Located {
    time: i64,
    link: LinkType,
    interface: u32,
    wire_len: u32,
    bytes: Range<usize>,
}

enum Format {
    Pcap(pcap::Header),
    Pcapng(pcapng::Section),
}

/// Reads pcap or pcapng, plain or compressed with gzip or zstd.
pub struct Reader<'a> {
    input: Input<'a>,
    format: Format,
    recorded: Recorded,
}

impl<'a> Reader<'a> {
    pub fn new(source: impl Read + 'a) -> Result<Self, ReadError> {
        let mut input = Input::new(source)?;
        let format = match input.peek(4)? {
            None => return Err(ReadError::NotACapture(": it is empty or too short")),
            Some(magic) if magic == pcapng::MAGIC => Format::Pcapng(pcapng::Section::default()),
            Some(_) => Format::Pcap(pcap::Header::read(&mut input)?),
        };
        Ok(Self { input, format, recorded: Recorded::default() })
    }

    /// The next frame, or `None` after the last whole one.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, ReadError> {
        let located = match &mut self.format {
            Format::Pcap(header) => header.next(&mut self.input)?,
            Format::Pcapng(section) => section.next(&mut self.input, &mut self.recorded)?,
        };
        let Some(Located { time, link, interface, wire_len, bytes }) = located else {
            return Ok(None);
        };
        self.input.frames += 1;
        let data = self.input.bytes(bytes);
        let wire_len = wire_len.max(data.len() as u32);
        Ok(Some(Frame { number: self.input.frames, time, link, interface, wire_len, data }))
    }

    /// Whether the file ended in the middle of a record. Meaningful after the last frame.
    pub fn cut_short(&self) -> bool {
        self.input.cut_short()
    }

    pub fn recorded(&self) -> &Recorded {
        &self.recorded
    }
}

/// The byte order of a file. Callers have checked that the bytes are there.
#[derive(Debug, Clone, Copy, Default)]
struct Order {
    big: bool,
}

impl Order {
    #[inline]
    fn u16(self, bytes: &[u8], at: usize) -> u16 {
        let value = u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        if self.big { value.swap_bytes() } else { value }
    }

    #[inline]
    fn u32(self, bytes: &[u8], at: usize) -> u32 {
        let word = &bytes[at..at + 4];
        let value = u32::from_le_bytes([word[0], word[1], word[2], word[3]]);
        if self.big { value.swap_bytes() } else { value }
    }

    fn u64(self, bytes: &[u8], at: usize) -> u64 {
        let (first, second) = (u64::from(self.u32(bytes, at)), u64::from(self.u32(bytes, at + 4)));
        if self.big { first << 32 | second } else { second << 32 | first }
    }
}
