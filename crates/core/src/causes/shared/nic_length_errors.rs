//! Frames that a NIC counted for their length. Only those known to be too long are `mtu-exceeded`.

use super::nic;
use crate::causes::prelude::*;
use crate::tables::drivers::{self, Meaning};
use crate::view::DeviceView;

pub fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let on_hardware =
        |meanings| nic::losses(view, meanings).filter(|loss| nic::is_hardware(view, loss.spot));
    on_hardware(&[Meaning::Oversize]).for_each(|loss| too_long(view, ledger, &loss));
    on_hardware(&[Meaning::Undersize]).for_each(|loss| too_short(view, ledger, &loss));
    on_hardware(&[Meaning::WrongLength]).for_each(|loss| either(view, ledger, loss));
}

/// The length errors whose kind the driver tells.
pub fn told_apart(device: &DeviceView) -> u64 {
    nic::received(device, &[Meaning::Oversize, Meaning::Undersize, Meaning::LengthField])
}

fn too_long<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, loss: &Loss<'a>) {
    let Some(device) = view.device(loss.spot) else { return };
    let received = nic::received(device, &[Meaning::Oversize]);
    ledger.debit(loss.spot, Link("rx_errors"), received);
    ledger.debit(loss.spot, Link("rx_dropped"), received);
    let (name, frames) = (view.the_device(loss.spot), count(loss.packets, "frame"));
    let mtu = device.facts.mtu.map(|mtu| format!(" (MTU {mtu})")).unwrap_or_default();
    let finding = ledger.book(Cause::MTU_EXCEEDED, loss);
    finding.confidence = Confidence::Likely;
    if received == 0 {
        finding.summary = format!("{name}{mtu} refused to send {frames} too long for its network.");
        finding.remedy(format!("Lower the MTU of {name} to that of its network."), None);
        return;
    }
    finding.path = view.lost_entering(loss.spot);
    finding.summary = format!(
        "{name}{mtu} refused {frames} as too long: most likely a sender on this network has a larger MTU."
    );
    raise_mtu(view, loss.spot, None, finding);
}

fn too_short(view: &View, ledger: &mut Ledger, loss: &Loss) {
    ledger.debit(loss.spot, Link("rx_errors"), loss.packets);
    let finding = ledger.remark(Cause::PHYSICAL_LINK_ERRORS, Confidence::Likely, loss.spot);
    finding.severity = Severity::Harmless;
    finding.packets = Some(loss.packets);
    finding.evidence = loss.evidence();
    finding.summary = format!(
        "{} counted {} under 64 bytes and otherwise intact. Virtual senders do not pad short \
         frames, and emulated NICs count and deliver them.",
        view.the_device(loss.spot),
        count(loss.packets, "frame"),
    );
}

fn either<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, loss: Loss<'a>) {
    let Some(device) = view.device(loss.spot) else { return };
    let packets = loss.packets.saturating_sub(told_apart(device));
    let tells_both =
        [Meaning::Oversize, Meaning::Undersize].iter().all(|&kind| drivers::lists(device, kind));
    if packets == 0 || tells_both {
        return;
    }
    ledger.debit(loss.spot, Link("rx_errors"), packets);
    ledger.debit(loss.spot, Link("rx_dropped"), packets);
    let finding = ledger.book(Cause::UNEXPLAINED_DROP, &Loss { packets, ..loss.emptied() });
    finding.confidence = Confidence::Possible;
    finding.summary = format!(
        "{} counted {} of a wrong length. It can mean a sender with a larger MTU, or short frames \
         (harmless); this counter does not say which.",
        view.the_device(loss.spot),
        count(packets, "frame"),
    );
    nic::read_driver_counters(view, loss.spot, finding, "Most drivers count long and short apart.");
}
