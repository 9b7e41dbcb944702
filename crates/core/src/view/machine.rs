//! Readings of the machine, added up.

use super::View;
use crate::model::{Cpu, Machine, Nic, Task};

impl<'a> View<'a> {
    /// The machine over the whole window: the latest settings, and times summed over `interval_us`.
    pub fn machine(&self) -> Option<Machine> {
        let mut all = self.recording.snapshots.iter().filter_map(|shot| shot.machine.as_ref());
        let mut whole = sum(self.machine_readings()).or_else(|| all.next().cloned())?;
        if let Some(first) = all.next().filter(|_| whole.nics.is_empty()) {
            whole.nics.clone_from(&first.nics);
        }
        Some(whole)
    }

    /// The readings whose times fall in the window.
    pub(super) fn machine_readings(&self) -> impl Iterator<Item = &'a Machine> + use<'a> {
        self.recording.snapshots.iter().skip(1).filter_map(|snapshot| snapshot.machine.as_ref())
    }
}

pub(super) fn sum<'a>(readings: impl IntoIterator<Item = &'a Machine>) -> Option<Machine> {
    let mut readings = readings.into_iter();
    let mut whole = readings.next()?.clone();
    for next in readings {
        whole.interval_us = add(whole.interval_us, next.interval_us);
        whole.is_guest = next.is_guest.or(whole.is_guest);
        whole.irqbalance = next.irqbalance.or(whole.irqbalance);
        whole.rps_sock_flow_entries = next.rps_sock_flow_entries.or(whole.rps_sock_flow_entries);
        merge(&mut whole.cpus, &next.cpus, |cpu| cpu.id, add_cpu);
        merge(&mut whole.nics, &next.nics, |nic| (nic.netns, nic.name.clone()), add_nic);
        merge(&mut whole.tasks, &next.tasks, |task| (task.process.pid, task.started), add_task);
        merge(
            &mut whole.taps,
            &next.taps,
            |tap| (tap.netns, tap.ifindex),
            |new, old| {
                new.passed = new.passed.saturating_add(old.passed);
                new.dropped = new.dropped.saturating_add(old.dropped);
            },
        );
    }
    Some(whole)
}

fn add(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).reduce(u64::saturating_add)
}

/// Replaces each known item by its newer sighting, to which `add_old` adds the known one.
fn merge<T: Clone, K: Ord>(
    known: &mut Vec<T>,
    newer: &[T],
    key: impl Fn(&T) -> K,
    add_old: impl Fn(&mut T, T),
) {
    let mut all: std::collections::BTreeMap<K, T> =
        known.drain(..).map(|item| (key(&item), item)).collect();
    for mut item in newer.iter().cloned() {
        if let Some(old) = all.remove(&key(&item)) {
            add_old(&mut item, old);
        }
        all.insert(key(&item), item);
    }
    known.extend(all.into_values());
}

fn add_cpu(new: &mut Cpu, old: Cpu) {
    new.busy_us = add(new.busy_us, old.busy_us);
    new.softirq_us = add(new.softirq_us, old.softirq_us);
    new.steal_us = add(new.steal_us, old.steal_us);
}

fn add_nic(new: &mut Nic, mut old: Nic) {
    merge(
        &mut old.irqs,
        &new.irqs,
        |irq| irq.number,
        |new, old| {
            let counts = new.per_cpu.iter_mut().zip(old.per_cpu);
            counts.for_each(|(count, more)| *count = count.saturating_add(more));
        },
    );
    new.irqs = old.irqs;
}

fn add_task(new: &mut Task, mut old: Task) {
    new.cpu_us = add(new.cpu_us, old.cpu_us);
    new.holds_tap |= old.holds_tap;
    new.vm = new.vm.take().or(old.vm);
    merge(
        &mut old.threads,
        &new.threads,
        |thread| thread.tid,
        |new, old| {
            new.cpu_us = add(new.cpu_us, old.cpu_us);
            new.wait_us = add(new.wait_us, old.wait_us);
        },
    );
    merge(
        &mut old.quotas,
        &new.quotas,
        |quota| quota.file.clone(),
        |new, old| new.throttled_us = add(new.throttled_us, old.throttled_us),
    );
    (new.threads, new.quotas) = (old.threads, old.quotas);
}
