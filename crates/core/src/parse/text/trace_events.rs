//! The skb, sock and udp trace events, as ftrace and `perf script` print them; and dropwatch.

use super::facts::Facts;
use super::words::{after, integer, only_if, starts_with_any, value_of};
use super::{Row, TextReader};
use crate::model::{Audience, DropSite, ETHERTYPE_IPV4, Example, Origin, Socket, Tally};
use crate::tables::healthy;

const QUIET_EVENTS: &[&str] = &[
    "consume_skb:",
    "skb_copy_datagram_iovec:",
    "inet_sock_set_state:",
    "sock_exceed_buf_limit:",
    "sk_data_ready:",
];
const FREEING_FUNCTIONS: &[&str] = &["kfree_skb", "__kfree_skb", "sk_skb_reason_drop"];

#[derive(Default)]
pub struct State {
    /// A stack may follow.
    after_event: bool,
    /// The last drop, if its location was a bare address: the stack may name it.
    unnamed: Option<DropSite>,
}

/// One full UDP buffer fires up to three events, so these only add what `kfree_skb` lines lack.
#[derive(Default)]
pub struct BufferEvents {
    queue_full: u64,
    udp_failed: u64,
    ports: Vec<u16>,
    example: Option<Example>,
    origin: Origin,
}

pub fn read(reader: &mut TextReader, row: &Row) -> Option<()> {
    let words = &row.words[..];
    if let [count, "drops", "at", location, ..] = *words {
        let site = site(location, after(words, "reason:"), ETHERTYPE_IPV4);
        add(reader, site, integer(count)?);
        return Some(());
    }
    let event = words.iter().take(10).find_map(|word| {
        word.ends_with(':')
            .then(|| word.rsplit_terminator(':').next())
            .flatten()
            .filter(|name| name.contains("sk") || name.contains("sock_"))
    });
    let number = |name| value_of(words, name).and_then(integer);
    let origin = reader.origin();
    let events = &mut reader.facts.buffer_events;
    match event {
        Some("kfree_skb") => {
            let ethertype = number("protocol=")
                .and_then(|number| number.try_into().ok())
                .unwrap_or(ETHERTYPE_IPV4);
            let site = site(value_of(words, "location=")?, after(words, "reason:"), ethertype);
            reader.state.trace.unnamed = Some(site.clone()).filter(|site| site.function.is_empty());
            add(reader, site, 1);
        }
        Some("sock_rcvqueue_full") => {
            let socket = Socket {
                queued: number("rmem_alloc="),
                limit: number("sk_rcvbuf="),
                origin: origin.clone(),
                ..Socket::default()
            };
            let true_size = number("truesize=")?.try_into().ok()?;
            events.example.get_or_insert(Example {
                true_size,
                socket: Some(socket),
                ..Example::default()
            });
            events.queue_full += 1;
            events.origin = origin;
        }
        Some("udp_fail_queue_rcv_skb") => {
            let port = value_of(words, "port=")
                .or(value_of(words, "dest="))
                .and_then(|text| text.rsplit(':').next()?.parse().ok());
            events
                .ports
                .extend(port.filter(|port| events.ports.len() < 2 && !events.ports.contains(port)));
            events.udp_failed += 1;
            events.origin = origin;
        }
        _ if reader.state.trace.after_event && stack_frame(reader, words).is_some() => {}
        _ => only_if(
            words
                .iter()
                .take(10)
                .any(|word| QUIET_EVENTS.iter().any(|event| word.ends_with(event))),
        )?,
    }
    reader.state.trace.after_event = true;
    Some(())
}

fn site(location: &str, reason: Option<&str>, ethertype: u16) -> DropSite {
    let name = location.split(['+', '.']).next().unwrap_or_default();
    let is_address = name.starts_with("0x") || name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let function = if is_address { "" } else { name };
    let reason = reason
        .map(|reason| reason.trim_start_matches("SKB_DROP_REASON_"))
        .filter(|reason| *reason != "NOT_SPECIFIED");
    // The text does not tell whom a packet was for.
    let audience = match reason {
        Some("OTHERHOST") => Audience::OtherHost,
        None if healthy::MOSTLY_MULTICAST.contains(&function) => Audience::Group,
        _ => Audience::Unicast,
    };
    DropSite {
        reason: reason.map(str::to_owned),
        function: function.to_owned(),
        netns: Some(0),
        ethertype,
        audience,
        ..DropSite::default()
    }
}

fn tally(facts: &mut Facts, site: DropSite, origin: Origin) -> &mut Tally {
    let drops = &mut facts.skeleton.drops;
    let index = *facts.sites.entry(site).or_insert_with_key(|site| {
        drops.push(Tally { site: site.clone(), origin: Some(origin), ..Tally::default() });
        drops.len() - 1
    });
    &mut drops[index]
}

fn add(reader: &mut TextReader, site: DropSite, packets: u64) {
    let origin = reader.origin();
    let tally = tally(&mut reader.facts, site, origin);
    tally.events = tally.events.saturating_add(packets);
    tally.packets = tally.events;
}

/// `ffffffff81a3c1b2 udp_queue_rcv_one_skb+0x2c2 ([kernel.kallsyms])`, or ftrace's `=> name`.
fn stack_frame(reader: &mut TextReader, words: &[&str]) -> Option<()> {
    let function = match *words {
        [address, function, _, ..]
            if address.bytes().all(|byte| byte.is_ascii_hexdigit())
                && words[words.len() - 1].ends_with(')') =>
        {
            function
        }
        [function] if function.contains('_') && !function.contains([':', '=']) => function,
        _ => return None,
    };
    if !starts_with_any(function, FREEING_FUNCTIONS)
        && let Some(unnamed) = reader.state.trace.unnamed.take()
    {
        let named = site(function, unnamed.reason.as_deref(), unnamed.ethertype);
        let tally = tally(&mut reader.facts, unnamed, Origin::default());
        tally.events = tally.events.saturating_sub(1);
        tally.packets = tally.events;
        add(reader, named, 1);
    }
    Some(())
}

pub fn add_buffer_events(facts: &mut Facts) {
    let events = std::mem::take(&mut facts.buffer_events);
    let drops = &mut facts.skeleton.drops;
    let packets = events.queue_full.max(events.udp_failed);
    if packets > 0 {
        let is_the_same = |tally: &Tally| match tally.site.reason.as_deref() {
            Some(reason) => reason == "SOCKET_RCVBUFF",
            None => tally.site.function.contains("_queue_rcv"),
        };
        let freed = drops
            .extract_if(.., |tally| is_the_same(tally))
            .map(|tally| tally.events)
            .fold(0, u64::saturating_add);
        let port = events.ports.first().copied().filter(|_| events.ports.len() == 1);
        let site = DropSite { port, ..site("", Some("SOCKET_RCVBUFF"), ETHERTYPE_IPV4) };
        let (packets, examples) = (packets.max(freed), events.example.into_iter().collect());
        drops.push(Tally {
            site,
            events: packets,
            packets,
            examples,
            origin: Some(events.origin),
            ..Tally::default()
        });
    }
    drops.retain(|tally| tally.events > 0);
}
