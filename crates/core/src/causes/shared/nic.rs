//! What the rules about NICs share.

use std::collections::BTreeSet;

use crate::causes::prelude::*;
use crate::tables::drivers::{self, Meaning};
use crate::view::DeviceView;

/// For each device, what its counters of these meanings add up to.
pub fn losses<'a>(
    view: &'a View<'a>,
    meanings: &'static [Meaning],
) -> impl Iterator<Item = Loss<'a>> {
    view.devices().filter_map(move |(spot, device)| {
        let counters = drivers::moved(device, meanings);
        (!counters.is_empty()).then(|| Loss::counted(spot, drivers::sum(&counters), counters))
    })
}

/// Virtual devices use the same counters for bad tunnel headers, and bonds repeat their ports'.
pub fn is_hardware(view: &View, spot: Spot) -> bool {
    view.device(spot).is_some_and(|device| device.facts.kind.is_none())
}

/// The way of a packet that was lost before the kernel had it.
pub fn path(view: &View, spot: Spot, stage: &str) -> Vec<Stage> {
    [Stage::losing(stage)].into_iter().chain(view.device_name(spot).map(Stage::passed)).collect()
}

/// Explains the link statistics that repeat harmless counters, and says which may be left alone.
pub fn clear_false_alarms(view: &View, ledger: &mut Ledger) {
    let mut labels = BTreeSet::new();
    for (meaning, repeated_in) in [
        (&[Meaning::NoLoss], None),
        (&[Meaning::LengthField], Some(Link("rx_errors"))),
        (&[Meaning::Filtered], Some(Link("rx_dropped"))),
    ] {
        for loss in losses(view, meaning) {
            if let Some(counter) = repeated_in {
                ledger.debit(loss.spot, counter, loss.packets);
            }
            labels.extend(loss.counters.into_iter().map(|(counter, _)| counter.to_string()));
        }
    }
    if !labels.is_empty() && !view.is_live() {
        ledger.note(format!("These sound bad but count no lost packet: {}.", list(labels, 4)));
    }
}

/// What a device's counters of these meanings add up to, on the receiving side.
pub fn received(device: &DeviceView, meanings: &[Meaning]) -> u64 {
    let mut counters = drivers::moved(device, meanings);
    counters.retain(|(counter, _)| !counter.is_transmit());
    drivers::sum(&counters)
}

pub fn read_driver_counters(view: &View, spot: Spot, finding: &mut Finding, why: &str) {
    finding.next_step(why, view.command(spot, command!("ethtool -S {}", view.device_word(spot))));
}
