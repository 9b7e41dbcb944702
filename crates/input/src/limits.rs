//! The limits on input, and the readers that enforce them.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use anyhow::{Result, ensure};
use dropsleuth_core::text::number;

use super::Kind;

const DEEPEST_NESTING: usize = 4;
pub const LONGEST_LINE: usize = 16 << 20;
const MOST_TEXT: u64 = 256 << 20;
const MOST_LINES: u64 = 3_000_000;
const MOST_ENTRIES: u64 = 1_000_000;
const LARGEST_ENTRY: u64 = 8 << 30;
const MOST_UNPACKED: u64 = 32 << 30;
/// Real reports shrink some tens of times. Past the first bytes, more than this is a bomb.
const HIGHEST_RATIO: u64 = 200;
const UNPACKED_AT_ANY_RATIO: u64 = 1 << 30;
const XZ_MEMORY: u64 = 256 << 20;
const LARGEST_HELD_ZIP: u64 = 256 << 20;
const CUT_IT_DOWN: &str = "cut it down to the output that matters";

/// What all inputs of one run have used.
#[derive(Default)]
pub struct Budget {
    text: u64,
    lines: u64,
    entries: u64,
}

impl Budget {
    pub fn check_room(&self, text: u64) -> Result<()> {
        ensure!(
            self.text + text <= MOST_TEXT,
            "it has more text than the limit of {} MiB; {CUT_IT_DOWN}",
            MOST_TEXT >> 20
        );
        Ok(())
    }

    pub fn spend_text(&mut self, text: &str) -> Result<()> {
        self.text += text.len() as u64;
        self.lines += memchr::memchr2_iter(b'\n', b'\r', text.as_bytes())
            .count()
            .div_ceil(if text.contains("\r\n") { 2 } else { 1 }) as u64;
        self.check_room(0)?;
        ensure!(
            self.lines <= MOST_LINES,
            "it has more lines than the limit of {}; {CUT_IT_DOWN}",
            number(MOST_LINES)
        );
        Ok(())
    }

    pub fn spend_entry(&mut self, path: &str, size: u64) -> Result<()> {
        self.entries += 1;
        ensure!(
            self.entries <= MOST_ENTRIES,
            "it has more entries than the limit of {}",
            number(MOST_ENTRIES)
        );
        ensure!(
            size <= LARGEST_ENTRY,
            "{path} in it is larger than the limit of {} GiB",
            LARGEST_ENTRY >> 30
        );
        Ok(())
    }
}

/// Counts what is read, and lets `check` refuse it.
pub struct Metered<R, F> {
    inner: R,
    total: u64,
    check: F,
}

impl<R: Read, F: FnMut(u64) -> Result<(), String>> Metered<R, F> {
    pub fn new(inner: R, check: F) -> Self {
        Self { inner, total: 0, check }
    }
}

impl<R: Read, F: FnMut(u64) -> Result<(), String>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.total += length as u64;
        (self.check)(self.total).map_err(io::Error::other)?;
        Ok(length)
    }
}

/// Decompresses a stream, also one of several members.
pub fn unpack<'r>(kind: Kind, input: impl Read + 'r) -> Result<impl Read + 'r> {
    const BUFFER: usize = 128 << 10;
    let packed = Rc::new(Cell::new(0));
    let counter = packed.clone();
    let counted = Metered::new(input, move |total| {
        counter.set(total);
        Ok(())
    });
    let input = BufReader::with_capacity(BUFFER, counted);
    let decoder: Box<dyn Read> = match kind {
        Kind::Xz => {
            let stream = liblzma::stream::Stream::new_stream_decoder(
                XZ_MEMORY,
                liblzma::stream::CONCATENATED,
            )?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(input, stream))
        }
        Kind::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        Kind::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        _ => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
    };
    let checked = Metered::new(Damage(decoder), move |total| check_unpacked(total, packed.get()));
    Ok(BufReader::with_capacity(BUFFER, checked))
}

pub fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= DEEPEST_NESTING,
        "it is packed more than {DEEPEST_NESTING} layers deep, which is the limit"
    );
    Ok(())
}

/// A zip's index is at its end, so one that is no file of its own is held in memory.
pub fn held_zip(input: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(LARGEST_HELD_ZIP + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_HELD_ZIP,
        "a zip in a pipe, folder or archive has a limit of {} MiB; give it as a file",
        LARGEST_HELD_ZIP >> 20
    );
    Ok(bytes)
}

/// Meters an entry of a zip of `packed` bytes. `unpacked` is what all its entries have given.
pub fn zip_entry(entry: impl Read, unpacked: &mut u64, packed: u64) -> impl Read {
    let before = *unpacked;
    Metered::new(Damage(entry), move |total| {
        *unpacked = before + total;
        check_unpacked(*unpacked, packed)
    })
}

fn check_unpacked(total: u64, packed: u64) -> Result<(), String> {
    match total {
        MOST_UNPACKED.. => {
            Err(format!("it unpacks to more than the limit of {} GiB", MOST_UNPACKED >> 30))
        }
        UNPACKED_AT_ANY_RATIO.. if total / HIGHEST_RATIO > packed => Err(format!(
            "it unpacks to more than {HIGHEST_RATIO} times its size, which is the limit"
        )),
        _ => Ok(()),
    }
}

/// Words a decoder's errors for a user.
struct Damage<R>(R);

impl<R: Read> Read for Damage<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.to_string() {
            words if words.contains("limit") => error,
            words => io::Error::other(format!("it is cut short or damaged ({words})")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_archive_of_an_ordinary_ratio_is_refused_only_at_the_limit() {
        assert_eq!(check_unpacked((32 << 30) - 1, 1 << 30), Ok(()));
        assert!(check_unpacked(32 << 30, 1 << 30).unwrap_err().contains("32 GiB"));
    }
}
