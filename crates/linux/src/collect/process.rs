//! Processes and the files that they hold open.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;

use dropsleuth_core::model::{NetnsId, Process};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};

use super::files;

const PF_KTHREAD: u64 = 0x0020_0000;

#[derive(Debug, Clone)]
pub struct Status {
    pub process: Process,
    pub parent: u32,
    /// In clock ticks since boot.
    pub started: u64,
    pub is_kernel_thread: bool,
    pub cpu_ticks: u64,
    pub last_cpu: u32,
}

pub fn status(pid: u32) -> Option<Status> {
    status_in(pid, &format!("/proc/{pid}"))
}

/// Of the process or thread that has this directory.
pub fn status_in(pid: u32, directory: &str) -> Option<Status> {
    let text = files::read(format!("{directory}/stat")).ok()?;
    // The name may itself hold spaces and brackets.
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
    // Numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    Some(Status {
        process: Process { pid, name: name.to_owned(), state: fields.first()?.chars().next() },
        parent: field(4)? as u32,
        started: field(22)?,
        is_kernel_thread: field(9)? & PF_KTHREAD != 0,
        cpu_ticks: field(14)? + field(15)?,
        last_cpu: field(39)? as u32,
    })
}

/// All processes but the kernel's own threads, which on a small host are most of them.
pub fn all() -> impl Iterator<Item = u32> {
    // In a pid namespace, pid 2 is an ordinary process.
    let kernel = status(2).filter(|two| two.parent == 0 && two.process.name == "kthreadd");
    let threads = kernel.and_then(|_| files::read("/proc/2/task/2/children").ok());
    let threads: HashSet<u32> = threads
        .iter()
        .flat_map(|list| list.split(' '))
        .filter_map(|pid| pid.parse().ok())
        .collect();
    files::numbered_entries("/proc").into_iter().flatten().filter(move |pid| !threads.contains(pid))
}

/// The network namespace of a process or thread, given its directory in `/proc`.
pub fn namespace_of(directory: &str) -> io::Result<NetnsId> {
    let link = std::fs::read_link(format!("{directory}/ns/net"))?;
    let id = link.to_str().and_then(|link| inode_in(link, "net"));
    id.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// The number in a name such as `net:[4026531840]`.
pub fn inode_in(name: &str, kind: &str) -> Option<u64> {
    name.strip_prefix(kind)?.strip_prefix(":[")?.strip_suffix(']')?.parse().ok()
}

/// A descriptor of some process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Descriptor {
    pub pid: u32,
    pub fd: u32,
}

/// What a descriptor refers to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    Socket(u64),
    CharDevice {
        major: u32,
        minor: u32,
    },
    Epoll,
    Namespace(NetnsId),
    /// Perhaps a namespace that was opened by a name since deleted.
    Unmounted,
    Other,
}

impl Descriptor {
    pub fn path(self) -> String {
        format!("/proc/{}/fd/{}", self.pid, self.fd)
    }

    pub fn target(self) -> Target {
        target_at(CWD, &self.path())
    }

    pub fn info(self) -> String {
        files::read(format!("/proc/{}/fdinfo/{}", self.pid, self.fd)).unwrap_or_default()
    }

    /// A field of its `fdinfo`, such as `flags`.
    pub fn field(self, name: &str) -> Option<String> {
        let info = self.info();
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        Some(value.trim().to_owned())
    }
}

pub fn descriptors(pid: u32) -> io::Result<impl Iterator<Item = (Descriptor, Target)>> {
    let path = format!("/proc/{pid}/fd");
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = fs::open(&path, flags, Mode::empty())?;
    Ok(files::numbered_entries(path)?
        .map(move |fd| (Descriptor { pid, fd }, target_at(&directory, &fd.to_string()))))
}

fn target_at(directory: impl AsFd, path: &str) -> Target {
    let Ok(link) = fs::readlinkat(&directory, path, Vec::new()) else { return Target::Other };
    let link = link.to_string_lossy();
    if let Some(inode) = inode_in(&link, "socket") {
        Target::Socket(inode)
    } else if let Some(id) = inode_in(&link, "net") {
        Target::Namespace(id)
    } else if link == "anon_inode:[eventpoll]" {
        Target::Epoll
    } else if link == "/" {
        Target::Unmounted
    } else if link.starts_with('/') {
        char_device(directory, path).unwrap_or(Target::Other)
    } else {
        Target::Other
    }
}

/// A device node can have any name and place, so its number decides.
fn char_device(directory: impl AsFd, path: &str) -> Option<Target> {
    // Without the flag, a file on a dead network file system would hang the call.
    let (mode, major, minor) =
        match fs::statx(&directory, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE) {
            Ok(stat) => (stat.stx_mode.into(), stat.stx_rdev_major, stat.stx_rdev_minor),
            Err(rustix::io::Errno::NOSYS) => {
                let stat = fs::statat(&directory, path, AtFlags::empty()).ok()?;
                (stat.st_mode, fs::major(stat.st_rdev), fs::minor(stat.st_rdev))
            }
            Err(_) => return None,
        };
    (FileType::from_raw_mode(mode) == FileType::CharacterDevice)
        .then_some(Target::CharDevice { major, minor })
}
