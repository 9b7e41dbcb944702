//! Steps that give a tap's reader CPUs of its own, and keep others off them.

use std::collections::BTreeMap;

use super::layout::{Cpus, Home, Layout, Reader, helpers, vcpus};
use super::{Knob, Plan, ProcessId, Step, Value, steering};
use crate::model::{CpuSet, Machine, Nic, Task, Thread};
use crate::report::Cause;
use crate::text::shell_word;
use crate::view::{Spot, View};

const CAUSE: Cause = Cause::TAP_QUEUE_FULL;
const PERFORMANCE: &str = "performance";

pub(super) fn plan(plan: &mut Plan, view: &View, machine: &Machine, readers: &[Reader]) {
    let readers: Vec<_> =
        readers.iter().map(|reader| (reader, nic_before(view, machine, reader.tap))).collect();
    share_out(plan, machine, &readers);
}

/// The NIC that a tap's packets come from: the one on its bridge or below it, else the busiest.
fn nic_before<'m>(view: &View, machine: &'m Machine, tap: Spot) -> Option<&'m Nic> {
    let mut near = vec![tap];
    for _ in 0..4 {
        for spot in near.clone() {
            let Some(device) = view.device(spot) else { continue };
            near.extend(device.master.into_iter().chain(device.link));
            near.extend(device.ports.iter().map(|&port| spot.with_device(port)));
        }
        near.sort();
        near.dedup();
    }
    let hardware = machine.nics.iter().filter(|nic| !nic.irqs.is_empty() || nic.node.is_some());
    hardware.max_by_key(|nic| {
        let found = steering::find(view, nic);
        found.map(|(spot, device)| (near.contains(&spot), device.stats.or_zero("rx_packets")))
    })
}

pub(super) fn share_out(plan: &mut Plan, machine: &Machine, readers: &[(&Reader, Option<&Nic>)]) {
    let mut layout = Layout::new(machine);
    let task_of = |pid: u32| machine.tasks.iter().rev().find(|task| task.process.pid == pid);
    let mut homes: BTreeMap<u32, Home> = BTreeMap::new();
    let mut nics = Vec::new();
    for &(reader, nic) in readers {
        let Some(task) = task_of(reader.pid).filter(|_| !homes.contains_key(&reader.pid)) else {
            continue;
        };
        let node = nic.and_then(|nic| nic.node);
        match layout.settle(task, node, &immovable(reader)) {
            Some(home) => {
                note_limits(plan, &layout, task, &home, node);
                nics.extend(nic.filter(|_| vcpus(task).next().is_some()));
                homes.insert(reader.pid, home);
            }
            None => {
                let text = "No core can be spared for it: move work off this host, or add CPUs.";
                plan.by_hand(CAUSE, format!("{} is short of CPU. {text}", name(task)), None);
            }
        }
    }
    // Beside a plain process, only those that were seen in its way are moved.
    let on_hypervisor = homes.keys().filter_map(|&pid| task_of(pid)).flat_map(vcpus).count() > 0;
    let competitors = || readers.iter().flat_map(|(reader, _)| &reader.competitors);
    for task in machine.tasks.iter().filter(|task| !task.is_kernel_thread) {
        let competes = competitors().any(|other| other.process.pid == task.process.pid);
        match homes.get(&task.process.pid) {
            Some(home) => move_in(plan, &layout, task, home),
            None if competes || on_hypervisor && layout.is_busy(task.cpu_us) => {
                keep_away(plan, &layout, task);
            }
            None => {}
        }
    }
    set_governors(plan, machine, &layout.given);
    for nic in nics {
        let open = layout.elsewhere(&layout.online).unwrap_or_default();
        let near: Cpus = open.iter().copied().filter(|&c| layout.node_of(c) == nic.node).collect();
        let why = "Keep the NIC's interrupts near it, and off the CPUs of the virtual machines.";
        let cpus = if near.is_empty() { open } else { near };
        steering::spread_interrupts(plan, machine, nic, &cpus, CAUSE, why);
    }
}

/// The CPUs of competitors that stay where they are.
fn immovable(reader: &Reader) -> Cpus {
    let fixed = reader.competitors.iter().filter(|other| other.is_kernel_thread);
    fixed.filter_map(|other| other.thread.last_cpu).collect()
}

fn name(task: &Task) -> String {
    match task.vm.as_ref().and_then(|vm| vm.name.as_ref()) {
        Some(vm) => format!("VM {vm}"),
        None => task.process.to_string(),
    }
}

/// libvirt confines a domain's threads with cgroups, so only libvirt can move them.
fn domain(task: &Task) -> Option<String> {
    let vm = task.vm.as_ref()?;
    vm.id.clone().filter(|_| matches!(vm.manager.as_deref(), Some("libvirt" | "openstack")))
}

fn move_in(plan: &mut Plan, layout: &Layout, task: &Task, home: &Home) {
    let why = format!("Give the threads that move packets for {} a core of their own.", name(task));
    plan_all(plan, helper_steps(task, &why, |_| Some(home.helpers.clone())), false);
    let mut threads: Vec<_> = vcpus(task).collect();
    threads.sort_by_key(|thread| (vcpu_number(thread), thread.tid));
    let why = format!("Keep the vCPUs of {} apart from its packet threads.", name(task));
    let steps = threads.into_iter().enumerate().filter_map(|(index, thread)| {
        let own = home.vcpus.get(index).map(|&cpu| Cpus::from([cpu]));
        let cpus = own.or_else(|| away(layout, thread.affinity.as_ref()?))?;
        vcpu_step(task, thread, cpus, &why)
    });
    plan_all(plan, steps, false);
}

fn keep_away(plan: &mut Plan, layout: &Layout, task: &Task) {
    let why = format!("Keep {} off the CPUs that the tap's reader needs.", name(task));
    plan_all(plan, helper_steps(task, &why, |now| away(layout, now)), true);
    let steps = vcpus(task).filter_map(|thread| {
        vcpu_step(task, thread, away(layout, thread.affinity.as_ref()?)?, &why)
    });
    plan_all(plan, steps, true);
}

fn away(layout: &Layout, now: &CpuSet) -> Option<Cpus> {
    (!now.0.is_disjoint(&layout.given)).then(|| layout.elsewhere(&now.0))?
}

fn plan_all(plan: &mut Plan, steps: impl IntoIterator<Item = Step>, optional: bool) {
    steps
        .into_iter()
        .for_each(|step| plan.add(Step { optional: step.optional | optional, ..step }));
}

fn pin(knob: Knob, old: &CpuSet, new: Cpus, why: &str) -> Step {
    Step::new(CAUSE, knob.into(), Value::Cpus(old.clone()), Value::Cpus(CpuSet(new)), why)
}

fn id(task: &Task) -> ProcessId {
    ProcessId { pid: task.process.pid, started: task.started }
}

fn helper_steps(task: &Task, why: &str, choose: impl Fn(&CpuSet) -> Option<Cpus>) -> Vec<Step> {
    let step = |knob, thread: &Thread| {
        let old = thread.affinity.as_ref()?;
        Some(pin(knob, old, choose(old)?, why))
    };
    let main = helpers(task).find(|thread| thread.tid == task.process.pid);
    let Some(main) = main.or(helpers(task).next()) else { return Vec::new() };
    let is_uniform = task.threads.iter().all(|thread| thread.affinity == main.affinity);
    match domain(task) {
        Some(domain) => step(Knob::EmulatorPin { domain }, main).into_iter().collect(),
        // A recording holds only the busiest threads of most processes.
        None if task.vm.is_none() && is_uniform && !has_vhost(task) => {
            step(Knob::ProcessAffinity(id(task)), main).into_iter().collect()
        }
        None => helpers(task)
            .filter_map(|thread| {
                let knob = Knob::ThreadAffinity { process: id(task), tid: thread.tid };
                // Workers come and go.
                Some(Step { optional: thread.tid != main.tid, ..step(knob, thread)? })
            })
            .collect(),
    }
}

/// Before Linux 6.4, a vhost worker is no thread of its owner's.
fn has_vhost(task: &Task) -> bool {
    task.threads.iter().any(|thread| thread.role == crate::model::Role::Vhost)
}

fn vcpu_step(task: &Task, thread: &Thread, cpus: Cpus, why: &str) -> Option<Step> {
    let knob = match domain(task).zip(vcpu_number(thread)) {
        Some((domain, vcpu)) => Knob::VcpuPin { domain, vcpu },
        None => Knob::ThreadAffinity { process: id(task), tid: thread.tid },
    };
    Some(pin(knob, thread.affinity.as_ref()?, cpus, why))
}

/// From `CPU 3/KVM` or `fc_vcpu 3`.
fn vcpu_number(thread: &Thread) -> Option<u32> {
    thread.name.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
}

fn set_governors(plan: &mut Plan, machine: &Machine, cpus: &Cpus) {
    let why = "Keep the CPU at full speed, so that a burst does not find it slow.";
    for cpu in machine.cpus.iter().filter(|cpu| cpus.contains(&cpu.id)) {
        let Some(old) = cpu.governor.clone() else { continue };
        if cpu.governors.iter().any(|governor| governor == PERFORMANCE) {
            let (knob, new) = (Knob::Governor { cpu: cpu.id }, Value::Word(PERFORMANCE.into()));
            plan.add(Step::new(CAUSE, knob.into(), Value::Word(old), new, why));
        }
    }
}

/// What this layout leaves undone.
fn note_limits(plan: &mut Plan, layout: &Layout, task: &Task, home: &Home, nic: Option<u32>) {
    if vcpus(task).next().is_none() {
        return;
    }
    let who = name(task);
    let mut say = |text: String, command| plan.by_hand(CAUSE, text, command);
    let node = home.helpers.first().and_then(|&cpu| layout.node_of(cpu));
    let has_nodes = layout.online.iter().any(|&cpu| layout.node_of(cpu) != node);
    if let (Some(nic), true) = (nic, node != nic) {
        let text = format!("{who} cannot run on NUMA node {nic}, where the NIC is");
        say(format!("{text}: its vCPUs are pinned elsewhere, or that node is full."), None);
    } else if let (Some(node), true) = (node, has_nodes) {
        let command = domain(task).map(|domain| {
            format!("virsh numatune {} --nodeset {node} --config", shell_word(&domain))
        });
        say(
            format!("Keep the memory of {who} on NUMA node {node}; it needs a VM restart."),
            command,
        );
    }
    if home.vcpus.is_empty() && !vcpus(task).any(|thread| layout.is_pinned(thread)) {
        say(format!("Too few cores are free for the vCPUs of {who}; they stay shared."), None);
    }
    if task.vm.as_ref().is_some_and(|vm| vm.manager.as_deref() == Some("openstack")) {
        let text = "OpenStack pins anew when it moves or restarts an instance: put the same in \
            its flavor, with hw:cpu_policy=dedicated and hw:emulator_threads_policy=isolate.";
        say(text.to_owned(), None);
    }
}
