//! Files that are read into memory in one piece: lists, plans, settings and saved reports.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::decode::{decoded, is_binary};

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// How to call `path` in a message.
pub fn name_of(path: &Path) -> String {
    if is_stdin(path) { "standard input".to_owned() } else { path.display().to_string() }
}

/// `-` is standard input.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// A text of up to `mebibytes`.
pub fn read_text(path: &Path, mebibytes: u64) -> Result<String> {
    text_of(open(path)?, path, mebibytes)
}

/// The same, of a `source` that was opened from `path`.
pub fn text_of(source: impl Read, path: &Path, mebibytes: u64) -> Result<String> {
    let limit = mebibytes << 20;
    let check = |size: u64| {
        ensure!(size <= limit, "it is larger than the limit of {mebibytes} MiB");
        Ok(())
    };
    let size = path.metadata().map_or(0, |file| file.len());
    check(size)?;
    let mut bytes = Vec::with_capacity(size as usize);
    decoded(source).take(limit + 1).read_to_end(&mut bytes)?;
    check(bytes.len() as u64)?;
    let text = String::from_utf8(bytes)?;
    ensure!(!is_binary(&text), "it is not text");
    Ok(text)
}
