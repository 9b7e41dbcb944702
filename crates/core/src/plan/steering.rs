//! Steps that spread a NIC's work over CPUs: queues, interrupts, RPS, RFS and XPS.

use std::collections::BTreeMap;

use super::layout::Cpus;

use super::{Channel, DeviceKnob, Knob, Plan, Setting, Step, Sysctl, Value};
use crate::model::{CpuSet, Irq, Machine, Nic};
use crate::report::{Cause, Finding};
use crate::view::{DeviceView, Spot, View};

/// A guest that is too slow sees no loss itself: its host's tap drops. So the rate must tell.
const BUSY_PACKETS_PER_SECOND: f64 = 20_000.0;
const FLOW_ENTRIES: u64 = 32_768;

pub(super) fn find<'v>(view: &'v View, nic: &Nic) -> Option<(Spot, &'v DeviceView<'v>)> {
    let is_it = |spot: &Spot| view.namespace(*spot).seen.is_some_and(|seen| seen.id == nic.netns);
    view.devices_in(view.namespace_spots().find(is_it)?).find(|(_, d)| d.facts.name == nic.name)
}

pub(super) fn plan(
    plan: &mut Plan,
    view: &View,
    machine: &Machine,
    findings: &[Finding],
    spread: bool,
) {
    let overloads = findings.iter().filter(|finding| {
        matches!(
            finding.cause,
            Cause::NIC_RING_OVERFLOW | Cause::SOFTNET_BACKLOG_FULL | Cause::TAP_QUEUE_FULL
        )
    });
    let overloads: BTreeMap<Spot, Cause> =
        overloads.filter_map(|finding| Some((finding.facts.spot?, finding.cause))).collect();
    let is_guest = machine.is_guest == Some(true);
    for nic in &machine.nics {
        let Some((spot, device)) = find(view, nic) else { continue };
        let Some(netns) = view.netns(spot).spec() else { continue };
        let received = device.stats.or_zero("rx_packets") as f64;
        let is_busy = view.seconds().is_some_and(|s| received / s >= BUSY_PACKETS_PER_SECOND);
        let usual = if is_guest { Cause::TAP_QUEUE_FULL } else { Cause::NIC_RING_OVERFLOW };
        let wanted = (spread || is_guest && is_busy).then_some(usual);
        let is_hardware = device.facts.kind.is_none() && device.facts.up != Some(false);
        let Some(cause) = overloads.get(&spot).copied().or(wanted).filter(|_| is_hardware) else {
            continue;
        };
        let channels = device.facts.channels.as_ref().and_then(|c| c.combined.zip(c.combined_max));
        Steering { plan, machine, nic, netns, cause }.spread(channels);
    }
}

pub(super) struct Steering<'a> {
    pub plan: &'a mut Plan,
    pub machine: &'a Machine,
    pub nic: &'a Nic,
    pub netns: Option<String>,
    pub cause: Cause,
}

impl Steering<'_> {
    /// `channels` are those in use, and the most that the device has.
    pub fn spread(&mut self, channels: Option<(u32, u32)>) {
        let (machine, nic) = (self.machine, self.nic);
        let all: Cpus = machine.cpus.iter().map(|cpu| cpu.id).collect();
        if all.len() < 2 {
            return;
        }
        let most_useful = channels.map_or(0, |(_, most)| most.min(all.len() as u32));
        if let Some((now, _)) = channels.filter(|&(now, _)| now > 0 && now < most_useful) {
            let (old, new) = (Value::Number(now.into()), Value::Number(most_useful.into()));
            self.add(
                DeviceKnob::Channels(Channel::Combined),
                old,
                new,
                "Use a queue for each CPU.",
            );
            let text = format!("Then plan again: {} will have new queues to steer.", nic.name);
            return self.plan.by_hand(
                self.cause,
                text,
                "dropsleuth tune plan --spread".to_owned().into(),
            );
        }
        if machine.is_guest == Some(true) && nic.rx_queues.len() == 1 {
            let text = format!(
                "Have the host give {} {} queues (libvirt: <driver queues='{1}'/>; OpenStack: \
                 hw_vif_multiqueue_enabled). It needs a VM restart.",
                nic.name,
                all.len()
            );
            self.plan.by_hand(self.cause, text, None);
        }
        let on_node = machine.cpus.iter().filter(|cpu| nic.node.is_some() && cpu.node == nic.node);
        let near = Some(on_node.map(|cpu| cpu.id).collect::<Cpus>()).filter(|c| !c.is_empty());
        let near = near.unwrap_or(all.clone());
        let why = "Handle each queue's interrupts on a CPU of its own.";
        spread_interrupts(self.plan, machine, nic, &near, self.cause, why);
        self.spread_receiving(&near);
        self.spread_sending(&all);
    }

    fn spread_receiving(&mut self, cpus: &Cpus) {
        let queues = &self.nic.rx_queues;
        if queues.is_empty() || queues.len() >= cpus.len() {
            return;
        }
        let per_queue = (FLOW_ENTRIES / queues.len() as u64).next_power_of_two();
        let follow = "Hand each flow to the CPU of the program that reads it (RFS).";
        let table = Sysctl::named("net.core.rps_sock_flow_entries").map(Knob::Sysctl);
        if let (Some(knob), Some(0)) = (table, self.machine.rps_sock_flow_entries) {
            let (old, new) = (Value::Number(0), Value::Number(FLOW_ENTRIES));
            self.plan.add(Step::new(self.cause, knob.into(), old, new, follow));
        }
        for ((index, queue), share) in (0..).zip(queues).zip(deal(cpus, queues.len())) {
            if let Some(old) = queue.rps_cpus.clone().filter(|old| old.0.is_empty()) {
                let why = "Share the queue's protocol work among CPUs (RPS).";
                self.add(DeviceKnob::RpsCpus(index), Value::Cpus(old), Value::Cpus(share), why);
            }
            if queue.rps_flow_cnt == Some(0) {
                let (old, new) = (Value::Number(0), Value::Number(per_queue));
                self.add(DeviceKnob::RpsFlowCount(index), old, new, follow);
            }
        }
    }

    fn spread_sending(&mut self, cpus: &Cpus) {
        let queues = &self.nic.xps_cpus;
        let is_unset = |old: &Option<CpuSet>| old.as_ref().is_some_and(|old| old.0.is_empty());
        if queues.len() > 1 && queues.iter().all(is_unset) {
            for (index, share) in (0..).zip(deal(cpus, queues.len())) {
                let why = "Let each CPU send through one queue, so that few share its lock (XPS).";
                let old = Value::Cpus(CpuSet::default());
                self.add(DeviceKnob::XpsCpus(index), old, Value::Cpus(share), why);
            }
        }
    }

    fn add(&mut self, knob: DeviceKnob, old: Value, new: Value, why: &str) {
        let setting = Setting::on_device(self.netns.as_deref(), &self.nic.name, knob);
        self.plan.add(Step::new(self.cause, setting, old, new, why));
    }
}

/// Deals CPUs out like cards, so that share N starts with the CPU of queue N's interrupt.
fn deal(cpus: &Cpus, shares: usize) -> impl Iterator<Item = CpuSet> {
    (0..shares).map(move |first| cpus.iter().copied().skip(first).step_by(shares).collect())
}

/// The queue in `virtio0-input.3`, `eth0-TxRx-3` or `mlx5_comp3@pci:0000:3b:00.0`.
fn queue_of(irq: &Irq) -> Option<u32> {
    let name = irq.name.split('@').next()?;
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_queue = stem.ends_with(['.', '-']) && !stem.contains(':') || stem.ends_with("comp");
    name[stem.len()..].parse().ok().filter(|_| is_queue)
}

/// Gives each queue's interrupts one of `cpus`, unless they are spread over those already.
pub(super) fn spread_interrupts(
    plan: &mut Plan,
    machine: &Machine,
    nic: &Nic,
    cpus: &Cpus,
    cause: Cause,
    why: &str,
) {
    let mut queues: BTreeMap<u32, Vec<(&Irq, &CpuSet)>> = BTreeMap::new();
    for irq in &nic.irqs {
        if let Some((queue, now)) = queue_of(irq).zip(irq.affinity.as_ref()) {
            queues.entry(queue).or_default().push((irq, now));
        }
    }
    let now = || queues.values().flatten().map(|(_, now)| &now.0);
    let in_use: Cpus = now().filter_map(|now| now.first().copied()).collect();
    let is_spread = in_use.len() >= queues.len().min(cpus.len());
    if cpus.is_empty() || is_spread && now().all(|now| now.is_subset(cpus)) {
        return;
    }
    if machine.irqbalance == Some(true) {
        let (old, new) = (Value::Switch(true), Value::Switch(false));
        let why = "Pause irqbalance, which would move the interrupts back.";
        plan.add(Step::new(cause, Knob::Irqbalance.into(), old, new, why));
    }
    for (irqs, &cpu) in queues.values().zip(cpus.iter().cycle()) {
        for &(irq, now) in irqs {
            let knob = Knob::IrqAffinity { irq: irq.number, name: irq.name.clone() };
            let (old, new) = (Value::Cpus(now.clone()), Value::Cpus([cpu].into_iter().collect()));
            plan.add(Step::new(cause, knob.into(), old, new, why));
        }
    }
}
