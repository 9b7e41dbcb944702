//! Standby ports of a bond discard what they receive.

use super::prelude::*;
use crate::model::Device;
use crate::view::DeviceView;

rule! {
    INACTIVE_BOND_SLAVE = "inactive-bond-slave",
    title: "frames on a standby bond port",
    signatures: &[SIGNATURE],
    overlaps: &[&[RX_DROPPED]],
    outranks: &[Cause::PHYSICAL_LINK_ERRORS],
}

const DOC: &str = "\
A standby port of an active-backup bond still receives broadcasts and flooded frames. The \
kernel discards them, because the active port delivers the same frames, and counts each in \
`rx_dropped` or `rx_nohandler`. The bond shows the sum of its ports.

Nothing is lost and nothing needs to change. dropsleuth reports it only so that the counter \
does not mislead. A port that failed LACP is another matter: see `bond-lacp-down`.";

/// Where a bond discards what arrives on a port that it does not use.
pub const DISCARDS: &[Site] =
    &[Site::reason("UNHANDLED_PROTO"), Site::function("__netif_receive_skb_core")];
const SIGNATURE: Signature = Signature {
    sites: DISCARDS,
    counters: &[Link("rx_dropped"), Link("rx_nohandler")],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let is_standby = |port: &Device| port.bond_backup == Some(true) && port.lacp.is_none();
    for (spot, device) in view.devices().filter(|(_, device)| is_standby(&device.facts)) {
        let Some(loss) = ledger.claim(spot, &SIGNATURE) else { continue };
        let finding = ledger.book(RULE.cause, &loss);
        finding.severity = Severity::Harmless;
        finding.next_steps.clear();
        if !view.is_live() {
            finding.confidence = Confidence::Likely;
        }
        finding.summary = format!(
            "{} is a standby port of {}: it discards what it receives, and the active port delivers it.",
            view.the_device(spot),
            bond_name(view, device),
        );
    }
}

pub fn bond_name<'v>(view: &'v View, port: &'v DeviceView) -> &'v str {
    let named = || port.facts.master.as_ref()?.name.as_deref();
    port.master.and_then(|bond| view.device_name(bond)).or_else(named).unwrap_or("its bond")
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(
            Scene::counters()
                .device("eth1", None)
                .with(|port| port.bond_backup = Some(true))
                .link("rx_dropped", 90),
            Some(90),
        )],
        near_miss: vec![
            Scene::counters()
                .device("eth0", None)
                .with(|port| port.bond_backup = Some(false))
                .link("rx_dropped", 90),
        ],
    }
}
