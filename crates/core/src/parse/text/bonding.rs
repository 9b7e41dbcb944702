//! `/proc/net/bonding/BOND`.

use super::words::{only_if, starts_with_any};
use super::{Row, TextReader};
use crate::model::{DeviceRef, Lacp};

/// Only this file has these, so an excerpt may begin with any of them.
const FIRST_LINES: &[&str] = &[
    "Ethernet Channel Bonding",
    "Bonding Mode:",
    "Primary Slave:",
    "Currently Active Slave:",
    "802.3ad info",
    "Active Aggregator Info:",
    "Slave Interface:",
];
#[rustfmt::skip]
const OTHER_LINES: &[&str] = &[
    "Transmit Hash Policy:", "MII ", "Up Delay", "Down Delay", "Peer Notification", "ARP ", "NS IPv6", "LACP ",
    "Min links:", "Aggregator ", "System ", "Number of ports:", "Actor ", "Partner ", "Speed:", "Duplex:",
    "Link Failure Count:", "Permanent HW addr:", "Slave queue ID:", "details ", "system ", "port key:",
    "port priority:", "port number:", "port state:", "oper key:",
];
const COLLECTING: u8 = 0x10;

#[derive(Default)]
pub struct State {
    has_begun: bool,
    is_lacp: bool,
    active_port: Option<String>,
    active_aggregator: Option<String>,
    port: Option<usize>,
    in_actor_details: bool,
}

pub fn read(reader: &mut TextReader, row: &Row) -> Option<()> {
    let state = &mut reader.state.bonding;
    let has_no_aggregator = row.text.ends_with("has no active aggregator");
    only_if(
        starts_with_any(row.text, FIRST_LINES)
            || state.has_begun && (has_no_aggregator || starts_with_any(row.text, OTHER_LINES)),
    )?;
    let (name, value) = row.text.split_once(':').unwrap_or((row.text, ""));
    let value = value.trim();
    match name {
        "Bonding Mode" => *state = State { is_lacp: value.contains("802.3ad"), ..State::default() },
        "802.3ad info" | "Active Aggregator Info" => (state.is_lacp, state.port) = (true, None),
        "Currently Active Slave" => state.active_port = Some(value.to_owned()),
        "Aggregator ID" if state.port.is_none() => state.active_aggregator = Some(value.to_owned()),
        _ if has_no_aggregator => state.active_aggregator = Some(String::new()),
        _ if name.starts_with("details") => state.in_actor_details = name.contains("actor"),
        "Slave Interface" => begin_port(reader, value),
        _ => drop(port_fact(reader, name, value)),
    }
    reader.state.bonding.has_begun = true;
    Some(())
}

fn begin_port(reader: &mut TextReader, name: &str) {
    let (state, index) = (&mut reader.state.bonding, reader.facts.device_index(name));
    state.port = Some(index);
    let port = reader.facts.device(index);
    let is_backup = state.active_port.as_ref().map(|active| active != name);
    port.bond_backup = is_backup.or(port.bond_backup).or(Some(false));
    port.lacp = port.lacp.or(state.is_lacp.then_some(Lacp::Unknown));
    let bond = port.master.get_or_insert_with(DeviceRef::default);
    bond.name = bond.name.take().or(reader.command.device.clone());
}

fn port_fact(reader: &mut TextReader, name: &str, value: &str) -> Option<()> {
    let state = &reader.state.bonding;
    let port = reader.facts.device(state.port?);
    match name {
        "MII Status" => port.carrier = Some(value == "up"),
        "Aggregator ID" => {
            port.lacp.get_or_insert(Lacp::Unknown);
            port.bond_backup = Some(state.active_aggregator.as_ref()? != value);
        }
        "Partner Churn State" if value == "churned" => port.lacp = Some(Lacp::Unanswered),
        "port state" if state.in_actor_details => {
            let actor: u8 = value.parse().ok()?;
            port.lacp = Some(Lacp::of_actor_state(actor));
            // Without any partner, the bond uses one port whatever its state.
            if port.lacp == Some(Lacp::Answered) && actor & COLLECTING == 0 {
                port.bond_backup = Some(true);
            }
        }
        _ => {}
    }
    Some(())
}
