//! The connections in a packet capture.

use std::io::Read;

use dropsleuth_core::census::Tuple;
use dropsleuth_core::text::count;
use dropsleuth_packets::decode::{Decoder, Flow, Tcp, Transport};
use dropsleuth_packets::file::Reader;
use foldhash::HashMap;

use super::recorder::Recorder;
use super::{LoadError, Recorded};
use crate::Nanos;
use crate::table::{State, Timeouts};

struct Followed {
    index: usize,
    /// The sequence number of its SYN, if that was captured.
    syn: Option<u32>,
    last_seen: Nanos,
}

/// Follows the innermost flows of a pcap or pcapng file.
pub fn from_capture(source: impl Read) -> Result<Recorded, LoadError> {
    let (mut reader, decoder) = (Reader::new(source)?, Decoder::default());
    let (mut recorder, mut flows) = (Recorder::default(), HashMap::<Flow, Followed>::default());
    let mut begun_earlier = 0;
    while let Some(frame) = reader.next_frame()? {
        let Ok(packet) = decoder.decode(frame.link, frame.data, frame.wire_len) else { continue };
        let now = frame.time.max(0) as Nanos;
        let tcp = match packet.transport {
            Transport::Continuation => continue,
            Transport::Tcp(tcp) => Some(tcp),
            _ => None,
        };
        let syn = tcp.filter(|tcp| tcp.has(Tcp::SYN) && !tcp.has(Tcp::ACK)).map(|tcp| tcp.seq);
        let is_reply = syn.is_none() && flows.contains_key(&packet.flow.reversed());
        let flow = if is_reply { packet.flow.reversed() } else { packet.flow };
        let is_new = flows.get(&flow).is_none_or(|known| match tcp {
            Some(_) => syn.is_some() && syn != known.syn,
            None => now.saturating_sub(known.last_seen) > Timeouts::default().idle,
        });
        if is_new {
            // The last packets of an older connection make no entry.
            if tcp.is_some_and(|tcp| tcp.has(Tcp::FIN | Tcp::RST)) {
                continue;
            }
            begun_earlier += u64::from(tcp.is_some() && syn.is_none());
            let index = recorder.begin(now, flow.protocol, ends(&flow));
            flows.insert(flow, Followed { index, syn, last_seen: now });
            if syn.is_some() {
                recorder.end(index, now, State::Unanswered);
            }
        }
        let Some(known) = flows.get_mut(&flow) else { continue };
        known.last_seen = now;
        let connection = &mut recorder.connections[known.index];
        match tcp {
            None => recorder.end(known.index, now, State::Idle),
            Some(tcp) if tcp.has(Tcp::RST) => recorder.end(known.index, now, State::Reset),
            Some(tcp) if tcp.has(Tcp::FIN) => recorder.end(known.index, now, State::Closed),
            // The client's ACK shows an answer too, in a capture of one direction.
            Some(tcp) if tcp.has(Tcp::ACK) && connection.ending == State::Unanswered => {
                recorder.end(known.index, Nanos::MAX, State::Closed);
            }
            Some(_) => {}
        }
    }
    if begun_earlier > 0 {
        let connections = count(begun_earlier, "TCP connection");
        recorder.notes.push(format!(
            "{connections} had no SYN in the capture; each starts at its first packet."
        ));
    }
    if reader.cut_short() {
        recorder.notes.push("The capture ends in the middle of a packet.".into());
    }
    recorder.finish()
}

fn ends(flow: &Flow) -> Tuple {
    Tuple {
        source: flow.source(),
        destination: flow.destination(),
        source_port: flow.source_port,
        destination_port: flow.destination_port,
    }
}
