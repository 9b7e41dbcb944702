//! The layout of the CPUs, their governors, and how their time was spent.

use std::io::{BufRead, BufReader};

use dropsleuth_core::model::{Cpu, CpuSet, Machine};

use super::{Gains, files, ticks_to_us};

const SYSTEM: &str = "/sys/devices/system";

#[derive(Debug, Default)]
pub struct Cpus {
    /// Without times.
    known: Vec<Cpu>,
    is_guest: Option<bool>,
    times: Gains<(u32, &'static str)>,
}

impl Cpus {
    pub fn read(&mut self, machine: &mut Machine, anew: bool) {
        if anew || self.known.is_empty() {
            self.known = layout();
            self.is_guest = self.is_guest.or_else(is_guest);
        }
        (machine.cpus, machine.is_guest) = (self.known.clone(), self.is_guest);
        self.times.begin();
        for line in files::read("/proc/stat").unwrap_or_default().lines() {
            self.add_times(line, &mut machine.cpus);
        }
    }

    fn add_times(&mut self, line: &str, cpus: &mut [Cpu]) -> Option<()> {
        let (id, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
        let id: u32 = id.parse().ok()?;
        let ticks: Vec<u64> = ticks.split(' ').filter_map(|tick| tick.parse().ok()).collect();
        let [user, nice, system, _idle, _iowait, irq, softirq, steal, ..] = ticks[..] else {
            return None;
        };
        let cpu = &mut cpus[cpus.binary_search_by_key(&id, |cpu| cpu.id).ok()?];
        let mut gained = |name, ticks| self.times.of((id, name), ticks_to_us(ticks));
        cpu.busy_us = gained("busy", user + nice + system + irq + softirq);
        cpu.softirq_us = gained("softirq", softirq);
        cpu.steal_us = gained("steal", steal);
        Some(())
    }
}

fn text(path: &str) -> Option<String> {
    Some(files::read(format!("{SYSTEM}/{path}")).ok()?.trim().to_owned())
}

fn list(path: &str) -> Option<CpuSet> {
    CpuSet::from_list(&text(path)?)
}

fn layout() -> Vec<Cpu> {
    let nodes: Vec<(u32, CpuSet)> = (list("node/online").unwrap_or_default().0.into_iter())
        .filter_map(|node| Some((node, list(&format!("node/node{node}/cpulist"))?)))
        .collect();
    let describe = |id| {
        let governor = text(&format!("cpu/cpu{id}/cpufreq/scaling_governor"));
        let governors = (governor.as_ref())
            .and_then(|_| text(&format!("cpu/cpu{id}/cpufreq/scaling_available_governors")));
        Cpu {
            id,
            node: nodes.iter().find(|(_, cpus)| cpus.0.contains(&id)).map(|(node, _)| *node),
            siblings: list(&format!("cpu/cpu{id}/topology/thread_siblings_list")),
            governor,
            governors: governors.iter().flat_map(|all| all.split(' ')).map(Into::into).collect(),
            ..Cpu::default()
        }
    };
    list("cpu/online").unwrap_or_default().0.into_iter().map(describe).collect()
}

fn is_guest() -> Option<bool> {
    // The first CPU tells, and the whole file is slow to make on a large host.
    let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
    let mut first = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
    match first.find(|line| line.starts_with("flags")) {
        Some(flags) => Some(flags.split(' ').any(|flag| flag == "hypervisor")),
        None => std::fs::read_dir("/sys/bus/virtio/devices").ok()?.next().map(|_| true),
    }
}
