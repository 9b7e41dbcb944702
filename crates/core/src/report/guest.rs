//! What holds a virtual machine's receiving back, seen from inside.
//!
//! Most healthy guests have one queue and no RPS, so these are no findings of their own. They
//! explain loss that was found, or warn of loss on the hypervisor while the guest is at its limit.

use crate::causes::prelude::*;
use crate::model::{Machine, Nic};

const STOLEN_SHARE: f64 = 0.1;
const ONE_CPU_SHARE: f64 = 0.9;
const LEAST_INTERRUPTS: u64 = 1000;
const HEAVY_PACKETS_A_SECOND: f64 = 20_000.0;
const LEAST_SECONDS: f64 = 1.0;
/// Of one CPU, spent on soft interrupts or stolen.
const STRAINED_SHARE: f64 = 0.5;

struct Guest<'a> {
    view: &'a View<'a>,
    machine: Machine,
}

/// Adds what bears on them to the findings about queues that were not emptied in time.
pub fn explain(view: &View, findings: &mut Vec<Finding>) {
    let Some(machine) = view.machine().filter(|machine| machine.is_guest == Some(true)) else {
        return;
    };
    let guest = Guest { view, machine };
    let busiest = guest.busiest_nic();
    let mut explained = false;
    for finding in findings.iter_mut().filter(|finding| finding.severity == Severity::Loss) {
        match finding.cause {
            Cause::NIC_RING_OVERFLOW | Cause::SOFTNET_BACKLOG_FULL => {
                let own = guest.nics().find(|(spot, _)| finding.facts.spot == Some(*spot));
                let heavy = busiest.filter(|(spot, _)| guest.is_heavy(*spot));
                explained |=
                    own.or(heavy).is_some_and(|(spot, nic)| guest.steering(spot, nic, finding));
                guest.steal(finding);
            }
            Cause::TAP_QUEUE_FULL | Cause::UDP_RCVBUF_OVERFLOW | Cause::LISTEN_QUEUE_OVERFLOW => {
                guest.steal(finding);
            }
            _ => {}
        }
    }
    if !explained && let Some((spot, nic)) = busiest {
        findings.extend(guest.risk(spot, nic));
    }
}

impl Guest<'_> {
    /// The emulated hardware; veths and the like have no hypervisor behind them.
    fn nics(&self) -> impl Iterator<Item = (Spot, &Nic)> {
        let hardware = self.view.devices().filter(|(_, device)| device.facts.kind.is_none());
        hardware.filter_map(|(spot, device)| {
            let key = (self.view.namespace(spot).seen?.id, &device.facts.name);
            Some((spot, self.machine.nics.iter().find(|nic| (nic.netns, &nic.name) == key)?))
        })
    }

    fn received(&self, spot: Spot) -> u64 {
        self.view.device(spot).map_or(0, |device| device.stats.or_zero("rx_packets"))
    }

    fn busiest_nic(&self) -> Option<(Spot, &Nic)> {
        self.nics().max_by_key(|(spot, _)| self.received(*spot))
    }

    fn rate(&self, spot: Spot) -> Option<f64> {
        let seconds = self.view.seconds().filter(|&seconds| seconds >= LEAST_SECONDS)?;
        Some(self.received(spot) as f64 / seconds)
    }

    fn is_heavy(&self, spot: Spot) -> bool {
        self.rate(spot) >= Some(HEAVY_PACKETS_A_SECOND)
    }

    /// The CPU that spent most of the window on something, and that share.
    fn most(&self, time: impl Fn(&crate::model::Cpu) -> Option<u64>) -> Option<(u32, f64)> {
        let interval = self.machine.interval_us.filter(|&us| us as f64 >= LEAST_SECONDS * 1e6)?;
        let cpu = self.machine.cpus.iter().max_by_key(|cpu| time(cpu))?;
        Some((cpu.id, (time(cpu)? as f64 / interval as f64).min(1.0)))
    }

    fn risk(&self, spot: Spot, nic: &Nic) -> Option<Finding> {
        let rate = self.rate(spot).filter(|_| self.is_heavy(spot))?;
        let (cpu, strain) = self.most(|cpu| cpu.softirq_us?.checked_add(cpu.steal_us?))?;
        (strain >= STRAINED_SHARE).then_some(())?;
        let place = self.view.place(spot);
        let mut finding = Finding::new(Cause::TAP_QUEUE_FULL, Confidence::Possible, None, place);
        (finding.severity, finding.facts.spot) = (Severity::Risk, Some(spot));
        finding.summary = format!(
            "This guest is near its limit at {} packets a second on {}: what it does not take in \
             time is dropped on the hypervisor, unseen from here.",
            number(rate as u64),
            nic.name,
        );
        let text = format!("soft interrupts and steal took {} of CPU {cpu}", percent(strain));
        finding.cite(text, "/proc/stat");
        finding.next_step("Look for drops on the hypervisor.", command!("dropsleuth diagnose"));
        (self.steering(spot, nic, &mut finding) | self.steal(&mut finding)).then_some(finding)
    }

    fn steal(&self, finding: &mut Finding) -> bool {
        let stolen = self.most(|cpu| cpu.steal_us).filter(|(_, share)| *share >= STOLEN_SHARE);
        let Some((cpu, share)) = stolen else { return false };
        let text = format!("this is a guest, and CPU {cpu} lost {} to steal time", percent(share));
        finding.cite(text, "/proc/stat");
        finding.remedy("On the hypervisor, give this guest's vCPUs CPUs of their own.", None);
        true
    }

    /// Says so if one CPU of several does all the receiving.
    fn steering(&self, spot: Spot, nic: &Nic, finding: &mut Finding) -> bool {
        let (cpus, name) = (self.machine.cpus.len(), &nic.name);
        let has_rps = |queue: &crate::model::RxQueue| {
            queue.rps_cpus.as_ref().is_some_and(|cpus| !cpus.0.is_empty())
        };
        let (one_queue, one_cpu) = (nic.rx_queues.len() == 1, only_interrupted_cpu(nic));
        if cpus < 2 || nic.rx_queues.iter().any(has_rps) || !one_queue && one_cpu.is_none() {
            return false;
        }
        let mut signs = vec![count(nic.rx_queues.len() as u64, "receive queue"), "no RPS".into()];
        signs.extend(one_cpu.map(|cpu| format!("nearly all its interrupts on CPU {cpu}")));
        finding.cite(
            format!("this guest has {cpus} CPUs, but {name} has {}", list(signs, 3)),
            "sysfs",
        );
        let channels = self.view.device(spot).and_then(|device| device.facts.channels.as_ref());
        match channels.and_then(|channels| channels.combined_max).filter(|&most| most > 1) {
            _ if !one_queue => {}
            Some(most) => finding.remedy(
                "Use the queues that the hypervisor offers.",
                self.view.set_on_device(
                    spot,
                    DeviceKnob::Channels(Channel::Combined),
                    Value::Number(cpus.min(most as usize) as u64),
                ),
            ),
            None => {
                finding.remedy("On the hypervisor, give this guest a queue for each CPU.", None)
            }
        }
        finding.remedy(
            "Spread the work over the CPUs, with interrupt affinity, RPS and RFS.",
            Change::Tune.on_host(),
        );
        true
    }
}

fn only_interrupted_cpu(nic: &Nic) -> Option<usize> {
    let on = |cpu: usize| {
        nic.irqs
            .iter()
            .filter_map(|irq| irq.per_cpu.get(cpu))
            .fold(0, |sum, n| n.saturating_add(sum))
    };
    let cpus = 0..nic.irqs.iter().map(|irq| irq.per_cpu.len()).max()?;
    let all = cpus.clone().map(on).fold(0, u64::saturating_add);
    let busiest = cpus.max_by_key(|&cpu| on(cpu))?;
    (all >= LEAST_INTERRUPTS && on(busiest) as f64 >= all as f64 * ONE_CPU_SHARE).then_some(busiest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cpu, CpuSet, Irq, RxQueue};

    /// Ten seconds in a guest with two CPUs and one queue.
    fn findings(
        packets: u64,
        softirq_us: u64,
        steal_us: u64,
        rps: &str,
        lost: u64,
    ) -> Vec<Finding> {
        let (softirq_us, steal_us) = (Some(softirq_us), Some(steal_us));
        let machine = Machine {
            interval_us: Some(10_000_000),
            is_guest: Some(true),
            cpus: vec![
                Cpu { softirq_us, steal_us, ..Cpu::default() },
                Cpu { id: 1, ..Cpu::default() },
            ],
            nics: vec![Nic {
                netns: 7,
                name: "eth0".into(),
                irqs: vec![Irq { per_cpu: vec![packets / 10, 3], ..Irq::default() }],
                rx_queues: vec![RxQueue { rps_cpus: CpuSet::from_list(rps), ..RxQueue::default() }],
                ..Nic::default()
            }],
            ..Machine::default()
        };
        let scene = Scene::counters().device("eth0", None).link("rx_packets", packets);
        let scene = scene.softnet("dropped", lost).edit(|end| end.machine = Some(machine));
        crate::diagnose(&scene.build()).findings
    }

    fn cites(finding: &Finding, words: &str) -> bool {
        finding.evidence.iter().any(|evidence| evidence.text.contains(words))
    }

    #[test]
    fn one_queue_is_no_finding_until_the_guest_is_at_its_limit() {
        assert_eq!(findings(5_000, 9_000_000, 0, "", 0), []);
        assert_eq!(findings(700_000, 1_000_000, 0, "", 0), []);
        assert_eq!(findings(700_000, 9_000_000, 0, "0-1", 0), []);
        let [risk] = &findings(700_000, 9_000_000, 0, "", 0)[..] else { panic!("not one finding") };
        assert_eq!((risk.severity, risk.packets), (Severity::Risk, None));
        assert!(cites(risk, "1 receive queue, no RPS and nearly all its interrupts on CPU 0"));
    }

    #[test]
    fn a_loss_gets_the_observations_and_no_second_finding() {
        let [loss] = &findings(700_000, 6_000_000, 3_000_000, "", 40)[..] else {
            panic!("not one")
        };
        assert_eq!((loss.cause, loss.packets), (Cause::SOFTNET_BACKLOG_FULL, Some(40)));
        assert!(cites(loss, "no RPS") && cites(loss, "lost 30% to steal time"));
    }
}
