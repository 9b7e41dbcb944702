//! A device lost its carrier.

use super::prelude::*;
use super::shared::logged;

rule! {
    LINK_DOWN = "link-down",
    title: "link went down",
    log_lines: MESSAGES,
}

const DOC: &str = "\
Nothing is sent or received while a link is down, and no counter holds what the other end could \
not deliver. A bond moves to another port, and loses what was under way.

It is read from drivers' and bonds' kernel messages in text, not on a live host. A link that was \
down once and came up, as many are at boot, is only a risk.

Check the cable, the transceiver and the switch's log for that port. If a copper link flaps, turn \
Energy-Efficient Ethernet off.";

const MESSAGES: &[&str] = &[
    "ink is Down",
    "ink is down",
    "ink is Up",
    "ink is up",
    ": Link down",
    ": Link Down",
    ": link down",
    ": Link up",
    ": Link Up",
    ": link up",
    "link status definitely",
];

fn is_down(text: &str) -> bool {
    let text = text.to_lowercase();
    ["link is down", ": link down", "definitely down"].iter().any(|words| text.contains(words))
}

/// A bond names its port as `(slave eth0):`, or in older kernels as `for interface eth0,`.
fn device(text: &str) -> Option<&str> {
    // Disks and PCIe slots have links too.
    if ["pcie", "PCIe", "SATA", "scsi", "phy-"].iter().any(|word| text.contains(word)) {
        return None;
    }
    let port = text.split_once("(slave ").or(text.split_once("for interface "));
    port.and_then(|(_, rest)| rest.split([')', ',', ' ', '.']).next())
        .or_else(|| logged::device(text))
}

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let from_boot = view.recording.host.kernel.is_some();
    for (name, mut lines) in logged::by_subject(view, MESSAGES, device) {
        // Driver and bond both tell of one change.
        lines.dedup_by_key(|line| is_down(&line.text));
        let ends_down = lines.last().is_some_and(|line| is_down(&line.text));
        // A whole log begins with each link down, and an unused port stays so.
        let at_boot = usize::from(from_boot && is_down(&lines[0].text));
        let downs: Vec<_> =
            lines[at_boot..].iter().copied().filter(|line| is_down(&line.text)).collect();
        if downs.is_empty() {
            continue;
        }
        let finding = logged::open(view, ledger, RULE.cause, Some(name), &downs);
        if downs.len() == 1 && !ends_down {
            finding.severity = Severity::Risk;
        }
        finding.summary = format!(
            "The link of {name} went down {}, and is {} in its last message. Nothing passes while it is down.",
            count(downs.len() as u64, "time"),
            if ends_down { "down" } else { "up" }
        );
        finding.remedy(
            "Unless someone took it down, check the cable, the transceiver and the switch's port. If a copper link flaps, turn EEE off.",
            None,
        );
        finding.next_step(
            "See its state now, and how often its carrier changed.",
            command!("ip -s -s link show dev {}", name),
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    const DOWN: &str = "r8169 0000:02:00.0 eth0: Link is Down";
    const UP: &str = "r8169 0000:02:00.0 eth0: Link is Up - 1Gbps/Full";
    const BOND: &str = "bond0: (slave eth0): link status definitely down, disabling slave";
    Cases {
        fire: vec![(Scene::pasted().log(UP).log(DOWN).log(BOND), None)],
        near_miss: vec![
            Scene::counters().log(DOWN),
            Scene::pasted().kernel("6.1.0").log(DOWN).log(UP),
            Scene::pasted().log("pcieport 0000:00:1c.0: pciehp: Slot(1): Link Down"),
        ],
    }
}
