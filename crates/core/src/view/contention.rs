//! What keeps a process that is ready to run off the CPU.

use super::ReaderVerdict;
use crate::model::{Machine, Process, Task, Thread};

/// Any thread waits a few time slices now and then.
const LEAST_WAIT_US: u64 = 50_000;
const LEAST_WAIT_SHARE: f64 = 0.05;
/// Of the time that the reader waited.
const LEAST_COMPETITOR_SHARE: f64 = 0.03;
const MOST_COMPETITORS: usize = 3;

#[derive(Debug, Clone, PartialEq)]
pub struct Competitor {
    /// The reader's own process, when its threads are in each other's way.
    pub process: Process,
    pub is_kernel_thread: bool,
    /// Its name, if it is a virtual machine.
    pub vm: Option<String>,
    /// Its busiest thread on the reader's CPUs.
    pub thread: Thread,
    /// Of one CPU; an estimate if it may also run on others than the reader's.
    pub cpu_share: f64,
}

pub(super) fn share(us: u64, interval: u64) -> f64 {
    (us as f64 / interval as f64).min(1.0)
}

fn is_long(wait: u64, interval: u64) -> bool {
    wait >= LEAST_WAIT_US && share(wait, interval) >= LEAST_WAIT_SHARE
}

pub(super) fn throttled(task: &Task, interval: u64) -> Option<ReaderVerdict> {
    let quota = task.quotas.iter().max_by_key(|quota| quota.throttled_us)?;
    let throttled = quota.throttled_us.filter(|&us| is_long(us, interval))?;
    Some(ReaderVerdict::Throttled { quota: quota.clone(), share: share(throttled, interval) })
}

/// `lasted` says that the trouble spans several readings, so that a thread which is ready to run
/// but never ran was not just woken.
pub(super) fn starved(
    machine: &Machine,
    task: &Task,
    interval: u64,
    lasted: bool,
) -> Option<ReaderVerdict> {
    let waited = |thread: &Thread| match (thread.state, thread.cpu_us, thread.wait_us) {
        (_, Some(ran), Some(waited)) if waited >= ran / 2 && is_long(waited, interval) => waited,
        // The kernel adds a wait up only when it ends.
        (Some('R'), Some(0), _) if lasted => interval,
        _ => 0,
    };
    let thread = task.threads.iter().max_by_key(|thread| waited(thread))?;
    let wait = Some(waited(thread)).filter(|&wait| is_long(wait, interval))?;
    Some(ReaderVerdict::Starved {
        thread: thread.clone(),
        wait_share: share(wait, interval),
        competitors: competitors(machine, thread, wait.min(interval), interval),
    })
}

fn competitors(machine: &Machine, victim: &Thread, wait: u64, interval: u64) -> Vec<Competitor> {
    let may_use = |cpu: u32| match &victim.affinity {
        Some(allowed) => allowed.0.contains(&cpu),
        None => victim.last_cpu == Some(cpu),
    };
    let is_near =
        |thread: &&Thread| thread.tid != victim.tid && thread.last_cpu.is_some_and(may_use);
    let compete = |task: &Task| {
        // A process seen for the first time has a total, but none for each thread yet.
        let running = task.threads.iter().filter(|thread| thread.state == Some('R')).count();
        let ran = |thread: &Thread| match thread.state {
            Some('R') => thread.cpu_us.or(task.cpu_us.map(|all| all / running as u64)),
            _ => thread.cpu_us,
        };
        // Only its last CPU is known, and one that may run elsewhere did so for part of the time.
        let stays = |thread: &Thread| {
            thread.affinity.iter().flat_map(|cpus| &cpus.0).all(|&cpu| may_use(cpu))
        };
        let used = |thread: &Thread| ran(thread).map(|us| if stays(thread) { us } else { us / 2 });
        let near = task.threads.iter().filter(is_near);
        let cpu_us = near.clone().filter_map(used).fold(0, u64::saturating_add);
        (share(cpu_us, wait) >= LEAST_COMPETITOR_SHARE).then_some(Competitor {
            process: task.process.clone(),
            is_kernel_thread: task.is_kernel_thread,
            vm: task.vm.as_ref().and_then(|vm| vm.name.clone()),
            thread: near.max_by_key(|thread| used(thread))?.clone(),
            cpu_share: cpu_us as f64 / interval as f64,
        })
    };
    let mut found: Vec<Competitor> = machine.tasks.iter().filter_map(compete).collect();
    found.sort_by(|one, other| other.cpu_share.total_cmp(&one.cpu_share));
    found.truncate(MOST_COMPETITORS);
    found
}
