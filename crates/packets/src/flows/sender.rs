//! One direction of a TCP connection: what it sent, what it sent again, and why.

use super::before;
use crate::decode::Tcp;
use crate::summary::{Troubles, seconds};

const MILLISECOND: i64 = 1_000_000;
/// Linux's retransmission timer waits at least 200 ms; the rest is room for jitter.
const TIMER: i64 = 180 * MILLISECOND;
const MOST_GAPS: usize = 512;
/// No window is larger, so older sequence numbers belong to an earlier lap.
const WINDOW: u32 = 1 << 30;
/// Every path carries segments of this size.
const SMALL: u16 = 536;

pub struct Segment<'a> {
    pub tcp: &'a Tcp,
    pub len: u32,
    pub id: u16,
    pub time: i64,
    pub frame: u64,
    pub vantage: u8,
    pub partial: bool,
}

/// Sequence numbers that were skipped, and the segment that skipped them.
#[derive(Clone, Copy)]
struct Gap {
    start: u32,
    end: u32,
    /// `None` if they date from before the capture.
    opener: Option<(i64, u16, Option<u32>)>,
}

/// Kept only for senders that have had trouble, which few do.
#[derive(Default)]
pub struct Record {
    pub troubles: Troubles,
    pub first_frame: u64,
    /// Repeats never counted as lost, which the receiver has yet to report as duplicates.
    known_duplicates: u64,
    pub missed: u64,
    /// SYNs repeated before any answer passed this point, and after one had.
    pub syns_unanswered: u64,
    pub syns_after_answer: u64,
    pub syn_acks_repeated: u64,
    /// When the first few SYNs or SYN-ACKs were repeated, after the first.
    pub handshake_times: Vec<i64>,
    /// Timeouts of segments larger than any acknowledged, and the smallest of them.
    pub large_timeouts: u64,
    pub large_size: u16,
    pub answered_since: bool,
    gaps: Vec<Gap>,
    recover: Option<u32>,
}

#[derive(Default)]
pub struct Sender {
    pub segments: u64,
    pub record: Option<Box<Record>>,
    pub largest_acked: u16,
    pub acked: Option<u32>,
    started: bool,
    syn: bool,
    low: u32,
    next: u32,
    last_seq: u32,
    last_id: u16,
    ids_vary: bool,
    vantage: u8,
    sent_at: i64,
    acked_at: i64,
    mss: u16,
    asked_again: bool,
    window_closed: bool,
    /// The end and size of a segment in flight that is larger than any acknowledged.
    largest_end: u32,
    largest_sent: u16,
}

impl Sender {
    pub fn is_another_start(&self, seq: u32) -> bool {
        self.started && seq != self.low
    }

    pub fn restart(&mut self, first_frame: u64) {
        (self.started, self.acked) = (false, None);
        let fresh = || Box::new(Record { first_frame, ..Record::default() });
        self.record.get_or_insert_with(fresh).syn_acks_repeated += 1;
    }

    fn record(&mut self, segment: &Segment) -> &mut Record {
        let first_frame = segment.frame;
        self.record.get_or_insert_with(|| Box::new(Record { first_frame, ..Record::default() }))
    }

    /// The size of this frame's segments on the wire.
    #[inline]
    fn unit(&self, segment: &Segment) -> u16 {
        let most = match self.mss {
            0 if segment.len > 9000 => 1448,
            0 => 9000,
            mss if segment.len <= mss.into() => mss,
            mss => mss.saturating_sub(segment.tcp.options_len.into()),
        };
        segment.len.min(most.into()).max(1) as u16
    }

    #[inline]
    pub fn send(&mut self, segment: &Segment, peer: &mut Self) {
        let tcp = segment.tcp;
        let span = segment.len + u32::from(tcp.has(Tcp::SYN)) + u32::from(tcp.has(Tcp::FIN));
        if span == 0 {
            return;
        }
        if !self.started {
            (self.started, self.syn, self.last_id) = (true, tcp.has(Tcp::SYN), segment.id);
            (self.low, self.next) = (tcp.seq, tcp.seq);
            if let Some(mss) = tcp.mss {
                self.mss = if peer.mss == 0 { mss } else { mss.min(peer.mss) };
                peer.mss = self.mss;
            }
        }
        let end = tcp.seq.wrapping_add(span);
        if tcp.seq != self.next && !self.out_of_line(segment, end, peer) {
            return;
        }
        if before(self.next, end) {
            self.next = end;
            if end.wrapping_sub(self.low) > WINDOW {
                self.low = end.wrapping_sub(WINDOW);
            }
        }
        let unit = self.unit(segment);
        self.segments += if segment.len <= unit.into() {
            1
        } else {
            u64::from(segment.len.div_ceil(unit.into()))
        };
        if self.largest_sent == 0 && unit > self.largest_acked {
            (self.largest_end, self.largest_sent) = (end, unit);
        }
        self.ids_vary |= segment.id != self.last_id;
        (self.last_seq, self.last_id) = (tcp.seq, segment.id);
        self.vantage = segment.vantage;
        if !tcp.has(Tcp::SYN) || self.sent_at == 0 {
            self.sent_at = segment.time;
        }
    }

    /// Handles a segment that is not the next. Returns false for a capture's second copy of one.
    #[cold]
    fn out_of_line(&mut self, segment: &Segment, end: u32, peer: &Self) -> bool {
        let (seq, next, low) = (segment.tcp.seq, self.next, self.low);
        if before(next, seq) {
            let opener = Some((segment.time, segment.id, segment.tcp.stamp));
            let gaps = &mut self.record(segment).gaps;
            if gaps.len() >= MOST_GAPS {
                gaps.remove(0);
            }
            if !segment.partial {
                gaps.push(Gap { start: next, end: seq, opener });
            }
            return true;
        }
        let twin = seq == self.last_seq && segment.id == self.last_id && segment.id != 0;
        let quick = segment.time - self.sent_at < 50 * MILLISECOND;
        let copy = quick && (twin && self.ids_vary || segment.vantage != self.vantage);
        if before(seq, low) {
            self.low = seq;
            self.record(segment).gaps.insert(0, Gap { start: seq, end: low, opener: None });
        }
        let old = if before(next, end) { next } else { end }.wrapping_sub(seq);
        let filled = self.fill(segment, end);
        if filled < old {
            if copy {
                return before(next, end);
            }
            self.repeat(segment, end, old - filled, peer);
        }
        if before(seq, self.largest_end) {
            self.largest_sent = 0;
        }
        true
    }

    /// Closes the gaps that this segment covers, and returns how many bytes that was.
    fn fill(&mut self, segment: &Segment, end: u32) -> u32 {
        let (seq, unit) = (segment.tcp.seq, u32::from(self.unit(segment)));
        let silence = segment.time - self.sent_at.max(self.acked_at);
        let Some(record) = self.record.as_deref_mut() else { return 0 };
        let (mut filled, mut lost) = (0, 0);
        let overlaps = |gap: &Gap| before(seq, gap.end) && before(gap.start, end);
        while let Some(at) = record.gaps.iter().position(overlaps) {
            let gap = record.gaps.remove(at);
            let (mut from, mut to) = (gap.start, gap.end);
            if before(end, gap.end) {
                record.gaps.insert(at, Gap { start: end, ..gap });
                to = end;
            }
            if before(gap.start, seq) {
                record.gaps.insert(at, Gap { end: seq, ..gap });
                from = seq;
            }
            filled += to.wrapping_sub(from);
            let Some((time, id, stamp)) = gap.opener else { continue };
            // A segment that was merely overtaken left its sender before the one that overtook it.
            let resent = match (stamp, segment.tcp.stamp) {
                (Some(theirs), Some(ours)) if theirs != ours => before(theirs, ours),
                _ if self.ids_vary && id != segment.id => segment.id.wrapping_sub(id) as i16 > 0,
                _ => segment.time - time > 3 * MILLISECOND,
            };
            let segments = u64::from(to.wrapping_sub(from).div_ceil(unit));
            *(if resent { &mut lost } else { &mut record.troubles.reordered }) += segments;
        }
        record.gaps.truncate(MOST_GAPS);
        record.troubles.lost_before += lost;
        if lost > 0 && silence >= TIMER {
            record.troubles.stalls += 1;
            record.troubles.stalled_s += seconds(silence);
        }
        filled
    }

    fn repeat(&mut self, segment: &Segment, end: u32, bytes: u32, peer: &Self) {
        let (tcp, unit) = (segment.tcp, self.unit(segment));
        let Self { next, acked, asked_again, window_closed, largest_acked, sent_at, .. } = *self;
        if window_closed && segment.len == 1 {
            return;
        }
        let silence = segment.time - sent_at.max(self.acked_at);
        let record = self.record(segment);
        let troubles = &mut record.troubles;
        troubles.retransmissions += 1;
        if tcp.has(Tcp::SYN) {
            troubles.handshake += 1;
            if record.handshake_times.len() < 6 {
                record.handshake_times.push(segment.time - sent_at);
            }
            match (tcp.has(Tcp::ACK), peer.syn) {
                (true, _) => record.syn_acks_repeated += 1,
                (false, true) => record.syns_after_answer += 1,
                (false, false) => record.syns_unanswered += 1,
            }
            return;
        }
        let was_acked = acked.is_some_and(|acked| !before(acked, end));
        if segment.len == 1 && end == next && (was_acked || acked.is_none()) && silence > 4 * TIMER
        {
            troubles.keep_alive += 1;
            return;
        }
        if silence >= TIMER {
            troubles.stalls += 1;
            troubles.stalled_s += seconds(silence);
        }
        if was_acked {
            troubles.spurious += 1;
            troubles.acks_lost += u64::from(silence >= TIMER);
            record.known_duplicates += u64::from(bytes.div_ceil(unit.into()));
            return;
        }
        let recovering = record.recover.is_some_and(|until| before(tcp.seq, until));
        if silence >= TIMER {
            troubles.timeout += 1;
            if unit > largest_acked.max(SMALL) {
                record.large_timeouts += 1;
                record.large_size = unit.max(record.large_size);
            }
        } else if end == next && !asked_again && !recovering {
            troubles.tail_probe += 1;
        } else {
            troubles.fast += 1;
        }
        troubles.lost_after += u64::from(bytes.div_ceil(unit.into()));
        record.recover = Some(next);
    }

    /// Takes in a segment from the other side.
    #[inline]
    pub fn acknowledge(&mut self, segment: &Segment) {
        let tcp = segment.tcp;
        match self.acked {
            Some(acked) if !before(acked, tcp.ack) => {
                self.asked_again |= segment.len == 0 && acked != self.next;
            }
            _ => {
                (self.acked, self.acked_at) = (Some(tcp.ack), segment.time);
                self.asked_again = tcp.sack.is_some();
                if self.largest_sent != 0 && !before(tcp.ack, self.largest_end) {
                    self.largest_acked = self.largest_acked.max(self.largest_sent);
                    self.largest_sent = 0;
                }
            }
        }
        let closed = tcp.window == Some(0) && !tcp.has(Tcp::SYN | Tcp::FIN);
        if closed && !self.window_closed {
            self.record(segment).troubles.zero_windows += 1;
        }
        self.window_closed = closed;
        let unit = u32::from(self.largest_acked.max(SMALL));
        let Some(record) = self.record.as_deref_mut() else { return };
        record.answered_since |= record.large_timeouts > 0;
        // A block at or below the cumulative acknowledgement reports a duplicate (RFC 2883).
        if let Some((left, right)) = tcp.sack.filter(|&(_, right)| !before(tcp.ack, right)) {
            let twice = u64::from(right.wrapping_sub(left).div_ceil(unit));
            let known = twice.min(record.known_duplicates);
            record.known_duplicates -= known;
            record.troubles.lost_after = record.troubles.lost_after.saturating_sub(twice - known);
        }
        // The receiver has what this capture never saw.
        while let Some(gap) = record.gaps.first().filter(|gap| !before(tcp.ack, gap.end)) {
            if gap.opener.is_some() {
                record.missed += u64::from(gap.end.wrapping_sub(gap.start).div_ceil(unit));
            }
            record.gaps.remove(0);
        }
    }
}
