//! `ethtool` alone and with `-S`, `-g`, `-l`, `-k` and `-i`; and any other `name: number` line.

use std::collections::HashMap;

use super::facts::{Format, Owner};
use super::words::{integer, only_if};
use super::{Row, TextReader};
use crate::tables::drivers;

/// `ethtool -k` prints some features under older names than the kernel's.
const FEATURE_NAMES: &[(&str, &str)] = &[
    ("generic-receive-offload", "rx-gro"),
    ("generic-segmentation-offload", "tx-generic-segmentation"),
    ("large-receive-offload", "rx-lro"),
    ("rx-checksumming", "rx-checksum"),
];
const DRIVER_INFO: &[&str] = &["version", "firmware-version", "expansion-rom-version", "bus-info"];

#[derive(Default)]
pub struct State {
    block: Block,
    in_maximums: bool,
    /// vmxnet3 prints the same names under a heading for each queue.
    queue: Option<String>,
    /// How often each name has come in this listing.
    seen: HashMap<String, usize>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Block {
    #[default]
    None,
    Statistics,
    Rings,
    Channels,
    /// Settings that tell nothing of loss.
    Other,
}

pub fn read(reader: &mut TextReader, row: &Row) -> Option<()> {
    if heading(reader, row).is_some() {
        return Some(());
    }
    let block = reader.state.ethtool.block;
    let Some((name, value)) =
        row.text.rsplit_once(": ").or(row.text.rsplit_once(':')).or(row.text.rsplit_once('='))
    else {
        return only_if(block == Block::Other && row.text.contains("base"));
    };
    let (name, value) = (name.trim(), value.split_whitespace().next().unwrap_or(""));
    match (name, value) {
        ("driver", driver) if row.words.len() == 2 => {
            reader.device_facts().driver = Some(driver.to_owned())
        }
        _ if name.starts_with("supports-") || DRIVER_INFO.contains(&name) => {}
        (_, "on" | "off") if name.contains('-') || name == "highdma" || name == "loopback" => {
            let name =
                FEATURE_NAMES.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new);
            reader.device_facts().offloads.insert(name.to_owned().into(), value == "on");
        }
        _ if matches!(block, Block::Rings | Block::Channels)
            && name.starts_with(char::is_uppercase) =>
        {
            size(reader, name, value.parse().ok())
        }
        _ if block == Block::Other && !name.contains('_') => {}
        _ => counter(reader, name, integer(value)?)?,
    }
    Some(())
}

fn heading(reader: &mut TextReader, row: &Row) -> Option<()> {
    let state = &mut reader.state.ethtool;
    let (block, device) = match row.words[..] {
        ["NIC" | "PHY", "statistics:"] | ["no", "stats", "available"] => (Block::Statistics, None),
        ["Ring", "parameters", "for", device] => (Block::Rings, Some(device)),
        ["Channel", "parameters", "for", device] => (Block::Channels, Some(device)),
        ["Features", "for", device] | ["Offload", "parameters", "for", device] => {
            (Block::None, Some(device))
        }
        ["Settings", "for", device]
        | ["Pause" | "Coalesce" | "FEC", "parameters", "for", device] => {
            (Block::Other, Some(device))
        }
        ["Pre-set", "maximums:"] | ["Current", "hardware", "settings:"] => {
            state.in_maximums = row.words[0] == "Pre-set";
            if state.block != Block::Channels {
                state.block = if reader.command.has_option("ethtool", 'l') {
                    Block::Channels
                } else {
                    Block::Rings
                };
            }
            return Some(());
        }
        [direction @ ("Rx" | "Tx"), "Queue#:", queue] => {
            state.queue = Some(format!("[{direction} {queue}]: "));
            return Some(());
        }
        _ => return None,
    };
    *state = State { block, ..State::default() };
    match device {
        Some(device) => drop(reader.select_device(device.trim_end_matches(':'))),
        // A listing of all devices may have come before; its last is not the one meant.
        None if reader.command.device.is_some() || reader.facts.namespace().devices.len() > 2 => {
            reader.state.device = None
        }
        None => {}
    }
    Some(())
}

fn size(reader: &mut TextReader, name: &str, value: Option<u32>) {
    let (block, in_maximums) = (reader.state.ethtool.block, reader.state.ethtool.in_maximums);
    let device = reader.device_facts();
    let (rings, channels) = (&mut device.rings, &mut device.channels);
    *match (block, name, in_maximums) {
        (Block::Rings, "RX", true) => &mut rings.get_or_insert_default().rx_max,
        (Block::Rings, "RX", false) => &mut rings.get_or_insert_default().rx,
        (Block::Rings, "TX", true) => &mut rings.get_or_insert_default().tx_max,
        (Block::Rings, "TX", false) => &mut rings.get_or_insert_default().tx,
        (Block::Channels, "Combined", true) => &mut channels.get_or_insert_default().combined_max,
        (Block::Channels, "Combined", false) => &mut channels.get_or_insert_default().combined,
        _ => return,
    } = value;
}

fn counter(reader: &mut TextReader, name: &str, value: u64) -> Option<()> {
    let state = &mut reader.state.ethtool;
    let is_listed = state.block == Block::Statistics
        || state.seen.len() >= 5
        || state.queue.is_some()
        || reader.command.has_option("ethtool", 'S');
    let bare = name.rsplit_once(": ").map_or(name, |(_, bare)| bare);
    let looks_like_one = bare.contains(['_', '.'])
        && !bare.contains([' ', '/'])
        && bare.starts_with(char::is_alphabetic);
    only_if(
        name.len() < 64
            && (is_listed && name.split(' ').count() <= 6
                || looks_like_one
                || drivers::is_known(name)),
    )?;
    let name = format!("{}{name}", state.queue.as_deref().unwrap_or(""));
    let is_whole_listing = state.block == Block::Statistics && state.seen.len() > 10;
    let seen = state.seen.entry(name.clone()).or_default();
    *seen += 1;
    let name = match *seen {
        // Where grep cut the headings out, a vmxnet3 name comes once for each queue.
        nth if state.queue.is_none() && drivers::is_repeated_for_each_queue(&name) => {
            format!("[{nth}]: {name}")
        }
        // Some drivers print a name twice in one listing.
        2.. if is_whole_listing => return Some(()),
        _ => name,
    };
    let device = reader.current_device();
    reader.count(Format::Detailed, Owner::Driver(device), &name, value);
    Some(())
}
