//! What the counters of NICs mean.

use std::collections::BTreeMap;

use crate::view::{Change, DeviceView};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    /// The host had posted no receive buffer, or did not take the frame in time.
    RingOverflow,
    DamagedFrame,
    /// The cloud queued or dropped the packet.
    Allowance,
    CorrectedBits,
    XdpDrop,
}

/// One kind of event, and the names under which it is counted. The names overlap; rows add up.
struct Row(Meaning, &'static [&'static str]);

const ROWS: &[Row] = &[
    Row(
        Meaning::RingOverflow,
        &[
            "rx_missed_errors",
            "rx_fifo_errors",
            "rx_over_errors",
            "rx_hw_drop_overruns",
            "rx_out_of_buffer",
            "rx_discards",
            "rx_no_dma_resources",
            "pkts rx OOB",
        ],
    ),
    Row(
        Meaning::DamagedFrame,
        &["rx_crc_errors", "rx_crc_errors_phy", "rx_fcs_errors", "rx_frame_errors"],
    ),
    Row(Meaning::DamagedFrame, &["rx_length_errors"]),
    Row(Meaning::DamagedFrame, &["tx_carrier_errors"]),
    Row(Meaning::Allowance, &["bw_in_allowance_exceeded"]),
    Row(Meaning::Allowance, &["bw_out_allowance_exceeded"]),
    Row(Meaning::Allowance, &["pps_allowance_exceeded"]),
    Row(Meaning::Allowance, &["conntrack_allowance_exceeded"]),
    Row(Meaning::Allowance, &["linklocal_allowance_exceeded"]),
    Row(Meaning::CorrectedBits, &["rx_corrected_bits_phy"]),
    Row(Meaning::XdpDrop, &["rx_xdp_drop", "rx_xdp_drops", "xdp_drop"]),
];

/// The counters of a device that have this meaning and moved: the largest of each row, by name.
pub fn moved<'a>(device: &DeviceView<'a>, meaning: Meaning) -> Vec<(String, Change<'a>)> {
    let mut counters: BTreeMap<(String, usize), Change> = BTreeMap::new();
    for (source, changes) in
        [&device.stats, &device.driver_stats, &device.queue_stats].into_iter().enumerate()
    {
        for (name, change) in changes.iter().filter(|(_, change)| change.value() > 0) {
            let plain = without_queue(name);
            // The sum over the queues is one more reading of the total, never an addition to it.
            let reading = source * 2 + usize::from(plain != name);
            let sum = counters.get(&(plain.clone(), reading)).copied().into_iter().chain([change]);
            counters.extend(Change::sum(sum).map(|sum| ((plain, reading), sum)));
        }
    }
    let largest = |Row(_, names): &Row| {
        let readings = counters.iter().filter(|((name, _), _)| names.contains(&name.as_str()));
        let ((name, _), change) = readings.max_by_key(|(_, change)| change.value())?;
        Some((format!("{} {name}", device.facts.name).trim_start().to_owned(), *change))
    };
    ROWS.iter().filter(|row| row.0 == meaning).filter_map(largest).collect()
}

/// `[3]: rx_discards`, `rx3_xdp_drop` and `rx_queue_3_xdp_drops` without their queue numbers.
fn without_queue(name: &str) -> String {
    let name = name.rsplit_once("]: ").map_or(name, |(_, rest)| rest);
    let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
    let words = name.split('_').filter(|word| *word != "queue" && !is_number(word));
    let unnumbered = words.map(|word| match word.split_at_checked(2) {
        Some((direction @ ("rx" | "tx"), number)) if is_number(number) => direction,
        _ => word,
    });
    unnumbered.collect::<Vec<_>>().join("_")
}
