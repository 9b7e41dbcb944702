//! Follows one direction of one connection from point to point.
//!
//! The unit is a *piece*: bytes of one transmission that no frame boundary divides at any point.

use super::connections::Points;
use super::sighting::{Kind, STAMPED, Sighting};
use super::{MILLISECOND, SECOND};
use crate::decode::mix;

const UNSEEN: u32 = u32::MAX;
/// A capture's second copy of a packet comes sooner than this.
const COPY_WITHIN: i64 = 50 * MILLISECOND;
/// Bounds the work on endless repeats of the same bytes.
const MOST_OPEN: usize = 512;

#[derive(Debug, Clone, Copy)]
pub struct Piece {
    /// Counted from the trail's base for TCP's bytes; a fingerprint for anything else.
    pub start: u64,
    pub len: u32,
    /// Its sighting at the last point that has one.
    pub latest: u32,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.start + u64::from(self.len)
    }
}

/// What is known beforehand about the packets to be followed.
pub struct Stream<'a> {
    pub batch: &'a [Sighting],
    /// Positions in the batch.
    pub members: &'a [u32],
    /// The points in the order of travel.
    pub way: &'a [usize],
    pub unit: u32,
    pub ids_vary: bool,
    pub faithful: Points,
}

/// The pieces of one stream, and their sightings. Its buffers are reused from stream to stream.
#[derive(Default)]
pub struct Trail {
    pub pieces: Vec<Piece>,
    /// The pieces by start and time.
    pub order: Vec<u32>,
    pub base: u32,
    pub longest: u32,
    /// Per point, packets that it showed more than once.
    pub copies: Vec<u64>,
    /// Points that kept the identity of enough packets to be trusted to.
    pub faithful: Points,
    /// The least segment size that a frame was seen to be cut to, or 0.
    pub cut: u16,
    seen: Vec<u32>,
    points: usize,
    lenient: Points,
    arrivals: Vec<Vec<(u64, u32)>>,
    open: Vec<u32>,
}

/// How the sightings of one point fitted the pieces so far.
#[derive(Default)]
struct Fit {
    matched: usize,
    /// They would have matched but for their identity.
    refused: usize,
}

impl Trail {
    /// The piece's sighting at each point, as positions in the batch.
    #[inline]
    pub fn at(&self, piece: usize, point: usize) -> Option<usize> {
        let at = self.seen[piece * self.points + point];
        (at != UNSEEN).then_some(at as usize)
    }

    pub fn follow(&mut self, stream: &Stream) {
        // Some middleboxes rewrite IP identifiers or stamps; their hops are matched without them.
        let mut lenient = 0;
        while let Some(point) = self.attempt(stream, lenient) {
            lenient |= 1 << point;
        }
    }

    /// Returns a point that must be matched leniently, if it finds one.
    fn attempt(&mut self, stream: &Stream, lenient: Points) -> Option<usize> {
        (self.points, self.lenient) = (stream.way.len(), lenient);
        self.pieces.clear();
        self.order.clear();
        self.seen.clear();
        self.copies.clear();
        self.copies.resize(self.points, 0);
        (self.faithful, self.cut, self.longest) = (0, 0, 0);
        let first = &stream.batch[*stream.members.first()? as usize];
        let ranged = first.kind.is_ranged();
        self.sort_arrivals(stream, first, lenient != 0);
        let mut follows_on = false;
        for &point in stream.way {
            let mut arrivals = std::mem::take(&mut self.arrivals[point]);
            let strict = lenient >> point & 1 == 0;
            self.drop_copies(stream, point, &mut arrivals);
            let fit = if ranged {
                self.match_ranges(stream, point, &arrivals)
            } else {
                self.match_marks(stream, point, &arrivals, lenient == 0)
            };
            let trusted = follows_on && stream.faithful >> point & 1 == 1;
            follows_on = !arrivals.is_empty();
            self.arrivals[point] = arrivals;
            if strict && fit.refused > fit.matched && !trusted {
                return Some(point);
            }
            if lenient == 0 && fit.matched >= 8 && fit.refused == 0 {
                self.faithful |= 1 << point;
            }
            if self.order.len() < self.pieces.len() {
                self.order.extend(self.order.len() as u32..self.pieces.len() as u32);
                let pieces = &self.pieces;
                self.order.sort_by(|&a, &b| {
                    let (a, b) = (&pieces[a as usize], &pieces[b as usize]);
                    let time = |piece: &Piece| stream.batch[piece.latest as usize].time;
                    a.start.cmp(&b.start).then_with(|| time(a).cmp(&time(b)))
                });
            }
        }
        None
    }

    fn sort_arrivals(&mut self, stream: &Stream, first: &Sighting, lenient: bool) {
        self.arrivals.resize_with(self.points, Vec::new);
        self.arrivals.iter_mut().for_each(Vec::clear);
        let members = || stream.members.iter().map(|&at| (&stream.batch[at as usize], at));
        let from = if first.kind.is_ranged() { first.seq } else { first.ack };
        self.base = from.wrapping_sub(1 << 30);
        if first.kind.is_ranged() {
            for (seen, at) in members() {
                let start = seen.seq.wrapping_add(seen.skip).wrapping_sub(self.base);
                self.arrivals[usize::from(seen.point)].push((start.into(), at));
            }
        } else {
            let (parts, flags) = members().fold((4, STAMPED), |(parts, flags), (seen, _)| {
                (seen.content_parts.min(parts), seen.flags & flags)
            });
            for (seen, at) in members() {
                let stamp = if flags == 0 { 0 } else { u64::from(seen.stamp) };
                let identity = if lenient { 0 } else { stamp << 16 | u64::from(seen.id) };
                let shape = u64::from(seen.seq) << 32 | u64::from(seen.span);
                let hash = mix(mix(shape, seen.content_to(parts)), identity);
                // The leading bits rise with time, which leaves little to sort.
                let lead = match seen.kind {
                    Kind::Datagram if lenient => 0,
                    Kind::Datagram => seen.id.wrapping_sub(first.id).into(),
                    _ => seen.ack.wrapping_sub(self.base),
                };
                let key = if seen.kind == Kind::Datagram {
                    u64::from(lead) << 47 | hash >> 17
                } else {
                    u64::from(lead) << 31 | hash >> 33
                };
                self.arrivals[usize::from(seen.point)].push((key, at));
            }
        }
        for arrivals in &mut self.arrivals {
            arrivals.sort_by_key(|&(key, _)| key);
        }
    }

    /// Whether identities may change on the way from one point to another.
    fn is_lenient(&self, from: usize, to: usize) -> bool {
        (from.min(to)..=from.max(to)).any(|point| point != from && self.lenient >> point & 1 == 1)
    }

    #[inline]
    fn sight(&mut self, piece: usize, point: usize, at: u32) {
        self.seen[piece * self.points + point] = at;
        self.pieces[piece].latest = at;
    }

    #[inline]
    fn begin(&mut self, start: u64, len: u32, point: usize, at: u32) -> u32 {
        self.pieces.push(Piece { start, len, latest: at });
        self.seen.extend((0..self.points).map(|other| if other == point { at } else { UNSEEN }));
        self.longest = self.longest.max(len);
        self.pieces.len() as u32 - 1
    }

    /// Ends a piece at `position` and returns the new one that holds the rest.
    fn split(&mut self, piece: usize, position: u64) -> usize {
        let whole = self.pieces[piece];
        self.pieces[piece].len = (position - whole.start) as u32;
        self.pieces.push(Piece { start: position, len: (whole.end() - position) as u32, ..whole });
        self.seen.extend_from_within(piece * self.points..(piece + 1) * self.points);
        self.open.push(self.pieces.len() as u32 - 1);
        self.pieces.len() - 1
    }

    fn match_ranges(&mut self, stream: &Stream, point: usize, arrivals: &[(u64, u32)]) -> Fit {
        let mut fit = Fit::default();
        let mut opened = 0;
        self.open.clear();
        for &(start, at) in arrivals {
            let seen = &stream.batch[at as usize];
            let end = start + u64::from(seen.len);
            let pieces = &self.pieces;
            self.open.retain(|&piece| pieces[piece as usize].end() > start);
            while let Some(&piece) = self.order.get(opened) {
                let Piece { start: from, len, .. } = pieces[piece as usize];
                if from >= end {
                    break;
                }
                if from + u64::from(len) > start {
                    self.open.push(piece);
                }
                opened += 1;
            }
            if self.open.len() > MOST_OPEN {
                let (seen, points) = (&self.seen, self.points);
                self.open.retain(|&piece| seen[piece as usize * points + point] == UNSEEN);
                self.open.truncate(4 * MOST_OPEN);
            }
            let mut position = start;
            while position < end {
                position = self.place(stream, point, at, position..end, &mut fit);
            }
        }
        fit
    }

    /// Finds the piece for the first bytes of `range` of a sighting, and returns where they end.
    #[inline]
    fn place(
        &mut self,
        stream: &Stream,
        point: usize,
        at: u32,
        range: std::ops::Range<u64>,
        fit: &mut Fit,
    ) -> u64 {
        let seen = &stream.batch[at as usize];
        let (mut best, mut copy_until, mut free_until, mut refused) =
            (None, None, range.end, false);
        for &index in &self.open {
            let piece = &self.pieces[index as usize];
            if piece.end() <= range.start || piece.start >= free_until {
                continue;
            }
            let earlier = &stream.batch[piece.latest as usize];
            let here = usize::from(earlier.point) == point;
            if piece.start > range.start {
                free_until = piece.start;
                continue;
            }
            let same = seen.same_transmission(earlier, stream.unit);
            if here {
                let travelled =
                    stream.way[0] != point && self.at(index as usize, stream.way[0]).is_some();
                if same && is_copy(stream, earlier, seen, travelled) {
                    copy_until = Some(piece.end().min(range.end));
                }
            } else if same || self.is_lenient(earlier.point.into(), point) {
                let skipped = usize::from(earlier.point).abs_diff(point);
                let cost = (!same, skipped, (seen.time - earlier.time).abs());
                if best.is_none_or(|(least, _)| cost < least) {
                    best = Some((cost, index as usize));
                }
            } else {
                refused = true;
            }
        }
        if let Some((_, mut piece)) =
            best.filter(|((differs, ..), _)| !differs || copy_until.is_none())
        {
            if self.pieces[piece].start < range.start {
                piece = self.split(piece, range.start);
            }
            if self.pieces[piece].end() > range.end {
                self.split(piece, range.end);
                let whole = &stream.batch[self.pieces[piece].latest as usize];
                if !seen.exceeds(whole)
                    && whole.exceeds(seen)
                    && (500..=9000).contains(&seen.span)
                    && whole.seq.wrapping_add(whole.span) != seen.seq.wrapping_add(seen.span)
                {
                    self.cut = super::connections::least_known(self.cut, seen.span as u16);
                }
            }
            self.sight(piece, point, at);
            fit.matched += 1;
            return self.pieces[piece].end();
        }
        if let Some(until) = copy_until {
            self.copies[point] += u64::from(until == range.end);
            return until;
        }
        fit.refused += usize::from(refused);
        // A frame that the point before never saw stays in one piece.
        let until = if stream.way[0] == point { range.end } else { free_until };
        let piece = self.begin(range.start, (until - range.start) as u32, point, at);
        self.open.push(piece);
        until
    }

    fn drop_copies(&mut self, stream: &Stream, point: usize, arrivals: &mut Vec<(u64, u32)>) {
        let all = arrivals.len();
        arrivals.dedup_by(|second, first| {
            let (a, b) = (&stream.batch[first.1 as usize], &stream.batch[second.1 as usize]);
            let identity = |it: &Sighting| (it.seq, it.span, it.len, it.id, it.stamp, it.ack);
            first.0 == second.0 && identity(a) == identity(b) && is_copy(stream, a, b, false)
        });
        self.copies[point] += (all - arrivals.len()) as u64;
    }

    /// Packets that look the same are paired in order, skipping those that time speaks against.
    fn match_marks(
        &mut self,
        stream: &Stream,
        point: usize,
        arrivals: &[(u64, u32)],
        strict: bool,
    ) -> Fit {
        let (known, mut next, mut matched) = (self.order.len(), 0, 0);
        let patience = if strict { 10 * SECOND } else { SECOND };
        for group in arrivals.chunk_by(|a, b| a.0 == b.0) {
            let key = group[0].0;
            let start_of = |position: usize| self.pieces[self.order[position] as usize].start;
            while next < known && start_of(next) < key {
                next += 1;
            }
            let (first, mut end) = (next, next);
            while end < known && start_of(end) == key {
                end += 1;
            }
            for (position, &(_, at)) in group.iter().enumerate() {
                let seen = &stream.batch[at as usize];
                if position > 0 && next == end && end > first {
                    let before = &stream.batch[group[position - 1].1 as usize];
                    if before.id == seen.id && is_copy(stream, before, seen, true) {
                        self.copies[point] += 1;
                        continue;
                    }
                }
                let apart = |next: usize, at: u32| {
                    let latest = self.pieces[self.order[next] as usize].latest;
                    (stream.batch[at as usize].time - stream.batch[latest as usize].time).abs()
                };
                let left = group.len() - position;
                while next + 1 < end
                    && apart(next + 1, at) <= apart(next, at)
                    && (end - next > left || apart(next, at) > SECOND / 2)
                {
                    next += 1;
                }
                let better_follows =
                    || left > end - next && apart(next, group[position + 1].1) < apart(next, at);
                if next < end && apart(next, at) < patience && !better_follows() {
                    self.sight(self.order[next] as usize, point, at);
                    (next, matched) = (next + 1, matched + 1);
                } else {
                    self.begin(key, 1, point, at);
                }
            }
            next = end;
        }
        let refused = if strict { (self.pieces.len() - known).min(known - matched) } else { 0 };
        Fit { matched, refused }
    }
}

/// Whether a second sighting at one point is the same packet again and no new transmission.
#[inline]
fn is_copy(stream: &Stream, first: &Sighting, second: &Sighting, travelled: bool) -> bool {
    let apart = (second.time - first.time).abs();
    let same_shape = (first.seq, first.span) == (second.seq, second.span);
    let identified = stream.ids_vary && second.id != 0 && same_shape;
    first.frame != second.frame
        && (apart < COPY_WITHIN && (identified || first.vantage != second.vantage)
            || travelled && same_shape && apart < MILLISECOND / 4)
}
