//! `ifconfig`, in the layout of net-tools 2 and in the older one that BusyBox keeps, and `netstat -i`.

use dropsleuth_core::model::{Device, DeviceRef};

use crate::text::block::{Block, Row};
use crate::text::facts::Format;
use crate::text::words::{after, integer, only_if, starts_with_any, value_of};

/// ifconfig's words for a counter, and netlink's. It folds several of the latter into each.
const COUNTERS: &[(&str, &str)] = &[
    ("packets", "packets"),
    ("errors", "errors"),
    ("dropped", "dropped"),
    ("overruns", "fifo_errors"),
    ("frame", "frame_column"),
    ("carrier", "carrier_errors"),
];
const OTHER_LINES: &[&str] = &[
    "inet ",
    "inet6 ",
    "ether ",
    "loop ",
    "unspec ",
    "infiniband ",
    "device interrupt",
    "device memory",
    "Interrupt:",
    "Memory:",
    "Base address:",
    "collisions:",
    "RX bytes:",
    "Kernel Interface table",
];

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    match row.words[..] {
        [name, flags, ..] if flags.starts_with("flags=") => {
            let device = block.select_device(name.strip_suffix(':')?);
            set_flags(device, &flags.split(['<', ',', '>']).collect::<Vec<_>>());
        }
        [name, "Link", encapsulation, ..] if encapsulation.starts_with("encap:") => {
            block.select_device(name);
        }
        [direction @ ("RX" | "TX"), first, ..] if !first.starts_with("bytes:") => {
            return counters(block, row, direction);
        }
        _ if value_of(&row.words, "MTU:").is_some()
            && value_of(&row.words, "Metric:").is_some() =>
        {
            set_flags(block.device_facts(), &row.words);
        }
        _ => only_if(starts_with_any(row.text, OTHER_LINES))?,
    }
    // Excerpts that people blanked out show zeros here.
    let setting = |new, old| {
        after(&row.words, new)
            .or(value_of(&row.words, old))?
            .parse()
            .ok()
            .filter(|&value| value > 0)
    };
    let (mtu, txqueuelen) = (setting("mtu", "MTU:"), setting("txqueuelen", "txqueuelen:"));
    if mtu.or(txqueuelen).is_some() {
        let device = block.device_facts();
        (device.mtu, device.txqueuelen) = (mtu.or(device.mtu), txqueuelen.or(device.txqueuelen));
    }
    Some(())
}

fn set_flags(device: &mut Device, flags: &[&str]) {
    device.up = Some(flags.contains(&"UP"));
    device.carrier = Some(flags.contains(&"RUNNING"));
    set_bond_role(device, flags.contains(&"MASTER"), flags.contains(&"SLAVE"));
}

pub fn set_bond_role(device: &mut Device, is_bond: bool, is_port: bool) {
    if is_bond {
        device.kind.get_or_insert_with(|| "bond".to_owned());
    }
    if is_port {
        device.master.get_or_insert_with(DeviceRef::default);
        device.bond_backup.get_or_insert(false);
    }
}

fn counters(block: &mut Block, row: &Row, direction: &str) -> Option<()> {
    let words: Vec<&str> = row.words[1..]
        .iter()
        .flat_map(|word| word.split(':'))
        .filter(|word| !word.is_empty())
        .collect();
    let found: Vec<_> = COUNTERS
        .iter()
        .filter_map(|(word, name)| Some((name, integer(after(&words, word)?)?)))
        .collect();
    only_if(!found.is_empty() && words.get(1).is_some_and(|word| integer(word).is_some()))?;
    for (name, value) in found {
        block.count_link(Format::Ifconfig, &format!("{}_{name}", direction.to_lowercase()), value);
    }
    Some(())
}

/// A row of `netstat -i`, which ends in eight counters and the flags.
pub fn read_table(block: &mut Block, row: &Row) -> Option<()> {
    const COLUMNS: [&str; 8] = [
        "rx_packets",
        "rx_errors",
        "rx_dropped",
        "rx_fifo_errors",
        "tx_packets",
        "tx_errors",
        "tx_dropped",
        "tx_fifo_errors",
    ];
    let [name, numbers @ .., flags] = &row.words[..] else { return None };
    if *name == "Iface" {
        return only_if(row.words.contains(&"RX-OK"));
    }
    only_if(
        matches!(numbers.len(), 9 | 10) && flags.chars().all(|flag| "ABDLMNOPRUmsd".contains(flag)),
    )?;
    let numbers: Vec<u64> = numbers.iter().map(|word| integer(word)).collect::<Option<_>>()?;
    let device = block.select_device(name);
    device.mtu = numbers[0].try_into().ok();
    device.carrier = Some(flags.contains('R'));
    set_bond_role(device, flags.contains('m'), flags.contains('s'));
    for (name, value) in COLUMNS.iter().zip(&numbers[numbers.len() - COLUMNS.len()..]) {
        block.count_link(Format::Netstat, name, *value);
    }
    block.device = None;
    Some(())
}
