//! Who holds a socket or tap. Only a walk over all of `/proc` tells, so answers are remembered.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use dropsleuth_core::model::{NetnsId, Process};

use super::gaps::{self, Gaps};
use super::process::{self, Descriptor, Target};
use super::{reader, taps};

const LONGEST_WALK: Duration = Duration::from_secs(2);
/// How long an answer stands while nothing is being dropped there.
const QUIET_LIFETIME: Duration = Duration::from_secs(60);
/// Terminals, `/dev/null` and the like, which nearly every process holds.
const COMMON_MAJORS: [u32; 4] = [1, 4, 5, 136];

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Held {
    /// A socket, or the character device of a macvtap.
    File(Target),
    Tun {
        netns: NetnsId,
        name: String,
    },
}

#[derive(Debug)]
struct Answer {
    holder: Option<(Descriptor, Process)>,
    drops: Option<u64>,
    checked: Instant,
    /// Walks in a row that found nobody, as for a socket of the kernel's own.
    misses: u32,
    wanted: bool,
    /// How many descriptors of it the holder has.
    copies: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Owners {
    answers: HashMap<Held, Answer>,
    walk: Option<Walk>,
    /// Whether the walk is as new as the questions now being asked.
    walk_is_fresh: bool,
}

impl Owners {
    /// Starts a round of questions, for all of which at most one walk is made.
    pub fn begin(&mut self) {
        self.walk_is_fresh = false;
    }

    pub fn forget(&mut self) {
        *self = Self::default();
    }

    /// Ends a snapshot: frees the walk, and the answers that nobody asked for since the last one.
    pub fn tidy(&mut self) {
        self.walk = None;
        self.answers.retain(|_, answer| std::mem::take(&mut answer.wanted));
    }

    /// The holder. It is looked at again when `drops` has changed or is not given.
    pub fn find(&mut self, held: &Held, drops: Option<u64>, gaps: &mut Gaps) -> Option<Process> {
        let mut misses = 0;
        if let Some(answer) = self.answers.get_mut(held) {
            answer.wanted = true;
            let (quiet, age) = (drops.is_some() && drops == answer.drops, answer.checked.elapsed());
            match &answer.holder {
                Some((_, process)) if quiet && age < QUIET_LIFETIME => {
                    return Some(process.clone());
                }
                Some((descriptor, _)) => {
                    if let Some(holder) = confirm(*descriptor, held) {
                        return self.remember(held, Some(holder), drops, 0);
                    }
                }
                None if quiet => return None,
                // Back off, lest a stream of drops at something without a holder keep us walking.
                None if answer.misses > 1 && age.as_secs() < 1 << answer.misses.min(6) => {
                    return None;
                }
                None => misses = answer.misses,
            }
        }
        let mut holder = self.walk.as_ref().and_then(|walk| walk.holder(held));
        if holder.is_none() && !self.walk_is_fresh {
            self.walk_is_fresh = true;
            holder = self.walk.insert(Walk::new()).holder(held);
        }
        if let (None, Some(Walk { incomplete: Some(needs), .. })) = (&holder, &self.walk) {
            gaps.add("which processes hold some sockets or taps", *needs);
        }
        self.remember(held, holder, drops, misses + 1)
    }

    /// How often the holder that was last found has it open.
    pub fn copies(&self, held: &Held) -> Option<u32> {
        self.answers.get(held)?.copies.filter(|&copies| copies > 0)
    }

    fn remember(
        &mut self,
        held: &Held,
        holder: Option<(Descriptor, Process)>,
        drops: Option<u64>,
        misses: u32,
    ) -> Option<Process> {
        let process = holder.as_ref().map(|(_, process)| process.clone());
        let copies = match (&self.walk, held, &process) {
            (Some(walk), Held::File(target), Some(process)) => {
                Some(walk.holders_of(*target).filter(|it| it.pid == process.pid).count() as u32)
            }
            _ => self.answers.get(held).and_then(|known| known.copies),
        };
        let checked = Instant::now();
        let answer = Answer { holder, drops, checked, misses, wanted: true, copies };
        self.answers.insert(held.clone(), answer);
        process
    }
}

/// The process as it is now, if the descriptor is still what it was.
fn confirm(descriptor: Descriptor, held: &Held) -> Option<(Descriptor, Process)> {
    let same = match held {
        Held::File(target) => descriptor.target() == *target,
        Held::Tun { name, .. } => descriptor.field("iff").as_ref() == Some(name),
    };
    same.then(|| Some((descriptor, process::status(descriptor.pid)?.process)))?
}

/// The descriptors of all processes at one moment.
#[derive(Debug, Default)]
struct Walk {
    /// Sorted.
    files: Vec<(Target, Descriptor)>,
    /// By device name, which several namespaces may use.
    tuns: HashMap<String, Vec<Descriptor>>,
    /// What a complete walk would need.
    incomplete: Option<&'static str>,
}

impl Walk {
    fn new() -> Self {
        let (mut walk, start) = (Self::default(), Instant::now());
        for pid in process::all() {
            match process::descriptors(pid) {
                Ok(all) => all
                    .take_while(|_| start.elapsed() < LONGEST_WALK)
                    .for_each(|(descriptor, target)| walk.add(descriptor, target)),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    walk.incomplete = Some(gaps::privileges());
                }
                Err(_) => {}
            }
            if start.elapsed() >= LONGEST_WALK {
                walk.incomplete = Some("a longer search than dropsleuth makes: run ss -tuap");
                break;
            }
        }
        walk.files.sort_unstable();
        walk
    }

    fn add(&mut self, descriptor: Descriptor, target: Target) {
        match target {
            taps::TUN => {
                if let Some(name) = descriptor.field("iff") {
                    self.tuns.entry(name).or_default().push(descriptor);
                }
            }
            Target::CharDevice { major, .. } if COMMON_MAJORS.contains(&major) => {}
            Target::Socket(_) | Target::CharDevice { .. } | Target::Epoll => {
                self.files.push((target, descriptor));
            }
            _ => {}
        }
    }

    fn holder(&self, held: &Held) -> Option<(Descriptor, Process)> {
        let (target, holders) = match held {
            Held::File(target) => (*target, self.holders_of(*target).collect()),
            Held::Tun { netns, name } => (taps::TUN, holders_of_tun(self.tuns.get(name)?, *netns)),
        };
        let epolls = |pid| self.holders_of(Target::Epoll).filter(|e| e.pid == pid).collect();
        confirm(reader::choose(&holders, target, epolls)?, held)
    }

    fn holders_of(&self, target: Target) -> impl Iterator<Item = Descriptor> {
        let first = self.files.partition_point(|(other, _)| *other < target);
        let same = self.files[first..].iter().take_while(move |(other, _)| *other == target);
        same.map(|(_, descriptor)| *descriptor)
    }
}

/// Of the descriptors of tuns with one name, those of the tun in `netns`.
///
/// Where the kernel does not tell, a holder counts only if it lives in that namespace itself.
fn holders_of_tun(same_name: &[Descriptor], netns: NetnsId) -> Vec<Descriptor> {
    let namespace = |held: &Descriptor| {
        let of_holder = || process::namespace_of(&format!("/proc/{}", held.pid)).ok();
        taps::namespace_of_tun(*held).or_else(of_holder)
    };
    same_name.iter().copied().filter(|held| namespace(held) == Some(netns)).collect()
}
