//! The state folder: the segments in it, and the lock that gives it to one agent.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{FlockOperation, flock};

use crate::time::{self, SECOND};

/// `00000012-1772373900.segment`: a serial number, as clocks can go back, and its start.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentFile {
    pub serial: u64,
    pub start_us: u64,
    pub path: PathBuf,
}

impl SegmentFile {
    pub fn new(folder: &Path, serial: u64, start_us: u64) -> Self {
        let path = folder.join(format!("{serial:08}-{}.segment", start_us / SECOND));
        Self { serial, start_us, path }
    }

    fn parse(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_suffix(".segment")?;
        let (serial, start) = name.split_once('-')?;
        let start_us = start.parse::<u64>().ok()?.checked_mul(SECOND)?;
        Some(Self { serial: serial.parse::<u32>().ok()?.into(), start_us, path })
    }
}

/// Oldest first.
pub fn list(folder: &Path) -> io::Result<Vec<SegmentFile>> {
    let paths = fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    let mut segments: Vec<_> = paths.filter_map(SegmentFile::parse).collect();
    segments.sort();
    Ok(segments)
}

/// Makes the folder, and holds it for as long as the result lives.
pub fn claim(folder: &Path) -> Result<File> {
    let open = || {
        fs::DirBuilder::new().recursive(true).mode(0o750).create(folder)?;
        rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?;
        File::open(folder)
    };
    let held =
        open().with_context(|| format!("cannot use the state folder {}", folder.display()))?;
    // `history` takes the lock for an instant, to see whether an agent runs.
    for _ in 0..20 {
        if flock(&held, FlockOperation::NonBlockingLockExclusive).is_ok() {
            return Ok(held);
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    bail!("another agent is using the state folder {}", folder.display())
}

pub fn is_claimed(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|open| flock(open, FlockOperation::NonBlockingLockShared).is_err())
}

/// Deletes the oldest segments until the rest take at most `bytes`, and those that ended too long
/// ago. Gives the size of the rest.
pub fn expire(folder: &Path, bytes: u64, oldest_us: u64) -> u64 {
    let (mut kept, mut is_over) = (0, false);
    for segment in list(folder).unwrap_or_default().iter().rev() {
        let Ok(found) = fs::metadata(&segment.path) else { continue };
        let modified =
            found.modified().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
        is_over |= kept + found.len() > bytes;
        let is_old = modified.is_some_and(|end| time::micros(end) < oldest_us);
        if !(is_over || is_old) || fs::remove_file(&segment.path).is_err() {
            kept += found.len();
        }
    }
    kept
}
