//! The part of `mtu-exceeded` that NICs count: frames that they refused for their length.

use super::nic;
use super::prelude::*;
use crate::tables::drivers::Meaning;

pub fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in
        nic::losses(view, &[Meaning::Oversize]).filter(|loss| nic::is_hardware(view, loss.spot))
    {
        ledger.debit(loss.spot, Link("rx_errors"), loss.packets);
        ledger.debit(loss.spot, Link("rx_dropped"), loss.packets);
        let finding = ledger.book(Cause::MtuExceeded, &loss);
        finding.confidence = Confidence::Likely;
        finding.path = view.lost_entering(loss.spot);
        finding.summary = format!(
            "{} refused {} for their length: most likely a sender on this network has a larger MTU.",
            view.the_device(loss.spot),
            count(loss.packets, "frame"),
        );
        finding.remedy("Raise its MTU if its network allows it, or lower the sender's.", None);
    }
}
