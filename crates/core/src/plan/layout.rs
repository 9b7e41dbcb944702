//! Shares a machine's cores out among tap readers that are short of CPU.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{CpuSet, Machine, Role, Task, Thread};
use crate::view::{Competitor, Spot};

pub(super) type Cpus = BTreeSet<u32>;

/// A thread or process that uses less of a CPU is not worth a core, or moving.
const BUSY_SHARE: f64 = 0.1;

#[derive(Debug)]
pub(super) struct Reader {
    pub pid: u32,
    pub tap: Spot,
    pub competitors: Vec<Competitor>,
}

/// The CPUs that one reader has to itself.
#[derive(Debug, Default)]
pub(super) struct Home {
    /// For the threads that move packets: vhost and emulator, or all of a plain process.
    pub helpers: Cpus,
    /// One for each vCPU; none if they are pinned already, or there is no room.
    pub vcpus: Vec<u32>,
}

#[derive(Debug, Clone)]
struct Core {
    cpus: Cpus,
    node: Option<u32>,
    busy_us: u64,
}

pub(super) struct Layout<'a> {
    machine: &'a Machine,
    cores: Vec<Core>,
    pub online: Cpus,
    /// Whole cores that were given to a reader.
    pub given: Cpus,
    /// CPUs that some virtual machine's vCPUs are pinned to.
    pub pinned: Cpus,
}

pub(super) fn vcpus(task: &Task) -> impl Iterator<Item = &Thread> {
    task.threads.iter().filter(|thread| thread.role == Role::Vcpu)
}

pub(super) fn helpers(task: &Task) -> impl Iterator<Item = &Thread> {
    task.threads.iter().filter(|thread| thread.role != Role::Vcpu)
}

fn allowed<'t>(threads: impl Iterator<Item = &'t Thread>) -> Cpus {
    threads.flat_map(|thread| &thread.affinity).flat_map(|cpus| cpus.0.iter().copied()).collect()
}

impl<'a> Layout<'a> {
    pub fn new(machine: &'a Machine) -> Self {
        let mut cores: BTreeMap<u32, Core> = BTreeMap::new();
        for cpu in &machine.cpus {
            let first = cpu.siblings.as_ref().and_then(|siblings| siblings.0.first());
            let blank = || Core { cpus: Cpus::new(), node: cpu.node, busy_us: 0 };
            let core = cores.entry(*first.unwrap_or(&cpu.id)).or_insert_with(blank);
            core.cpus.insert(cpu.id);
            core.busy_us = core.busy_us.saturating_add(cpu.busy_us.unwrap_or(0));
        }
        let mut layout = Self {
            machine,
            cores: cores.into_values().collect(),
            online: machine.cpus.iter().map(|cpu| cpu.id).collect(),
            given: Cpus::new(),
            pinned: Cpus::new(),
        };
        let all_vcpus = machine.tasks.iter().flat_map(vcpus);
        layout.pinned = allowed(all_vcpus.filter(|thread| layout.is_pinned(thread)));
        layout
    }

    /// Held to one core. A wider set is a pool, such as a NUMA node, that may be divided further.
    pub fn is_pinned(&self, thread: &Thread) -> bool {
        let fits = |cpus: &CpuSet| self.cores.iter().any(|core| cpus.0.is_subset(&core.cpus));
        self.cores.len() > 1 && thread.affinity.as_ref().is_some_and(fits)
    }

    pub fn is_busy(&self, cpu_us: Option<u64>) -> bool {
        let times = cpu_us.zip(self.machine.interval_us);
        times.is_some_and(|(used, all)| used > 0 && used as f64 >= all as f64 * BUSY_SHARE)
    }

    pub fn node_of(&self, cpu: u32) -> Option<u32> {
        self.cores.iter().find(|core| core.cpus.contains(&cpu))?.node
    }

    /// These CPUs and their SMT siblings.
    pub fn whole_cores(&self, cpus: &Cpus) -> Cpus {
        let touched = self.cores.iter().filter(|core| !core.cpus.is_disjoint(cpus));
        touched.flat_map(|core| core.cpus.iter().copied()).collect()
    }

    /// Where a thread that may run on `now` goes, to be out of the readers' way.
    pub fn elsewhere(&self, now: &Cpus) -> Option<Cpus> {
        let open = &self.online - &self.given;
        let unpinned = &open - &self.whole_cores(&self.pinned);
        let nodes: BTreeSet<_> = now.iter().map(|&cpu| self.node_of(cpu)).collect();
        let near = unpinned.iter().copied().filter(|&cpu| nodes.contains(&self.node_of(cpu)));
        let choices = [now & &unpinned, near.collect(), unpinned, now & &open, open];
        choices.into_iter().find(|cpus| !cpus.is_empty())
    }

    /// Finds the reader a home, on `node` if there is room. `avoid` has work that cannot be moved.
    pub fn settle(&mut self, task: &Task, node: Option<u32>, avoid: &Cpus) -> Option<Home> {
        let taken = &(&self.given | &self.whole_cores(&self.pinned)) | &self.whole_cores(avoid);
        let mut free: Vec<&Core> =
            self.cores.iter().filter(|core| core.cpus.is_disjoint(&taken)).collect();
        let now = allowed(helpers(task));
        let last_node = helpers(task).find_map(|thread| self.node_of(thread.last_cpu?));
        let pinned_vcpus = allowed(vcpus(task).filter(|thread| self.is_pinned(thread)));
        // Pinned vCPUs have their memory near them, and the helpers copy packets into it.
        let node = pinned_vcpus.first().and_then(|&cpu| self.node_of(cpu)).or(node).or(last_node);
        let keeps_pin = helpers(task).all(|thread| self.is_pinned(thread));
        free.sort_by_key(|core| {
            let is_own = !core.cpus.is_disjoint(&now);
            // The first CPU gets the host's timers and stray interrupts.
            let is_first = self.online.first().is_some_and(|cpu| core.cpus.contains(cpu));
            (!(keeps_pin && is_own), core.node != node, !is_own, is_first, core.busy_us)
        });
        // The rest of the host keeps one core in eight, and at least one.
        let open = self.cores.iter().filter(|core| core.cpus.is_disjoint(&self.given)).count();
        let for_host = self.cores.len().div_ceil(8);
        let with_immovable = self.cores.iter().filter(|core| !core.cpus.is_disjoint(avoid)).count();
        let spare = free.len().min(open.saturating_sub(1));
        free.truncate(spare.min((free.len() + with_immovable).saturating_sub(for_host)));
        let home_node = free.first()?.node;
        let mut cores = free.into_iter().filter(|core| core.node == home_node);

        let busy = helpers(task).filter(|thread| self.is_busy(thread.cpu_us)).count();
        let mut home = Home::default();
        home.helpers.extend(cores.by_ref().take(busy.max(1)).flat_map(|core| &core.cpus));
        if keeps_pin && now.is_subset(&home.helpers) {
            home.helpers = now;
        }
        let wanted = if pinned_vcpus.is_empty() { vcpus(task).count() } else { 0 };
        home.vcpus.extend(cores.flat_map(|core| &core.cpus).take(wanted));
        if home.vcpus.len() < wanted {
            home.vcpus.clear();
        }
        let used = home.helpers.iter().chain(&home.vcpus).copied().collect();
        self.given.extend(self.whole_cores(&used));
        Some(home)
    }
}
