//! Saves dropped packets.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use dropsleuth_linux::stream::Dropped;
use dropsleuth_packets::decode::Decoder;
use dropsleuth_packets::file::{LinkType, Writer};

use super::lines;
use crate::files::{self, Kind, cannot_write};

/// Grows by whole packets, so that it can be read while it is written, and after `kill -9`.
pub struct DropFile {
    pub path: PathBuf,
    pub packets: u64,
    /// An earlier capture, which `path` replaces at the end.
    earlier: Option<PathBuf>,
    file: File,
    length: u64,
    pending: Pending,
    writer: Writer<Pending>,
    interfaces: BTreeMap<String, u32>,
    snap_length: u32,
}

#[derive(Clone, Default)]
struct Pending(Rc<RefCell<Vec<u8>>>);

impl Write for Pending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where the file grows, if an earlier capture is at `path`.
fn partial(path: &Path) -> Option<PathBuf> {
    let is_taken = fs::symlink_metadata(path).is_ok_and(|old| old.is_file() && old.len() > 0);
    let mut partial = path.to_owned();
    partial.as_mut_os_string().push(".partial");
    is_taken.then_some(partial)
}

impl DropFile {
    pub fn check(path: &Path) -> Result<()> {
        files::check(Some(path), Kind::Capture)?;
        files::check(partial(path).as_deref(), Kind::Capture)
    }

    pub fn create(path: &Path, snap_length: u32) -> Result<Self> {
        let (path, earlier) = match partial(path) {
            Some(partial) => (partial, Some(path.to_owned())),
            None => (path.to_owned(), None),
        };
        let pending = Pending::default();
        let mut created = Self {
            file: files::create(&path, Kind::Capture)?,
            path,
            packets: 0,
            earlier,
            length: 0,
            writer: Writer::new(pending.clone())?,
            pending,
            interfaces: BTreeMap::new(),
            snap_length,
        };
        // Some readers refuse a file without an interface, which one without drops would be.
        created.interface(String::new())?;
        created.save([], None)?;
        Ok(created)
    }

    /// With a decoder to find their end, only headers are kept.
    pub fn save<'a>(
        &mut self,
        drops: impl IntoIterator<Item = &'a Dropped>,
        headers: Option<&Decoder>,
    ) -> Result<()> {
        let mut added = 0;
        for drop in drops.into_iter().filter(|drop| !drop.frame.bytes.is_empty()) {
            let interface = self.interface(lines::location(&drop.location))?;
            let bytes = &drop.frame.bytes[..drop.frame.bytes.len().min(self.snap_length as usize)];
            let end =
                headers.map(|it| it.headers_len(LinkType::ETHERNET, bytes, drop.frame.length));
            let bytes = &bytes[..end.unwrap_or(bytes.len())];
            let comment = lines::comment(drop);
            self.writer.packet(
                interface,
                drop.time_unix_ns,
                drop.frame.length,
                bytes,
                Some(&comment),
            )?;
            added += 1;
        }
        let blocks = self.pending.0.take();
        if let Err(error) = self.file.write_all(&blocks) {
            // A full disk may have taken half a packet. A pipe cannot be cut, and need not be.
            let _ = self.file.set_len(self.length);
            return Err(error).with_context(|| cannot_write(&self.path));
        }
        self.length += blocks.len() as u64;
        self.packets += added;
        Ok(())
    }

    /// Tells readers of the file how many drops it lacks.
    pub fn end(&mut self, left_out: u64) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.writer.stopped(0, now.as_nanos() as i64, left_out)?;
        self.save([], None)?;
        if let Some(earlier) = self.earlier.take() {
            fs::rename(&self.path, &earlier).with_context(|| cannot_write(&earlier))?;
            self.path = earlier;
        }
        Ok(())
    }

    fn interface(&mut self, name: String) -> io::Result<u32> {
        if let Some(number) = self.interfaces.get(&name) {
            return Ok(*number);
        }
        let shown = if name.is_empty() { "unknown" } else { &name };
        let number = self.writer.interface(shown, LinkType::ETHERNET, self.snap_length)?;
        self.interfaces.insert(name, number);
        Ok(number)
    }
}
