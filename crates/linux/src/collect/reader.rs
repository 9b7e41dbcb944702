//! Of several processes that share a socket or tap, the one that is meant to read it.

use std::cmp::Reverse;

use super::files;
use super::process::{self, Descriptor, Status, Target};

/// A server with a thousand workers is judged by its first few.
const MOST_COMPARED: usize = 32;
const MOST_THREADS: usize = 64;
const MOST_ANCESTORS: usize = 64;

/// `epolls` lists the epoll descriptors of a process.
pub fn choose(
    holders: &[Descriptor],
    target: Target,
    epolls: impl Fn(u32) -> Vec<Descriptor>,
) -> Option<Descriptor> {
    // All that dropsleuth opens itself is closed on exec; anything else leaked in from its parent.
    let leaked = |held: &Descriptor| held.pid == std::process::id() && !closes_on_exec(*held);
    let holders: Vec<_> =
        holders.iter().copied().filter(|held| !leaked(held)).take(MOST_COMPARED).collect();
    if let [only] = holders[..] {
        return Some(only);
    }
    let mut holders: Vec<(Descriptor, Status)> =
        holders.into_iter().filter_map(|held| Some((held, process::status(held.pid)?))).collect();
    holders.sort_by_key(|(held, status)| (status.started, *held));
    let (oldest, oldest_status) = holders.first()?;
    let opener_keeps_it_close = closes_on_exec(*oldest);
    let ancestors = ancestors();

    let ranked = holders.iter().enumerate().max_by_key(|(age, (held, status))| {
        let supervisor = held.pid == 1 || status.process.name == "systemd";
        let waits =
            is_blocked_on(*held) || epolls(held.pid).iter().any(|e| watches(*e, *held, target));
        let stopped = status.process.state == Some('T');
        // It got past an exec although the opener's copy would not have: that was on purpose.
        let handed_over = opener_keeps_it_close && !closes_on_exec(*held);
        // Whoever started dropsleuth yields to its own forks, but not to other programs it ran.
        let same_program = status.process.name == oldest_status.process.name;
        let forked_worker = same_program && !ancestors.contains(&held.pid);
        (!supervisor, waits, stopped, handed_over, forked_worker, Reverse(*age))
    });
    ranked.map(|(_, (held, _))| *held)
}

fn closes_on_exec(held: Descriptor) -> bool {
    let flags = held.field("flags").and_then(|flags| i32::from_str_radix(&flags, 8).ok());
    flags.is_some_and(|flags| flags & libc::O_CLOEXEC != 0)
}

/// Whether a thread of the process sits in a call that reads the descriptor.
fn is_blocked_on(held: Descriptor) -> bool {
    const READS: [libc::c_long; 7] = [
        libc::SYS_read,
        libc::SYS_readv,
        libc::SYS_recvfrom,
        libc::SYS_recvmsg,
        libc::SYS_recvmmsg,
        libc::SYS_accept,
        libc::SYS_accept4,
    ];
    let argument = format!("{:#x}", held.fd);
    let threads = files::numbered_entries(format!("/proc/{}/task", held.pid)).into_iter().flatten();
    threads.take(MOST_THREADS).any(|thread| {
        let call = files::read(format!("/proc/{}/task/{thread}/syscall", held.pid));
        let call = call.unwrap_or_default();
        let mut words = call.split_ascii_whitespace();
        words.next().and_then(|number| number.parse().ok()).is_some_and(|n| READS.contains(&n))
            && words.next() == Some(&argument)
    })
}

fn watches(epoll: Descriptor, held: Descriptor, target: Target) -> bool {
    let fd = held.fd.to_string();
    epoll.info().lines().filter_map(|line| line.strip_prefix("tfd:")).any(|entry| {
        let mut words = entry.split_ascii_whitespace();
        let same_number = words.next() == Some(&fd);
        match (target, words.find_map(|word| word.strip_prefix("ino:"))) {
            (Target::Socket(inode), Some(watched)) => u64::from_str_radix(watched, 16) == Ok(inode),
            _ => same_number,
        }
    })
}

/// Dropsleuth's parent, that one's parent, and so on.
fn ancestors() -> Vec<u32> {
    let parent = |pid: &u32| process::status(*pid).map(|status| status.parent);
    std::iter::successors(parent(&std::process::id()), parent).take(MOST_ANCESTORS).collect()
}
