//! Loss in RTP streams, from their sequence numbers (RFC 3550).

use dropsleuth_core::report::{Cause, Confidence, Finding, Place, Report, Stage};
use dropsleuth_core::setting::command;
use dropsleuth_core::text::{count, number};
use foldhash::HashMap;

use crate::analysis::Source;
use crate::decode::{Flow, Packet, Transport};
use crate::file::Frame;

const MOST_STREAMS: usize = 10_000;
const MOST_CITED: usize = 5;
/// Nothing marks UDP as RTP, so a stream must show this many numbers that follow one another.
const PROOF: u64 = 5;
/// How many numbers back a late packet is told from a repeated one.
const REMEMBERED: u16 = 1024;
/// A longer leap means that the sender numbers anew.
const LONGEST_GAP: u16 = 3000;
/// More than one video frame's burst, so that a real gap of this length takes time.
const BURST: u16 = 200;
/// A larger datagram may be several that offload merged.
const LARGEST: u32 = 1472;

#[derive(Clone, Copy, Default)]
struct Counts {
    received: u64,
    lost: u64,
    late: u64,
    first_gap_frame: u64,
}

struct Stream {
    counts: Counts,
    highest: u16,
    /// A bit for each recent number that has yet to come.
    awaited: [u64; REMEMBERED as usize / 64],
    /// The number that would confirm a new numbering.
    restart_at: Option<u16>,
    in_step: u64,
    first_stamp: u32,
    clock_runs: bool,
    merged: bool,
    first_time: i64,
    last_time: i64,
}

impl Stream {
    fn new(seq: u16, stamp: u32, time: i64) -> Self {
        Self {
            counts: Counts { received: 1, ..Counts::default() },
            highest: seq,
            awaited: Default::default(),
            restart_at: None,
            in_step: 0,
            first_stamp: stamp,
            clock_runs: false,
            merged: false,
            first_time: time,
            last_time: time,
        }
    }

    fn is_rtp(&self) -> bool {
        self.clock_runs && self.in_step >= PROOF.max(self.counts.received / 8)
    }

    /// Returns whether the number was awaited before.
    fn set_awaited(&mut self, seq: u16, awaited: bool) -> bool {
        let (word, bit) = (&mut self.awaited[usize::from(seq % REMEMBERED / 64)], 1 << (seq % 64));
        let was = *word & bit != 0;
        *word = if awaited { *word | bit } else { *word & !bit };
        was
    }

    /// Whether the stream, at several times its usual pace, could have sent that many by now.
    fn had_time_for(&self, packets: u16, now: i64) -> bool {
        let sent = (self.counts.received + self.counts.lost) as i64;
        let usual = (self.last_time - self.first_time) / sent;
        packets <= BURST || (now - self.last_time) / i64::from(packets) >= usual / 4
    }

    fn add(&mut self, seq: u16, frame: &Frame) {
        let ahead = seq.wrapping_sub(self.highest);
        if self.highest.wrapping_sub(seq) < REMEMBERED && self.set_awaited(seq, false) {
            self.counts.lost -= 1;
            self.counts.late += 1;
            self.counts.received += 1;
            return;
        }
        if self.highest.wrapping_sub(seq) < REMEMBERED {
            return;
        }
        if ahead <= LONGEST_GAP && self.had_time_for(ahead, frame.time) {
            let lost = ahead > 1 && !self.merged;
            for step in 1..=ahead.min(REMEMBERED) {
                self.set_awaited(seq.wrapping_sub(step - 1), lost && step > 1);
            }
            self.in_step += u64::from(ahead == 1);
            if lost {
                if self.counts.lost == 0 {
                    self.counts.first_gap_frame = frame.number;
                }
                self.counts.lost += u64::from(ahead - 1);
            }
        } else if self.restart_at.replace(seq.wrapping_add(1)) == Some(seq) {
            self.awaited = Default::default();
        } else {
            return;
        }
        self.counts.received += 1;
        (self.highest, self.last_time) = (seq, frame.time);
    }
}

#[derive(Default)]
pub struct Streams {
    /// By flow and SSRC.
    open: HashMap<(Flow, u32), Stream>,
    streams: u64,
    lossy: u64,
    sum: Counts,
    worst: Vec<(Flow, u32, Counts)>,
}

impl Streams {
    #[inline]
    pub fn add(&mut self, frame: &Frame, packet: &Packet) {
        if matches!(packet.transport, Transport::Udp) {
            self.add_datagram(frame, packet);
        }
    }

    fn add_datagram(&mut self, frame: &Frame, packet: &Packet) {
        let (flow, payload) = (packet.flow, packet.payload(frame.data));
        let Some(&[first, kind, s0, s1, t0, t1, t2, t3, ssrc @ ..]) = payload.first_chunk::<12>()
        else {
            return;
        };
        // RTCP may share the port (RFC 5761). The lowest ports belong to DNS, NTP and the like.
        let is_rtcp = (64..96).contains(&(kind & 0x7f));
        if first >> 6 != 2 || is_rtcp || flow.source_port.min(flow.destination_port) < 1024 {
            return;
        }
        if self.open.len() >= 2 * MOST_STREAMS {
            self.open.retain(|_, stream| stream.in_step > 0);
            if self.open.len() > MOST_STREAMS {
                self.sum_up();
            }
        }
        let (seq, stamp) = (u16::from_be_bytes([s0, s1]), u32::from_be_bytes([t0, t1, t2, t3]));
        let entry = self.open.entry((flow, u32::from_be_bytes(ssrc)));
        let stream = entry.or_insert_with(|| Stream::new(seq, stamp, frame.time));
        stream.add(seq, frame);
        stream.clock_runs |= stamp != stream.first_stamp;
        stream.merged = packet.payload_len > LARGEST;
    }

    fn sum_up(&mut self) {
        for ((flow, ssrc), stream) in self.open.drain().filter(|(_, stream)| stream.is_rtp()) {
            let counts = stream.counts;
            self.streams += 1;
            self.sum.received += counts.received;
            self.sum.lost += counts.lost;
            self.sum.late += counts.late;
            if counts.lost > 0 {
                self.lossy += 1;
                self.worst.push((flow, ssrc, counts));
            }
        }
        self.worst.sort_by_key(|&(flow, ssrc, it)| (std::cmp::Reverse(it.lost), flow, ssrc));
        self.worst.truncate(MOST_CITED);
    }

    /// Adds what the streams show to the report, and returns whether there were any.
    pub fn conclude(mut self, source: &Source, capture_drops: u64, report: &mut Report) -> bool {
        self.sum_up();
        if self.streams > 0 {
            report.notes.push(format!(
                "{}: {} in {}; {} came late, behind a later one, which is not counted as loss.",
                source.file,
                count(self.sum.received, "packet"),
                count(self.streams, "RTP stream"),
                number(self.sum.late)
            ));
        }
        report.findings.extend(self.finding(source, capture_drops));
        self.streams > 0
    }

    fn finding(&self, source: &Source, capture_drops: u64) -> Option<Finding> {
        let (worst, ..) = self.worst.first()?;
        let (sender, here) = (worst.source().to_string(), &source.name);
        let place =
            Place { from: Some(sender.clone()), to: Some(here.clone()), ..Place::default() };
        let lost = self.sum.lost;
        let mut finding = Finding::new(Cause::PATH_LOSS, Confidence::Likely, Some(lost), place);
        finding.out_of = Some(self.sum.received + lost);
        finding.path = vec![Stage::passed(&sender), Stage::losing("lost"), Stage::passed(here)];
        finding.summary = format!(
            "{} went missing before the capture point, on the sender's side of it (upstream).",
            count(lost, "RTP packet")
        );
        for (flow, ssrc, counts) in &self.worst {
            let text = format!(
                "{flow}, SSRC {ssrc:#010x}: {} of {} sequence numbers never came, from frame {}",
                number(counts.lost),
                number(counts.received + counts.lost),
                counts.first_gap_frame
            );
            finding.cite(text, &source.file);
        }
        if self.lossy > 1 {
            let streams = count(self.lossy, "stream");
            finding.note(format!("{streams} show this; the place is that of the worst."));
        }
        if capture_drops > 0 {
            finding.confidence = Confidence::Possible;
            finding.note("The capture itself dropped packets, which leaves the same gaps.");
        }
        finding.next_step(
            format!("Capture here and nearer {sender} at the same time, and compare the two."),
            command!("dropsleuth pcap {} OTHER.pcap", source.file),
        );
        Some(finding)
    }
}
