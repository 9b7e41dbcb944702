//! Standby ports of a bond discard what they receive.

use super::prelude::*;
use crate::view::DeviceView;

pub const RULE: Rule = Rule {
    cause: Cause::InactiveBondSlave,
    needs: &[],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A standby port of an active-backup bond still receives broadcasts and flooded frames. The \
kernel discards them, because the active port delivers the same frames, and counts each in \
`rx_dropped` or `rx_nohandler`. The bond shows the sum of its ports.

Nothing is lost and nothing needs to change. dropsleuth reports it only so that the counter \
does not mislead.";

const SIGNATURE: Signature = Signature {
    sites: &[Site::reason("UNHANDLED_PROTO"), Site::function("__netif_receive_skb_core")],
    counters: &[Link("rx_dropped"), Link("rx_nohandler")],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (spot, device) in
        view.devices().filter(|(_, device)| device.facts.bond_backup == Some(true))
    {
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

fn bond_name<'v>(view: &'v View, port: &DeviceView) -> &'v str {
    port.master.and_then(|bond| view.device_name(bond)).unwrap_or("a bond")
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
