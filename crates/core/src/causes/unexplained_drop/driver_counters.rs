//! The part of `unexplained-drop` that drivers count: their own counters that no rule reads.

use std::cmp::Reverse;

use crate::causes::prelude::*;
use crate::causes::shared::nic;
use crate::tables::drivers::{self, Meaning, Moved};

const LOOK_IT_UP: &str = "Read it twice to see whether it increases with the trouble, and look its name up in the driver's documentation.";

pub fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, spot: Spot) {
    let Some(device) = view.device(spot) else { return };
    let listed = drivers::moved(device, &[Meaning::OtherDrop]);
    let [drops, errors] =
        [drivers::DROP_WORDS, drivers::ERROR_WORDS].map(|words| drivers::unknown(device, words));
    if [&listed, &drops, &errors].iter().all(|counters| counters.is_empty()) {
        return;
    }
    // Drivers count in their sums what has been explained on this device already.
    let explained =
        found_at(ledger, spot).saturating_add(nic::received(device, &[Meaning::LengthField]));
    for (is_transmit, links) in [
        (false, [Link("rx_dropped"), Link("rx_errors")]),
        (true, [Link("tx_dropped"), Link("tx_errors")]),
    ] {
        let [mut counters, drops, errors] = [&listed, &drops, &errors].map(|counters| {
            counters
                .iter()
                .filter(|(it, _)| it.is_transmit() == is_transmit)
                .cloned()
                .collect::<Moved>()
        });
        // Those without a row may overlap with any other, so only the largest is believed.
        let largest = |counters: &Moved| counters.first().map_or(0, |(_, change)| change.value());
        let packets = drivers::sum(&counters).max(largest(&drops));
        let left = packets.saturating_sub(explained.max(ledger.debited(spot, links[0])));
        if left > 0 {
            counters.extend(drops);
            counters.sort_by_key(|(_, change)| Reverse(change.value()));
            counters.truncate(4);
            for link in links {
                ledger.debit(spot, link, left);
            }
            report_drops(view, ledger, &Loss::counted(spot, left, counters));
        } else if largest(&errors) > explained.max(packets)
            && links.iter().all(|&link| ledger.balance(spot, link) == 0)
        {
            report_errors(view, ledger, &Loss::counted(spot, 0, errors[..1].to_vec()));
        }
    }
}

fn found_at(ledger: &Ledger, spot: Spot) -> u64 {
    let here = ledger.findings().iter().filter(|finding| finding.facts.spot == Some(spot));
    here.filter_map(|finding| finding.packets).fold(0, u64::saturating_add)
}

fn report_drops<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, loss: &Loss<'a>) {
    let finding = ledger.book(Cause::UNEXPLAINED_DROP, loss);
    finding.confidence = Confidence::Possible;
    finding.summary = format!(
        "By {}, the driver dropped {}, for a reason that no rule knows.",
        list(&finding.facts.counters, 2),
        count(loss.packets, "packet")
    );
    nic::read_driver_counters(view, loss.spot, finding, LOOK_IT_UP);
}

/// Many errors are of no packet, or of one that is passed on. Real loss moves the link's counters too.
fn report_errors(view: &View, ledger: &mut Ledger, loss: &Loss) {
    let finding = ledger.remark(Cause::UNEXPLAINED_DROP, Confidence::Possible, loss.spot);
    finding.severity = Severity::Risk;
    finding.evidence = loss.evidence();
    finding.summary = format!(
        "{} counts errors of a kind that no rule knows. Nothing here shows that a packet was lost to them.",
        loss.counters[0].0
    );
    nic::read_driver_counters(view, loss.spot, finding, LOOK_IT_UP);
}
