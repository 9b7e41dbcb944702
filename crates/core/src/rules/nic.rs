//! What the rules about NICs share.

use super::prelude::*;
use crate::tables::drivers::{self, Meaning};

/// For each device, what its counters of this meaning add up to.
pub fn losses<'a>(view: &'a View<'a>, meaning: Meaning) -> impl Iterator<Item = Loss<'a>> {
    view.devices().filter_map(move |(spot, device)| {
        let counters = drivers::moved(device, meaning);
        let packets =
            counters.iter().map(|(_, change)| change.value()).reduce(u64::saturating_add)?;
        Some(Loss::counted(spot, packets, counters))
    })
}

pub fn is_hardware(view: &View, spot: Spot) -> bool {
    view.device(spot).is_some_and(|device| device.facts.kind.is_none())
}

/// The way of a packet that was lost before the kernel had it.
pub fn path(view: &View, spot: Spot, stage: &str) -> Vec<Stage> {
    [Stage::losing(stage)].into_iter().chain(view.device_name(spot).map(Stage::passed)).collect()
}
