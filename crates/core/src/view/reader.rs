//! Why the process behind a tap let its ring fill.

use std::cmp::Reverse;

use super::{DeviceView, Spot, View, machine};
use crate::model::{CpuSet, Machine, Process, Quota, TapTraffic, Task, Thread};

/// Readings this close together describe the time of the drops, and little else.
const SHARP_US: u64 = 2_500_000;
/// Over longer than this, a quiet average says nothing of the moment of a drop.
const VAGUE_US: u64 = 30_000_000;
/// Any thread waits a few time slices now and then.
const LEAST_WAIT_US: u64 = 50_000;
const LEAST_WAIT_SHARE: f64 = 0.05;
const SATURATED_SHARE: f64 = 0.85;
const LEAST_COMPETITOR_SHARE: f64 = 0.1;
const MOST_COMPETITORS: usize = 3;

/// Shares are parts of the time in which the tap was dropping, from 0 to 1.
#[derive(Debug, Clone, PartialEq)]
pub enum ReaderVerdict {
    /// It took no packets: it is stopped by a signal, or alive but not reading.
    Stopped {
        by_signal: bool,
    },
    /// A thread was ready to run, but others had its CPUs. The busiest competitor comes first.
    Starved {
        thread: Thread,
        wait_share: f64,
        competitors: Vec<Competitor>,
    },
    /// A cgroup's CPU quota held it back.
    Throttled {
        quota: Quota,
        share: f64,
    },
    /// A thread ran nearly all the time.
    Saturated {
        thread: Thread,
        cpu_share: f64,
    },
    /// It had time to spare, but up to this many packets came before it made room.
    Burst {
        packets: u64,
    },
    Unknown,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Competitor {
    /// The reader's own process, when its threads are in each other's way.
    pub process: Process,
    pub is_kernel_thread: bool,
    /// Its busiest thread on the reader's CPUs.
    pub thread: Thread,
    /// Of one CPU.
    pub cpu_share: f64,
}

impl View<'_> {
    /// The verdict on the reader of the tap at `spot`, from the time in which it was dropping.
    pub fn reader_verdict(&self, spot: Spot) -> ReaderVerdict {
        let Some(device) = self.device(spot) else { return ReaderVerdict::Unknown };
        let Some(holder) = &device.facts.holder else { return ReaderVerdict::Unknown };
        let by_signal = holder.is_stopped();
        match self.while_dropping(spot) {
            Some(machine) if !by_signal => self.judge(spot, device, holder, &machine),
            None if !by_signal => ReaderVerdict::Unknown,
            _ => ReaderVerdict::Stopped { by_signal },
        }
    }

    /// The process that holds the tap at `spot`, as last read.
    pub fn reader(&self, spot: Spot) -> Option<&Task> {
        let pid = self.device(spot)?.facts.holder.as_ref()?.pid;
        let readings = self.recording.snapshots.iter().rev().flat_map(|shot| &shot.machine);
        readings.flat_map(|machine| &machine.tasks).find(|task| task.process.pid == pid)
    }

    fn judge(
        &self,
        spot: Spot,
        device: &DeviceView,
        holder: &Process,
        machine: &Machine,
    ) -> ReaderVerdict {
        let task = machine.tasks.iter().find(|task| task.process.pid == holder.pid);
        let (Some(task), Some(interval), Some(traffic)) =
            (task, machine.interval_us.filter(|&us| us > 0), self.traffic(spot, machine))
        else {
            return ReaderVerdict::Unknown;
        };
        if task.process.is_stopped() {
            return ReaderVerdict::Stopped { by_signal: true };
        }
        let ring = u64::from(device.facts.txqueuelen.unwrap_or(0));
        // A macvtap counts packets on their way into the rings, a tun on their way out.
        let unread = match device.is_kind("tun") {
            true => 0,
            false => ring * u64::from(self.tap_queues(spot).unwrap_or(1)),
        };
        let took_none = traffic.passed <= unread;
        let verdict = throttled(task, interval)
            .or_else(|| starved(machine, task, interval))
            // A thread that spins without reading is not short of CPU time.
            .filter(|_| !took_none || task.threads.iter().all(|t| never_got_far(t, interval)));
        if let Some(verdict) = verdict {
            return verdict;
        }
        let passed = device.stats.or_zero(passed_counter(device));
        if took_none && (passed <= unread || interval >= SHARP_US / 5) {
            return ReaderVerdict::Stopped { by_signal: false };
        }
        let busiest = task.threads.iter().max_by_key(|thread| thread.cpu_us);
        match busiest.and_then(|thread| Some((thread, share(thread.cpu_us?, interval)))) {
            Some((thread, cpu_share)) if cpu_share >= SATURATED_SHARE => {
                ReaderVerdict::Saturated { thread: thread.clone(), cpu_share }
            }
            Some(_) if interval <= VAGUE_US => self.burst(spot, ring, traffic),
            _ => ReaderVerdict::Unknown,
        }
    }

    /// Steady loss to a reader with CPU time to spare is no burst: it waits for something else.
    fn burst(&self, spot: Spot, ring: u64, traffic: &TapTraffic) -> ReaderVerdict {
        let traced = self.drops.iter().filter(|drops| drops.spot == spot);
        let readings = self.machine_readings().filter_map(|machine| self.traffic(spot, machine));
        let counted = readings.map(|traffic| traffic.dropped).max();
        let most = traced.map(|drops| drops.largest_burst).max().or(counted);
        let packets = ring.saturating_add(most.unwrap_or(traffic.dropped));
        ReaderVerdict::Burst { packets }
    }

    /// The queues of a tap that a process has open.
    pub fn tap_queues(&self, spot: Spot) -> Option<u32> {
        self.device(spot)?.facts.tx_queues
    }

    fn traffic<'m>(&self, spot: Spot, machine: &'m Machine) -> Option<&'m TapTraffic> {
        let key = (self.namespace(spot).seen?.id, self.device(spot)?.facts.ifindex?);
        machine.taps.iter().find(|tap| (tap.netns, tap.ifindex) == key)
    }

    /// The sum of the readings with drops; of the sharp ones alone, if those hold most of them.
    fn while_dropping(&self, spot: Spot) -> Option<Machine> {
        let dropped = |machine: &Machine| self.traffic(spot, machine).map_or(0, |tap| tap.dropped);
        let total = |all: &[&Machine]| all.iter().map(|m| dropped(m)).fold(0, u64::saturating_add);
        let all: Vec<_> = self.machine_readings().filter(|machine| dropped(machine) > 0).collect();
        let is_sharp = |machine: &&Machine| machine.interval_us.is_some_and(|us| us <= SHARP_US);
        let sharp: Vec<_> = all.iter().copied().filter(is_sharp).collect();
        machine::sum(if total(&sharp) > total(&all) / 2 { sharp } else { all })
    }
}

fn passed_counter(device: &DeviceView) -> &'static str {
    if device.is_kind("tun") { "tx_packets" } else { "rx_packets" }
}

fn share(us: u64, interval: u64) -> f64 {
    (us as f64 / interval as f64).min(1.0)
}

fn is_long(wait: u64, interval: u64) -> bool {
    wait >= LEAST_WAIT_US && share(wait, interval) >= LEAST_WAIT_SHARE
}

fn never_got_far(thread: &Thread, interval: u64) -> bool {
    share(thread.cpu_us.unwrap_or(0), interval) < 0.02
}

fn throttled(task: &Task, interval: u64) -> Option<ReaderVerdict> {
    let quota = task.quotas.iter().max_by_key(|quota| quota.throttled_us)?;
    let throttled = quota.throttled_us.filter(|&us| is_long(us, interval))?;
    Some(ReaderVerdict::Throttled { quota: quota.clone(), share: share(throttled, interval) })
}

fn starved(machine: &Machine, task: &Task, interval: u64) -> Option<ReaderVerdict> {
    let waited = |thread: &Thread| match (thread.state, thread.cpu_us, thread.wait_us) {
        // The kernel adds a wait up only when it ends.
        (Some('R'), Some(0), _) => interval,
        (_, Some(ran), Some(waited)) if waited >= ran / 2 => waited,
        _ => 0,
    };
    let thread = task.threads.iter().max_by_key(|thread| waited(thread))?;
    let wait = Some(waited(thread)).filter(|&wait| is_long(wait, interval))?;
    Some(ReaderVerdict::Starved {
        thread: thread.clone(),
        wait_share: share(wait, interval),
        competitors: competitors(machine, thread, wait, interval),
    })
}

fn competitors(machine: &Machine, victim: &Thread, wait: u64, interval: u64) -> Vec<Competitor> {
    let cpus: CpuSet =
        victim.affinity.clone().unwrap_or_else(|| victim.last_cpu.into_iter().collect());
    let is_near = |thread: &&Thread| {
        thread.tid != victim.tid && thread.last_cpu.is_some_and(|cpu| cpus.0.contains(&cpu))
    };
    let compete = |task: &Task| {
        // A process seen for the first time has a total, but none for each thread yet.
        let running = task.threads.iter().filter(|thread| thread.state == Some('R')).count();
        let used = |thread: &Thread| match thread.state {
            Some('R') => thread.cpu_us.or(task.cpu_us.map(|all| all / running as u64)),
            _ => thread.cpu_us,
        };
        let near = task.threads.iter().filter(is_near);
        let cpu_us = near.clone().filter_map(used).fold(0, u64::saturating_add);
        (share(cpu_us, wait) >= LEAST_COMPETITOR_SHARE).then_some(Competitor {
            process: task.process.clone(),
            is_kernel_thread: task.is_kernel_thread,
            thread: near.max_by_key(|thread| used(thread))?.clone(),
            cpu_share: cpu_us as f64 / interval as f64,
        })
    };
    let mut found: Vec<Competitor> = machine.tasks.iter().filter_map(compete).collect();
    found.sort_by_key(|competitor| Reverse((competitor.cpu_share * 1e6) as u64));
    found.truncate(MOST_COMPETITORS);
    found
}
