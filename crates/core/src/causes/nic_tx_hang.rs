//! A NIC stopped sending what its driver gave it.

use super::prelude::*;
use super::shared::logged;

rule! {
    NIC_TX_HANG = "nic-tx-hang",
    title: "NIC stopped sending",
    log_lines: MESSAGES,
}

const DOC: &str = "\
A transmit queue made no progress for seconds. The driver then resets the NIC, which discards \
what was queued and often takes the link down for a moment.

It is read from kernel messages in text, not on a live host: `NETDEV WATCHDOG`, `Detected \
Hardware Unit Hang`, `Detected Tx Unit Hang` and `TX timeout`. They do not count packets.

Try without segmentation offload, then without power saving (EEE, ASPM), and update the driver \
and the firmware.";

const MESSAGES: &[&str] = &["NETDEV WATCHDOG", "Unit Hang", "TX timeout", "tx_timeout: VSI"];

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    // Older kernels write `NETDEV WATCHDOG: eth0 (igb): transmit queue 0 timed out`.
    let device = |text: &'a str| {
        let named =
            text.split_once("WATCHDOG: ").and_then(|(_, rest)| rest.split([' ', ':']).next());
        Some(named.filter(|name| *name != "CPU").or_else(|| logged::device(text)))
    };
    for (device, lines) in logged::by_subject(view, MESSAGES, device) {
        let finding = logged::open(view, ledger, RULE.cause, device, &lines);
        finding.place.direction = Some(Direction::Egress);
        finding.summary = format!(
            "{} stopped sending: the kernel reported a stuck transmit queue {}.",
            device.unwrap_or("A NIC"),
            count(lines.len() as u64, "time")
        );
        finding.remedy(
            "Turn TSO and GSO off, which costs CPU. If it hangs again, turn EEE and ASPM off, and update the driver and the firmware.",
            None,
        );
        finding.next_step(
            "Read the versions of driver and firmware, and the offloads.",
            device.map(|name| command!("ethtool -i {0}; ethtool -k {0}", name)),
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    const OLD: &str = "NETDEV WATCHDOG: eth0 (igb): transmit queue 0 timed out";
    let both = Scene::pasted().log(OLD).log("igb 0000:01:00.0 eth0: Detected Tx Unit Hang");
    Cases {
        fire: vec![(both, None)],
        near_miss: vec![Scene::counters().log(OLD), Scene::pasted().log("NMI watchdog: Enabled")],
    }
}
