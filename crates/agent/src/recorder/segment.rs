//! One file of the flight recorder: a magic line, a version, then frames.
//!
//! A frame is its length and its CRC-32, both 32-bit little-endian, and that many bytes of one zstd
//! stream that runs through the file. Each frame unpacks to one record, as JSON.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use super::{Record, folder};

const MAGIC: &[u8; 20] = b"dropsleuth segment\0\n";
/// Raised only for a change that an older build would misread; added fields need none.
const VERSION: u32 = 1;
const LARGEST_FRAME: u32 = 32 << 20;
const LARGEST_RECORD: usize = 256 << 20;
const WINDOW_LOG: u32 = 19;

pub struct Writer {
    pub path: PathBuf,
    file: Option<File>,
    encoder: zstd::Encoder<'static, Vec<u8>>,
    /// The length of the file, as far as it is known to be whole.
    pub written: u64,
    /// What follows it, and the disk has not taken yet.
    pub unwritten: Vec<u8>,
}

impl Writer {
    /// The file is made by the first [`Self::flush`].
    pub fn new(path: PathBuf) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(Vec::new(), 3)?;
        encoder.window_log(WINDOW_LOG)?;
        let unwritten = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        Ok(Self { path, file: None, encoder, written: 0, unwritten })
    }

    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        let mut json = BufWriter::new(&mut self.encoder);
        serde_json::to_writer(&mut json, record)?;
        json.flush()?;
        drop(json);
        let packed = std::mem::take(self.encoder.get_mut());
        self.unwritten.extend((packed.len() as u32).to_le_bytes());
        self.unwritten.extend(crc32fast::hash(&packed).to_le_bytes());
        self.unwritten.extend(packed);
        Ok(())
    }

    /// After a failure the next call writes the same bytes to the same place.
    pub fn flush(&mut self) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => folder::create(&self.path)?,
        };
        self.file.insert(file).write_all_at(&self.unwritten, self.written)?;
        self.written += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }

    /// Whether someone has deleted the file or changed its length.
    pub fn was_disturbed(&self) -> bool {
        let found = self.file.as_ref().and_then(|file| file.metadata().ok());
        found.is_some_and(|found| found.nlink() == 0 || found.len() != self.written)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), File::sync_data)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It ends in the middle of a frame.
    Torn,
    Damaged,
    Newer(u32),
    Unreadable(String),
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Flaw::Torn => f.write_str("is damaged (cut short)"),
            Flaw::Damaged => f.write_str("is damaged (corrupt)"),
            Flaw::Newer(version) => write!(
                f,
                "is damaged or from a newer dropsleuth (format {version}; this one reads up to {VERSION})"
            ),
            Flaw::Unreadable(error) => write!(f, "cannot be read ({error})"),
        }
    }
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        Flaw::Unreadable(error.to_string())
    }
}

/// Gives `visit` each record up to the end, or up to the first flaw.
pub fn read(mut input: impl Read, mut visit: impl FnMut(Record)) -> Result<(), Flaw> {
    let mut bytes = Vec::new();
    let mut next = |length: u32, bytes: &mut Vec<u8>| {
        bytes.clear();
        let read = input.by_ref().take(length.into()).read_to_end(bytes)?;
        if read == length as usize { Ok(()) } else { Err(Flaw::Torn) }
    };
    let word = |bytes: &[u8]| bytes.first_chunk().map_or(0, |word| u32::from_le_bytes(*word));
    next(MAGIC.len() as u32 + 4, &mut bytes)?;
    match bytes.strip_prefix(MAGIC).map(word) {
        Some(VERSION) => {}
        Some(version) if version > VERSION => return Err(Flaw::Newer(version)),
        _ => return Err(Flaw::Damaged),
    }
    let mut decoder = zstd::stream::write::Decoder::new(Capped(Vec::new()))?;
    let mut is_first = true;
    loop {
        match next(8, &mut bytes) {
            Err(Flaw::Torn) if bytes.is_empty() && !is_first => return Ok(()),
            other => other?,
        }
        let (length, checksum) = (word(&bytes), word(&bytes[4..]));
        if length > LARGEST_FRAME {
            return Err(Flaw::Damaged);
        }
        next(length, &mut bytes)?;
        if crc32fast::hash(&bytes) != checksum {
            return Err(Flaw::Damaged);
        }
        decoder.get_mut().0.clear();
        decoder.write_all(&bytes).and_then(|()| decoder.flush()).map_err(|_| Flaw::Damaged)?;
        visit(serde_json::from_slice(&decoder.get_ref().0).map_err(|_| Flaw::Damaged)?);
        is_first = false;
    }
}

struct Capped(Vec<u8>);

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LARGEST_RECORD {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
