//! `tc -s qdisc`.

use super::facts::{Format, Owner};
use super::words::{after, integer, only_if, scaled, starts_with_any};
use super::{Row, TextReader};
use crate::model::Qdisc;

const OWN_COUNTERS: &[&str] =
    &["flows_plimit", "drop_overlimit", "drop_overmemory", "horizon_drops"];
const OTHER_LINES: &[&str] = &[
    "backlog ",
    "rate ",
    "flows ",
    "gc ",
    "maxpacket ",
    "new_flows_len ",
    "lended:",
    "tokens:",
    "count ",
    "band0_pkts",
    "memory used",
    "capacity estimate",
];

#[derive(Default, Clone, Copy)]
pub enum State {
    #[default]
    None,
    /// The device, and the qdisc's index in it.
    Qdisc(usize, usize),
    /// A class or filter, whose drops its qdisc counts too; or `noqueue`.
    Skipped,
}

pub fn read(reader: &mut TextReader, row: &Row) -> Option<()> {
    let words = &row.words[..];
    match *words {
        ["qdisc", kind, handle, ..] if handle.ends_with(':') => {
            heading(reader, words, kind, handle)
        }
        ["class", _, id, ..] if id.contains(':') => reader.state.qdisc = State::Skipped,
        ["Sent", _, "bytes", packets, ..] => {
            let dropped = integer(after(words, "(dropped")?)?;
            if matches!(reader.state.qdisc, State::None) {
                heading(reader, &[], "", "");
            }
            count(reader, "packets", integer(packets)?);
            count(reader, "drops", dropped);
        }
        ["memory", "used:", peak, "of", limit] => {
            let State::Qdisc(device, qdisc) = reader.state.qdisc else { return None };
            let sizes = [("memory_peak", peak), ("memory_limit", limit)];
            let sizes = sizes
                .into_iter()
                .filter_map(|(name, size)| Some((name.into(), scaled(size, 1024.0)?)));
            reader.facts.device(device).qdiscs[qdisc].options.extend(sizes);
        }
        _ => {
            let own: Vec<_> = OWN_COUNTERS
                .iter()
                .filter_map(|name| Some((name, own_counter(words, name)?)))
                .collect();
            only_if(
                !matches!(reader.state.qdisc, State::None)
                    && (!own.is_empty() || starts_with_any(row.text, OTHER_LINES)),
            )?;
            own.into_iter().for_each(|(name, value)| count(reader, name, value));
        }
    }
    Some(())
}

/// tc leaves some counters out of their line while they are zero.
fn own_counter(words: &[&str], name: &str) -> Option<u64> {
    match (after(words, name), name, words) {
        (Some(value), ..) => integer(value),
        (None, "flows_plimit", ["gc", ..]) | (None, "drop_overmemory", ["maxpacket", ..]) => {
            Some(0)
        }
        _ => None,
    }
}

fn count(reader: &mut TextReader, name: &str, value: u64) {
    if let State::Qdisc(device, qdisc) = reader.state.qdisc {
        reader.count(Format::Detailed, Owner::Qdisc(device, qdisc), name, value);
    }
}

fn heading(reader: &mut TextReader, words: &[&str], kind: &str, handle: &str) {
    let device = match after(words, "dev") {
        Some(name) => reader.facts.device_index(name),
        None => reader.current_device(),
    };
    let kind = if kind.is_empty() { "transmit" } else { kind };
    let limit = after(words, "limit");
    let options = [
        (
            if limit.is_some_and(|limit| limit.ends_with('b')) { "limit_bytes" } else { "limit" },
            limit.and_then(|limit| scaled(limit, 1024.0)),
        ),
        ("flow_limit", after(words, "flow_limit").and_then(|limit| scaled(limit, 1000.0))),
        ("memory_limit", after(words, "memory_limit").and_then(|limit| scaled(limit, 1024.0))),
        (
            "rate",
            after(words, "rate")
                .or(after(words, "bandwidth"))
                .and_then(|rate| scaled(rate, 1000.0))
                .map(|bits| bits / 8),
        ),
    ];
    let qdisc = Qdisc {
        kind: kind.to_owned(),
        handle: handle.to_owned(),
        parent: after(words, "parent").map(str::to_owned),
        options: options
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?)))
            .collect(),
        ..Qdisc::default()
    };
    reader.state.qdisc = reader
        .facts
        .qdisc_index(device, qdisc)
        .map_or(State::Skipped, |index| State::Qdisc(device, index));
}
