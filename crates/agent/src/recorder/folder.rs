//! The state folder: the segments in it, and the lock that gives it to one agent.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_linux::clock::Clock;
use rustix::fs::{FlockOperation, Mode, OFlags, flock};

use super::LONGEST_SEGMENT;
use crate::time::SECOND;

pub const BASELINES: &str = "baselines-v1.json";
/// Other folders than these show that the state folder is not ours alone.
const OWN_FOLDERS: [&str; 2] = ["tune", "lost+found"];

/// `00000012-1772373900-5e1f09c2-1772300000123456.segment`: a serial number, as clocks can go back,
/// its start, and the setting of the clock that its times are by. Early segments lack the last.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentFile {
    pub serial: u64,
    pub start_us: u64,
    pub clock: Option<Clock>,
    pub path: PathBuf,
}

impl SegmentFile {
    pub fn new(folder: &Path, serial: u64, start_us: u64, clock: Clock) -> Self {
        let (start, Clock { boot, booted_us }) = (start_us / SECOND, clock);
        let path = folder.join(format!("{serial:08}-{start}-{boot:08x}-{booted_us}.segment"));
        Self { serial, start_us, clock: Some(clock), path }
    }

    fn parse(path: PathBuf) -> Option<Self> {
        let mut parts = path.file_name()?.to_str()?.strip_suffix(".segment")?.splitn(4, '-');
        let serial = parts.next()?.parse::<u32>().ok()?.into();
        let start_us = parts.next()?.parse::<i64>().ok()?.checked_mul(SECOND as i64)? as u64;
        let clock = match parts.next() {
            Some(boot) => Some(Clock {
                boot: u32::from_str_radix(boot, 16).ok()?,
                booted_us: parts.next()?.parse().ok()?,
            }),
            None => None,
        };
        Some(Self { serial, start_us, clock, path })
    }

    /// The time from its start to a later moment, as far as that has surely passed. Between two
    /// boots, a long pause cannot be told from a clock that was set.
    fn time_until(&self, later_us: u64, clock: Option<Clock>) -> u64 {
        match clock.zip(self.clock).and_then(|(later, own)| later.ahead_of(own)) {
            Some(step) => later_us.saturating_sub(self.start_us.saturating_add_signed(step)),
            None => later_us.saturating_sub(self.start_us).min(LONGEST_SEGMENT),
        }
    }
}

/// Oldest first.
pub fn list(folder: &Path) -> io::Result<Vec<SegmentFile>> {
    let paths = fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    let mut segments: Vec<_> = paths.filter_map(SegmentFile::parse).collect();
    segments.sort();
    Ok(segments)
}

/// Makes the folder and all that it holds private, and keeps it for as long as the result lives.
pub fn claim(folder: &Path) -> Result<File> {
    let open = || {
        ensure!(
            !without_slash(folder).is_symlink(),
            "it is a symbolic link; name the folder that it leads to"
        );
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?;
        let held = open_itself(folder)?;
        make_private(folder, &held)?;
        Ok(held)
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

/// A final slash would make the kernel follow a link.
fn without_slash(path: &Path) -> PathBuf {
    path.components().collect()
}

fn open_itself(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(without_slash(path), flags, Mode::empty())?.into())
}

/// A folder such as `/tmp` or `/var/lib` keeps its mode, as others depend on it.
fn make_private(folder: &Path, held: &File) -> Result<()> {
    let is_foreign_folder = |entry: fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && !OWN_FOLDERS.iter().any(|own| entry.file_name() == *own)
    };
    let is_sticky = Mode::from_raw_mode(held.metadata()?.permissions().mode()).contains(Mode::SVTX);
    if !is_sticky && !fs::read_dir(folder)?.flatten().any(is_foreign_folder) {
        // Only its owner may; the files are private in any case.
        let _ = held.set_permissions(Permissions::from_mode(0o700));
    }
    let segments = list(folder)?.into_iter().map(|segment| segment.path);
    for path in segments.chain([folder.join(BASELINES)]) {
        if let Ok(file) = open_itself(&path) {
            file.set_permissions(Permissions::from_mode(0o600))
                .with_context(|| format!("cannot make {} private", path.display()))?;
        }
    }
    Ok(())
}

/// A new, private file in the state folder. Neither of the two may be a link.
pub fn create(path: &Path) -> io::Result<File> {
    let folder = open_itself(path.parent().unwrap_or(path))?;
    let (name, mode) = (path.file_name().unwrap_or_default(), Mode::RUSR | Mode::WUSR);
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, mode)?.into())
}

/// Replaces a file in the state folder, whole or not at all.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let _ = fs::remove_file(&draft);
    let written = create(&draft)?.write_all(bytes).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

pub fn is_claimed(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|open| flock(open, FlockOperation::NonBlockingLockShared).is_err())
}

/// Deletes the oldest segments until the rest take at most `bytes`, and those that ended over
/// `age_us` before `next` begins. Gives the size of the rest.
pub fn expire(folder: &Path, bytes: u64, age_us: u64, next: &SegmentFile) -> u64 {
    let (mut kept, mut is_over, mut next, mut next_age) = (0, false, next, 0u64);
    let segments = list(folder).unwrap_or_default();
    for segment in segments.iter().rev() {
        let until_next = segment.time_until(next.start_us, next.clock);
        let is_old = next_age.saturating_add(until_next.saturating_sub(LONGEST_SEGMENT)) > age_us;
        (next, next_age) = (segment, next_age.saturating_add(until_next));
        let Ok(found) = fs::metadata(&segment.path) else { continue };
        is_over |= kept + found.len() > bytes;
        if !(is_over || is_old) || fs::remove_file(&segment.path).is_err() {
            kept += found.len();
        }
    }
    kept
}
