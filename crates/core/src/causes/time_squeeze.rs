//! A CPU's turn at receiving ended with work left.

use super::prelude::*;
use crate::view::Delta;

rule! {
    TIME_SQUEEZE = "time-squeeze",
    title: "receive budget used up",
}

const DOC: &str = "\
A CPU receives up to `net.core.netdev_budget` packets, or for `netdev_budget_usecs`, and then \
lets other work run. If packets are still waiting, it counts a time squeeze and comes back for \
them. None is dropped.

It shows in the third column of `/proc/net/softnet_stat`, which is hexadecimal. The second column \
is the one that counts drops.

Nothing needs to change. A larger budget helps only if a NIC's ring overflows at the same time.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let total = |name| Delta::sum(view.softnet.iter().filter_map(|(_, cpu)| cpu.moved(name)));
    // The counter is host-wide, and says nothing about chosen namespaces.
    let Some(squeezes) = total("time_squeeze").filter(|_| !view.recording.scoped) else { return };
    let finding = ledger.remark(RULE.cause, Confidence::Confirmed, view.nowhere());
    finding.severity = Severity::Harmless;
    finding.evidence.push(squeezes.evidence("softnet time_squeeze"));
    finding.summary = format!(
        "CPUs used up their budget for receiving {}, and went on in their next turn. That loses no packet.",
        count(squeezes.value(), "time")
    );
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(Scene::pasted().softnet("time_squeeze", 12), None)],
        near_miss: vec![
            Scene::pasted().softnet("processed", 5000),
            Scene::counters().scoped().softnet("time_squeeze", 12),
        ],
    }
}
