//! What the rules about NICs share.

use super::prelude::*;
use crate::tables::drivers::{self, Meaning};

/// Words that suggest a lack of buffers in a counter that no table knows.
pub const BUFFER_WORDS: &[&str] = &[
    "missed",
    "nobuf",
    "no_buf",
    "no_pbuf",
    "nodesc",
    "no_desc",
    "no_frags",
    "fifo",
    "overflow",
    "overrun",
    "out_of_buf",
];
const DROP_WORDS: &[&str] = &["drop", "discard", "crc", "fcs", "_err", " err"];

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

/// Whether the rules could take this counter of some driver for lost packets.
pub fn may_count_loss(name: &str) -> bool {
    let lower = name.to_lowercase();
    BUFFER_WORDS.iter().chain(DROP_WORDS).any(|word| lower.contains(word))
        || drivers::is_listed_as_loss(name)
}

/// Virtual devices use the same counters for bad tunnel headers, and bonds repeat their ports'.
pub fn is_hardware(view: &View, spot: Spot) -> bool {
    view.device(spot).is_some_and(|device| device.facts.kind.is_none())
}

/// The way of a packet that was lost before the kernel had it.
pub fn path(view: &View, spot: Spot, stage: &str) -> Vec<Stage> {
    [Stage::losing(stage)].into_iter().chain(view.device_name(spot).map(Stage::passed)).collect()
}

/// A driver's drop counters that no rule reads, largest first.
pub fn unread_drops<'a>(view: &'a View<'a>, spot: Spot) -> drivers::Moved<'a> {
    let Some(device) = view.device(spot).filter(|_| is_hardware(view, spot)) else {
        return Vec::new();
    };
    let mut counters = drivers::unknown(device, DROP_WORDS);
    // A bad checksum is passed on for the kernel to judge.
    counters.retain(|(name, _)| {
        ![BUFFER_WORDS, &["csum", "checksum", "chksum"]]
            .concat()
            .iter()
            .any(|word| name.contains(word))
    });
    counters.extend(drivers::moved(device, &[Meaning::OtherDrop]));
    counters.sort_by_key(|(_, change)| std::cmp::Reverse(change.value()));
    counters
}

/// Tells the reader which alarming counters may be left alone.
pub fn note_false_alarms(view: &View, ledger: &mut Ledger) {
    let labels: Vec<String> = losses(view, &[Meaning::NoLoss])
        .flat_map(|loss| loss.counters)
        .map(|(label, _)| label)
        .collect();
    if !labels.is_empty() && !view.is_live() {
        ledger.note(format!("These sound bad but count no lost packet: {}.", list(labels, 4)));
    }
}
