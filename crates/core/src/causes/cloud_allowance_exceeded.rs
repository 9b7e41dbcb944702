//! The cloud held packets back because the instance went over a limit.

use super::prelude::*;
use super::shared::nic;
use crate::tables::drivers::Meaning;

rule! {
    CLOUD_ALLOWANCE_EXCEEDED = "cloud-allowance-exceeded",
    title: "cloud allowance exceeded",
    needs: &[Need::DriverStats],
}

const DOC: &str = "\
A cloud gives each instance allowances for bandwidth, packet rate, tracked connections and \
calls to its link-local services (DNS, metadata, time). Beyond one, it queues or drops \
packets outside the instance. Bursts of a few milliseconds are enough, so averages can look \
far below the limit.

The ENA driver shows it in the `*_allowance_exceeded` counters. They count queued and \
dropped packets alike, so the number lost is not known.

Smooth the bursts, spread the load, or use a larger instance type.";

/// The counter, the allowance, and what helps.
const ALLOWANCES: &[(&str, &str, &str)] = &[
    (
        "bw_in_allowance_exceeded",
        "inbound bandwidth",
        "Pace the senders, or move to an instance type with more bandwidth.",
    ),
    (
        "bw_out_allowance_exceeded",
        "outbound bandwidth",
        "Pace outgoing traffic (the fq qdisc), or move to a type with more bandwidth.",
    ),
    (
        "pps_allowance_exceeded",
        "packet rate",
        "Send fewer, larger packets, or move to a larger instance type.",
    ),
    (
        "conntrack_allowance_exceeded",
        "tracked connections",
        "Reuse connections, or write security group rules that need no tracking.",
    ),
    (
        "linklocal_allowance_exceeded",
        "link-local requests",
        "Cache DNS and metadata answers on the host.",
    ),
];

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for mut loss in nic::losses(view, &[Meaning::Allowance]) {
        loss.counters.sort_by_key(|(_, change)| std::cmp::Reverse(change.value()));
        let allowance = |name: &str| ALLOWANCES.iter().find(|row| row.0 == name);
        let exceeded: Vec<_> =
            loss.counters.iter().filter_map(|(it, _)| allowance(&it.name)).collect();
        let finding = ledger.book(RULE.cause, &loss);
        finding.packets = None;
        finding.confidence = Confidence::Likely;
        finding.path = nic::path(view, loss.spot, "cloud network");
        finding.summary = format!(
            "The cloud queued or dropped {} because the instance went over its allowance for {}.",
            count(loss.packets, "packet"),
            list(exceeded.iter().map(|(_, name, _)| name), 5),
        );
        for (.., remedy) in exceeded {
            finding.remedy(*remedy, None);
        }
        finding.note("The counters do not tell queued packets from dropped ones.");
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(
            Scene::counters().device("ens5", None).driver("pps_allowance_exceeded", 784),
            None,
        )],
        near_miss: vec![
            Scene::counters().device("ens5", None).driver("conntrack_allowance_available", 615_471),
        ],
    }
}
