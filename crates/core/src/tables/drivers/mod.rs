//! What the counters of NICs mean.

mod rows;

use std::collections::BTreeMap;

use self::rows::{DRIVERS, GENERIC};
use crate::view::{Change, Changes, DeviceView};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    /// The host had posted no receive buffer.
    RingOverflow,
    /// The NIC's own memory filled, because it could not pass frames on to the host in time.
    PortOverflow,
    DamagedFrame,
    /// Longer than the port accepts.
    Oversize,
    /// The cloud queued or dropped the packet.
    Allowance,
    CorrectedBits,
    XdpDrop,
    /// A real drop, whose cause has no rule.
    OtherDrop,
    /// It sounds bad, but the packet was delayed, passed on, or not for this host.
    NoLoss,
}

/// A counter's label for evidence, and its change.
pub type Moved<'a> = Vec<(String, Change<'a>)>;
type Rows = Vec<(Meaning, &'static [&'static str])>;

/// The link statistics that sum up others, under the names that drivers repeat them by.
const SUMS: &[&str] = &["rx_dropped", "tx_dropped", "rx_errors", "tx_errors"];

/// The device's driver, as it was named or as its counters give it away.
pub fn driver_of<'d>(device: &'d DeviceView) -> Option<&'d str> {
    device.facts.driver.as_deref().or_else(|| {
        let names: Vec<String> =
            device.driver_stats.iter().map(|(name, _)| without_queue(name)).collect();
        let driver = DRIVERS
            .iter()
            .find(|driver| driver.marks.iter().any(|mark| names.iter().any(|name| name == mark)));
        driver.map(|driver| driver.name)
    })
}

/// The rows of its driver. For an excerpt that could be of several, the first row of each name.
fn rows_of(device: &DeviceView) -> Rows {
    if let Some(name) = driver_of(device) {
        return DRIVERS
            .iter()
            .filter(|driver| driver.name == name)
            .flat_map(|driver| driver.rows)
            .copied()
            .collect();
    }
    let is_generic =
        |name: &&str| SUMS.contains(name) || GENERIC.iter().any(|(_, names)| names.contains(name));
    let mut rows = Rows::new();
    for &(meaning, names) in DRIVERS.iter().flat_map(|driver| driver.rows) {
        let is_taken = |name: &&str| rows.iter().any(|(_, taken)| taken.contains(name));
        if !names.iter().any(|name| is_generic(name) || is_taken(name)) {
            rows.push((meaning, names));
        }
    }
    rows
}

/// The counters that moved, by name without queue numbers. The queues' sum and the driver's own total
/// are two readings of one thing, so the larger stands.
fn totals<'a>(changes: &Changes<'a>) -> BTreeMap<String, Change<'a>> {
    let mut of_queues: BTreeMap<String, Change> = BTreeMap::new();
    let mut totals = BTreeMap::new();
    for (name, change) in changes.iter().filter(|(_, change)| change.value() > 0) {
        match without_queue(name) {
            plain if plain == name => drop(totals.insert(plain, change)),
            plain => of_queues.extend(
                Change::sum(of_queues.get(&plain).copied().into_iter().chain([change]))
                    .map(|sum| (plain, sum)),
            ),
        }
    }
    for (name, sum) in of_queues {
        let total = totals.entry(name).or_insert(sum);
        *total = std::cmp::max_by_key(sum, *total, Change::value);
    }
    totals
}

fn labelled<'a>(device: &DeviceView, name: &str, change: Change<'a>) -> (String, Change<'a>) {
    (format!("{} {name}", device.facts.name).trim_start().to_owned(), change)
}

pub fn sum(moved: &Moved) -> u64 {
    moved.iter().map(|(_, change)| change.value()).fold(0, u64::saturating_add)
}

/// The counters of a device that have one of these meanings and moved. They add up.
pub fn moved<'a>(device: &DeviceView<'a>, meanings: &[Meaning]) -> Moved<'a> {
    let own = totals(&device.driver_stats);
    let largest_of_each =
        |rows: &[(Meaning, &[&str])], find: &dyn Fn(&str) -> Option<Change<'a>>| -> Moved<'a> {
            let largest = |names: &[&str]| {
                names
                    .iter()
                    .rev()
                    .filter_map(|name| Some(labelled(device, name, find(name)?)))
                    .max_by_key(|(_, change)| change.value())
            };
            rows.iter()
                .filter(|(meaning, _)| meanings.contains(meaning))
                .filter_map(|(_, names)| largest(names))
                .collect()
        };
    let generic = largest_of_each(GENERIC, &|name| {
        let readings =
            [own.get(name).copied(), device.stats.moved(name), device.queue_stats.moved(name)];
        readings.into_iter().flatten().max_by_key(Change::value)
    });
    let specific = if own.is_empty() {
        Vec::new()
    } else {
        largest_of_each(&rows_of(device), &|name| own.get(name).copied())
    };
    if sum(&specific) >= sum(&generic) { specific } else { generic }
}

/// The counters that moved, are in no row, and have one of these words in their names.
pub fn unknown<'a>(device: &DeviceView<'a>, words: &[&str]) -> Moved<'a> {
    let own = totals(&device.driver_stats);
    let rows = if own.is_empty() { Rows::new() } else { rows_of(device) };
    let is_listed = |name: &str| rows.iter().chain(GENERIC).any(|(_, names)| names.contains(&name));
    let is_repeat = |name: &str| SUMS.contains(&name) && device.stats.get(name).is_some();
    let sounds_so =
        |name: &str| words.iter().any(|word| name.contains(word)) && !name.contains("byte");
    let strange = own.into_iter().filter(|(name, _)| {
        !is_listed(name) && !is_repeat(name) && sounds_so(&name.to_lowercase())
    });
    let mut moved: Moved = strange.map(|(name, change)| labelled(device, &name, change)).collect();
    moved.sort_by_key(|(_, change)| std::cmp::Reverse(change.value()));
    moved
}

/// Whether some driver has a counter of this name.
pub fn is_known(name: &str) -> bool {
    name.len() > 4
        && DRIVERS.iter().flat_map(|driver| driver.rows).any(|(_, names)| names.contains(&name))
}

/// Whether a counter of this name, with or without a queue number, is loss on some driver.
pub fn is_listed_as_loss(name: &str) -> bool {
    let plain = without_queue(name);
    let mut rows = DRIVERS.iter().flat_map(|driver| driver.rows).chain(GENERIC);
    rows.any(|(meaning, names)| {
        !matches!(meaning, Meaning::NoLoss | Meaning::CorrectedBits) && names.contains(&&*plain)
    })
}

/// vmxnet3 gives every queue's counters the same names, which are the only ones with blanks.
pub fn is_repeated_for_each_queue(name: &str) -> bool {
    name.contains(' ') && is_known(name)
}

/// `[3]: rx_discards`, `rx3_xdp_drop`, `rx-3.drops`, `rx_queue_3_drops` and `rx_drops[3]` without the 3.
fn without_queue(name: &str) -> String {
    let name = name.rsplit_once(": ").map_or(name, |(_, rest)| rest);
    let name =
        name.rsplit_once('[').filter(|_| name.ends_with(']')).map_or(name, |(start, _)| start);
    let name = if name.starts_with("rx-") || name.starts_with("tx-") {
        name.replace(['-', '.'], "_")
    } else {
        name.to_owned()
    };
    let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
    let has_number = name.bytes().any(|byte| byte.is_ascii_digit()) || name.ends_with("_cnt");
    let words = name.split('_').filter(|word| !(is_number(word) || has_number && *word == "queue"));
    let unnumbered = words.map(|word| {
        let stem = word.trim_end_matches(|c: char| c.is_ascii_digit());
        if ["rx", "tx", "prio", "cos"].contains(&stem) { stem } else { word }
    });
    unnumbered.collect::<Vec<_>>().join("_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queue_numbers_come_off_in_every_spelling() {
        for (name, plain) in [
            ("[12]: rx_discards", "rx_discards"),
            ("rx3_xdp_drop", "rx_xdp_drop"),
            ("rx-3.drops", "rx_drops"),
            ("queue_3_rx_bad_csum", "rx_bad_csum"),
            ("rx_queue_drop_cnt[3]", "rx_drop_cnt"),
            ("rx_prio3_discards", "rx_prio_discards"),
            ("tx_queue_dropped", "tx_queue_dropped"),
            ("rx_l4_csum_errors", "rx_l4_csum_errors"),
        ] {
            assert_eq!(without_queue(name), plain);
        }
    }
}
