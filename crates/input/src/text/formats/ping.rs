//! `ping`.

use dropsleuth_core::report::Cause;

use crate::text::block::{Block, Row};
use crate::text::words::{before, integer, only_if, starts_with_any};

/// What an ICMP error says of the cause.
const ERRORS: &[(&str, Cause)] = &[
    ("frag needed", Cause::MTU_EXCEEDED),
    ("message too long", Cause::MTU_EXCEEDED),
    ("packet too big", Cause::MTU_EXCEEDED),
    ("time to live exceeded", Cause::TTL_EXCEEDED),
    ("time exceeded", Cause::TTL_EXCEEDED),
    ("host unreachable", Cause::NEIGHBOUR_UNRESOLVED),
    ("address unreachable", Cause::NEIGHBOUR_UNRESOLVED),
    ("net unreachable", Cause::NO_ROUTE),
    ("no route", Cause::NO_ROUTE),
    ("required key not available", Cause::WIREGUARD_DROP),
    ("packet filtered", Cause::FIREWALL_DROP),
    ("prohibited", Cause::FIREWALL_DROP),
    ("operation not permitted", Cause::FIREWALL_DROP),
];

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    let words = &row.words[..];
    if let ["PING", target, ..] = *words {
        let measurement = block.begin_measuring("ping");
        measurement.target = target.split('(').next().map(str::to_owned);
        measurement.size = before(words, "bytes")
            .into_iter()
            .chain(before(words, "data"))
            .find_map(|size| size.split('(').next()?.parse().ok());
    } else if row.text.contains("packets transmitted") {
        let sent = integer(words[0])?;
        let received = row.text.split(", ").nth(1)?.split(' ').next().and_then(integer)?;
        let measurement = block.measuring("ping");
        (measurement.sent, measurement.lost) = (Some(sent), Some(sent.saturating_sub(received)));
        block.measurement = None;
    } else if row.text.starts_with("From ") && row.text.contains("icmp_seq")
        || row.text.starts_with("ping: ")
    {
        let text = row.text.to_lowercase();
        let (_, cause) = ERRORS.iter().find(|(words, _)| text.contains(words))?;
        let measurement = block.measuring("ping");
        measurement.refusal = Some((*cause, row.text.chars().take(120).collect()));
    } else {
        let is_reply = row.text.contains("bytes from") && row.text.contains("seq=");
        only_if(
            is_reply
                || row.text.ends_with("ping statistics ---")
                || starts_with_any(
                    row.text,
                    &["rtt min", "round-trip", "no answer yet", "Request timeout"],
                ),
        )?;
    }
    Some(())
}
