//! A sliding buffer over a stream that may be compressed.

use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::Range;

use super::ReadError;

/// Small enough to stay in the CPU's cache between the read and the decoding.
const BUFFER: usize = 128 << 10;

pub struct Input<'a> {
    source: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    stream_cut: bool,
    pub frames: u64,
}

impl<'a> Input<'a> {
    pub fn new(mut source: impl Read + 'a) -> io::Result<Self> {
        let mut magic = Vec::new();
        source.by_ref().take(4).read_to_end(&mut magic)?;
        let whole = Cursor::new(magic.clone()).chain(source);
        let source: Box<dyn Read> = match magic[..] {
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                Box::new(zstd::Decoder::new(whole)?)
            }
            _ => Box::new(whole),
        };
        Ok(Self { source, buffer: vec![0; BUFFER], start: 0, end: 0, stream_cut: false, frames: 0 })
    }

    /// The next `len` bytes, or `None` if the stream ends first.
    #[inline]
    pub fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        if self.end - self.start < len && !self.refill(len)? {
            return Ok(None);
        }
        Ok(Some(&self.buffer[self.start..self.start + len]))
    }

    /// Moves past bytes that were peeked at. They stay at the returned offset until the next peek.
    #[inline]
    pub fn consume(&mut self, len: usize) -> usize {
        self.start += len;
        self.start - len
    }

    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.buffer[range]
    }

    pub fn cut_short(&self) -> bool {
        self.stream_cut || self.start < self.end
    }

    #[cold]
    pub fn damaged(&self, what: impl Into<String>) -> ReadError {
        ReadError::Damaged { frame: self.frames, what: what.into() }
    }

    #[cold]
    fn refill(&mut self, len: usize) -> io::Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.buffer.len() < len {
            self.buffer.resize(len, 0);
        }
        while self.end < len && !self.stream_cut {
            match self.source.read(&mut self.buffer[self.end..]) {
                Ok(0) => break,
                Ok(read) => self.end += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.stream_cut = true,
                Err(error) => return Err(error),
            }
        }
        Ok(self.end >= len)
    }
}
