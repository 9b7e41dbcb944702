//! Frames that were damaged on the wire.

use super::nic;
use super::prelude::*;
use crate::tables::drivers::Meaning;

pub const RULE: Rule = Rule {
    cause: Cause::PhysicalLinkErrors,
    needs: &[Need::Links],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
The NIC threw frames away because their checksum or framing was wrong. The damage \
happened before the host saw them: in a cable, a connector, a transceiver or the switch \
port.

It shows in `rx_crc_errors`, `rx_frame_errors`, `tx_carrier_errors` and the driver's own \
counters.

Reseat or replace the cable and the optics, and compare speed, duplex and FEC mode with the \
switch port. No setting of the host repairs it.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in
        nic::losses(view, &[Meaning::DamagedFrame]).filter(|loss| nic::is_hardware(view, loss.spot))
    {
        let (spot, device) = (loss.spot, view.device_word(loss.spot));
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = nic::path(view, spot, "wire");
        finding.summary = format!(
            "{} threw away {} that were damaged on the link.",
            view.the_device(spot),
            count(loss.packets, "frame")
        );
        finding.remedy(
            "Reseat or replace the cable and optics, and compare speed, duplex and FEC with the switch port.",
            view.command(spot, format!("ethtool {device}")),
        );
        finding.next_step(
            "Read the transceiver's light levels.",
            view.command(spot, format!("ethtool -m {device}")),
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(
            Scene::counters()
                .device("eth0", None)
                .link("rx_errors", 12)
                .link("rx_crc_errors", 12)
                .driver("rx_crc_errors_phy", 12),
            Some(12),
        )],
        near_miss: vec![
            Scene::counters().device("vxlan0", Some("vxlan")).link("rx_frame_errors", 12),
        ],
    }
}
