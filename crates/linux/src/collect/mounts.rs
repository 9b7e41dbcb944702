//! Network namespaces that a bind mount keeps alive, as Docker's and CNI plugins' do.

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;

use dropsleuth_core::model::NetnsId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{files, process};

#[derive(Debug)]
pub struct Mounts {
    table: Option<File>,
    found: Option<Vec<(NetnsId, PathBuf)>>,
}

impl Mounts {
    pub fn open() -> Self {
        Self { table: File::open("/proc/self/mountinfo").ok(), found: None }
    }

    /// Reads the table, which is long on a container host, only when it has changed.
    pub fn namespaces(&mut self) -> &[(NetnsId, PathBuf)] {
        if let Some(table) = &mut self.table {
            let changed =
                poll(&mut [PollFd::new(table, PollFlags::PRI)], Some(&Timespec::default()));
            if changed != Ok(0) || self.found.is_none() {
                let text = table.rewind().and_then(|()| files::read_open(table));
                self.found = text.ok().map(|text| text.lines().filter_map(parse).collect());
            }
        }
        self.found.as_deref().unwrap_or_default()
    }
}

fn parse(line: &str) -> Option<(NetnsId, PathBuf)> {
    const ESCAPES: [(&str, &str); 4] =
        [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let mut fields = line.split(' ');
    let id = process::inode_in(fields.nth(3)?, "net")?;
    let escaped = fields.next()?.to_owned();
    Some((id, ESCAPES.iter().fold(escaped, |path, (from, to)| path.replace(from, to)).into()))
}
