//! The planner on described machines.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::changes;
use crate::model::*;
use crate::plan::layout::{Cpus, Reader};
use crate::plan::steering::Steering;
use crate::plan::*;
use crate::report::Cause;
use crate::view::{Competitor, Spot};

const SECOND: u64 = 1_000_000;

fn cpus(list: &str) -> Option<CpuSet> {
    CpuSet::from_list(list)
}

/// Numbered as on x86: each core's first thread, then each core's second.
fn machine(nodes: u32, cores_per_node: u32, threads: u32) -> Machine {
    let cores = nodes * cores_per_node;
    let cpu = |id: u32| Cpu {
        id,
        node: Some(id % cores / cores_per_node),
        siblings: Some((0..threads).map(|thread| id % cores + thread * cores).collect()),
        governor: Some("powersave".into()),
        governors: vec!["performance".into(), "powersave".into()],
        ..Cpu::default()
    };
    let cpus = (0..cores * threads).map(cpu).collect();
    Machine { interval_us: Some(SECOND), irqbalance: Some(true), cpus, ..Machine::default() }
}

fn thread(tid: u32, name: &str, role: Role, affinity: &CpuSet) -> Thread {
    let (name, last_cpu) = (name.to_owned(), affinity.0.first().copied());
    Thread { tid, name, role, affinity: Some(affinity.clone()), last_cpu, ..Thread::default() }
}

fn process(pid: u32, affinity: &CpuSet) -> Task {
    Task {
        process: Process { pid, name: "worker".into(), state: None },
        cpu_us: Some(SECOND),
        threads: vec![thread(pid, "worker", Role::Other, affinity)],
        ..Task::default()
    }
}

fn vm(pid: u32, helpers: &CpuSet, vcpus: &[CpuSet], libvirt: bool) -> Task {
    let name = Some(format!("vm{pid}"));
    let manager = libvirt.then(|| "libvirt".to_owned());
    let mut threads = vec![
        thread(pid, "qemu", Role::Emulator, helpers),
        thread(pid + 1, "vhost", Role::Vhost, helpers),
    ];
    let vcpu = |(n, cpus)| thread(pid + 2 + n, &format!("CPU {n}/KVM"), Role::Vcpu, cpus);
    threads.extend((0..).zip(vcpus).map(vcpu));
    let vm = Some(Vm { id: name.clone(), name, monitor: "qemu".into(), manager });
    Task { vm, threads, ..process(pid, helpers) }
}

fn nic(node: Option<u32>, queues: u32, affinity: &CpuSet) -> Nic {
    let irq =
        |(number, name)| Irq { number, name, affinity: Some(affinity.clone()), per_cpu: vec![] };
    let names = (0..queues).map(|queue| format!("eth0-TxRx-{queue}"));
    let queue = RxQueue { rps_cpus: cpus(""), rps_flow_cnt: Some(0) };
    Nic {
        name: "eth0".into(),
        node,
        irqs: (30..).zip(["eth0".to_owned()].into_iter().chain(names)).map(irq).collect(),
        rx_queues: vec![queue; queues as usize],
        xps_cpus: vec![cpus(""); queues as usize],
        ..Nic::default()
    }
}

fn starved(pid: u32, by: Option<&Task>) -> Reader {
    let competitor = |task: &Task| Competitor {
        process: task.process.clone(),
        is_kernel_thread: task.is_kernel_thread,
        thread: task.threads[0].clone(),
        vm: None,
        cpu_share: 0.9,
    };
    let competitors = by.map(competitor).into_iter().collect();
    Reader { pid, tap: Spot { netns: 0, device: None }, competitors }
}

fn share_out(machine: &Machine, readers: &[Reader], nic: Option<&Nic>) -> Plan {
    let mut plan = Plan::default();
    let readers: Vec<_> = readers.iter().map(|reader| (reader, nic)).collect();
    crate::plan::cpus::share_out(&mut plan, machine, &readers);
    plan
}

/// Each thread's CPUs once the plan is applied.
fn applied(machine: &Machine, plan: &Plan) -> BTreeMap<u32, Cpus> {
    let mut after = BTreeMap::new();
    for task in &machine.tasks {
        let is_own =
            |name: &String| task.vm.as_ref().is_some_and(|vm| vm.id.as_ref() == Some(name));
        for thread in &task.threads {
            let step = plan.steps.iter().find(|step| match &step.setting.knob {
                Knob::ThreadAffinity { tid, .. } => *tid == thread.tid,
                Knob::ProcessAffinity(id) => id.pid == task.process.pid,
                Knob::EmulatorPin { domain } => is_own(domain) && thread.role != Role::Vcpu,
                Knob::VcpuPin { domain, vcpu } => {
                    is_own(domain) && thread.name == format!("CPU {vcpu}/KVM")
                }
                _ => false,
            });
            assert!(step.is_none_or(|step| step.old.cpus() == thread.affinity.as_ref()));
            let cpus = step.map_or(thread.affinity.as_ref(), |step| step.new.cpus());
            after.insert(thread.tid, cpus.unwrap().0.clone());
        }
    }
    after
}

#[test]
fn a_pinned_reader_stays_and_only_its_competitor_moves() {
    let (mut host, first) = (machine(1, 2, 1), cpus("0").unwrap());
    host.cpus.iter_mut().for_each(|cpu| cpu.governor = None);
    host.tasks = vec![process(10, &first), process(20, &first), process(30, &cpus("0-1").unwrap())];
    let plan = share_out(&host, &[starved(10, Some(&host.tasks[1]))], None);
    assert_eq!(changes(&plan), ["CPUs of pid 20: 0 -> 1"]);

    host.tasks[1].is_kernel_thread = true;
    let plan = share_out(&host, &[starved(10, Some(&host.tasks[1]))], None);
    assert_eq!(changes(&plan), ["CPUs of pid 10: 0 -> 1"]);
}

#[test]
fn one_core_cannot_be_shared_out() {
    let mut host = machine(1, 1, 2);
    host.tasks = [10, 20].map(|pid| process(pid, &cpus("0-1").unwrap())).to_vec();
    let plan = share_out(&host, &[starved(10, Some(&host.tasks[1]))], None);
    assert!(plan.steps.is_empty() && plan.manual[0].text.contains("No core can be spared"));
}

#[test]
fn a_vm_on_two_sockets_moves_to_its_nic_through_libvirt() {
    let (mut host, all) = (machine(2, 32, 2), cpus("0-127").unwrap());
    host.tasks = vec![
        vm(100, &all, &[all.clone(), all.clone()], true),
        vm(200, &cpus("0-1").unwrap(), &[cpus("32").unwrap()], true),
        process(300, &all),
    ];
    let plan = share_out(&host, &[starved(100, None)], Some(&nic(Some(1), 2, &all)));
    assert_eq!(
        changes(&plan),
        [
            "CPUs of the emulator of vm100: 0-127 -> 33,97",
            "CPUs of vCPU 0 of vm100: 0-127 -> 34",
            "CPUs of vCPU 1 of vm100: 0-127 -> 98",
            "CPUs of pid 300: 0-127 -> 0-31,35-95,99-127",
            "governor of CPU 33: powersave -> performance",
            "governor of CPU 34: powersave -> performance",
            "governor of CPU 97: powersave -> performance",
            "governor of CPU 98: powersave -> performance",
            "irqbalance: on -> off",
            "CPUs of interrupt 31 (eth0-TxRx-0): 0-127 -> 35",
            "CPUs of interrupt 32 (eth0-TxRx-1): 0-127 -> 36",
        ]
    );
    assert_eq!(
        plan.manual[0].command.as_deref(),
        Some("virsh numatune vm100 --nodeset 1 --config")
    );
}

fn steer(machine: &Machine, nic: &Nic, channels: Option<(u32, u32)>) -> Plan {
    let mut plan = Plan::default();
    Steering { plan: &mut plan, machine, nic, netns: None, cause: Cause::TAP_QUEUE_FULL }
        .spread(channels);
    plan
}

#[test]
fn a_guest_gets_its_queues_first_and_rps_where_it_has_too_few() {
    let mut guest = machine(1, 72, 1);
    (guest.is_guest, guest.rps_sock_flow_entries) = (Some(true), Some(0));
    let nic = nic(None, 1, &cpus("0").unwrap());
    assert_eq!(changes(&steer(&guest, &nic, Some((1, 8)))), ["combined-channels of eth0: 1 -> 8"]);

    let plan = steer(&guest, &nic, Some((1, 1)));
    assert_eq!(
        changes(&plan),
        [
            "net.core.rps_sock_flow_entries: 0 -> 32768",
            "rps-cpus of eth0 queue 0: none -> 0-71",
            "rps-flow-count of eth0 queue 0: 0 -> 32768",
        ]
    );
    assert_eq!(plan.steps[1].new.for_sysfs(), "ff,ffffffff,ffffffff");
    assert!(plan.manual[0].text.contains("needs a VM restart"));
}

/// vCPUs, whether they are pinned, whether libvirt manages it, and whether it is starved.
fn vms() -> impl Strategy<Value = Vec<(u32, bool, bool, bool)>> {
    prop::collection::vec((1..9u32, prop::bool::weighted(0.3), any::<bool>(), any::<bool>()), 1..24)
}

proptest! {
    #[test]
    fn starved_vms_get_whole_cores_that_nothing_busy_shares(
        (nodes, cores, smt) in (1..=2u32, 1..=32u32, 1..=2u32),
        vms in vms(),
        nic_node in 0..2u32,
    ) {
        let mut host = machine(nodes, cores, smt);
        let all: CpuSet = host.cpus.iter().map(|cpu| cpu.id).collect();
        let (mut readers, mut next_pin) = (Vec::new(), all.0.iter().rev().cycle().step_by(3));
        for (pid, &(vcpus, is_pinned, libvirt, is_starved)) in (100..).step_by(100).zip(&vms) {
            let mut place = |_| match is_pinned {
                true => next_pin.next().copied().into_iter().collect(),
                false => all.clone(),
            };
            host.tasks.push(vm(pid, &all, &(0..vcpus).map(&mut place).collect::<Vec<_>>(), libvirt));
            readers.extend(is_starved.then(|| starved(pid, None)));
        }
        host.tasks.push(process(9000, &all));
        let plan = share_out(&host, &readers, Some(&nic(Some(nic_node % nodes), 4, &all)));
        let after = applied(&host, &plan);
        let core = |cpu: &u32| cpu % (nodes * cores);
        let cores_of = |tid: u32| after[&tid].iter().map(core).collect::<Cpus>();

        prop_assert_eq!(&Plan::read(&plan.to_text()).unwrap(), &plan);
        prop_assert!(after.values().all(|cpus| !cpus.is_empty() && cpus.is_subset(&all.0)));
        for (task, &(_, is_pinned, libvirt, is_starved)) in host.tasks.iter().zip(&vms) {
            let pid = task.process.pid;
            for vcpu in task.threads[2..].iter().filter(|_| is_pinned) {
                prop_assert_eq!(&after[&vcpu.tid], &vcpu.affinity.as_ref().unwrap().0);
            }
            let bypasses = |step: &Step| {
                matches!(step.setting.knob, Knob::ThreadAffinity { process, .. } if process.pid == pid)
            };
            prop_assert!(!(libvirt && plan.steps.iter().any(bypasses)));
            let said = |words: &str| {
                let is_about = |text: &String| text.contains(&format!("vm{pid} "));
                plan.manual.iter().any(|it| is_about(&it.text) && it.text.contains(words))
            };
            if !is_starved || said("No core can be spared") {
                continue;
            }
            let home = cores_of(pid + 1);
            for &other in after.keys().filter(|&&tid| tid != pid && tid != pid + 1) {
                prop_assert!(home.is_disjoint(&cores_of(other)), "{} and {}", pid, other);
            }
            let is_near = home.iter().all(|core| core / cores == nic_node % nodes);
            prop_assert!(is_near || said("cannot run on NUMA node"));
            let mut irqs = plan.steps.iter().filter(|step| step.setting.knob.name() == "irq-affinity");
            prop_assert!(irqs.all(|step| step.new.cpus().unwrap().0.is_disjoint(&after[&pid])));
        }
    }

    #[test]
    fn each_cpu_of_a_guest_serves_exactly_one_queue(count in 2..200u32, queues in 2..32u32) {
        let queues = queues.min(count);
        let plan = steer(&machine(1, count, 1), &nic(None, queues, &cpus("0").unwrap()), None);
        let served = |name: &str| {
            let steps = plan.steps.iter().filter(|step| step.setting.knob.name() == name);
            let masks = steps.map(|step| CpuSet::from_mask(&step.new.for_sysfs()).unwrap());
            let mut served: Vec<u32> = masks.flat_map(|mask| mask.0).collect();
            served.sort_unstable();
            served
        };
        let all: Vec<u32> = (0..count).collect();
        prop_assert_eq!(&served("xps-cpus"), &all);
        prop_assert_eq!(served("rps-cpus"), if queues < count { all } else { vec![] });
        prop_assert_eq!(served("irq-affinity"), (1..queues).collect::<Vec<_>>());
    }
}
