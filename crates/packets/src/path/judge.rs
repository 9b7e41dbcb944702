//! Gives each piece of a trail its fate, or passes it on to the next batch.

use super::answers::Answers;
use super::connections::{Connections, Points};
use super::follow::Trail;
use super::sighting::{Answer, CARRIED, FRAGMENTED, Kind, Sighting, TUNNELLED};
use super::tally::{Case, Doubt, Merge, Tally};
use super::{MILLISECOND, PATIENCE, SECOND};
use crate::analysis::MOST_CAPTURES;
use crate::decode::Checksum;
use crate::summary::Fate;

/// The state of the whole comparison at the end of a batch.
#[derive(Clone, Copy)]
pub struct Moment {
    pub batch: u32,
    /// Everything before this has been read; `None` when everything has.
    pub now: Option<i64>,
    /// Pieces later than these wait for the next batch: if they miss a point, and in any case.
    pub wait_after: i64,
    pub fresh_after: i64,
}

/// One direction of one connection.
pub struct Judge<'a> {
    pub batch: &'a [Sighting],
    pub connections: &'a Connections,
    pub answers: &'a Answers<'a>,
    pub offsets: &'a [i64],
    pub moment: Moment,
    pub way: &'a [usize],
    /// Where this side, and where either side, has been seen.
    pub side_seen_at: Points,
    pub seen_at: Points,
    /// Where it should be seen although it has not been, and where it may yet turn up.
    pub expected_at: Points,
    pub awaited_at: Points,
    pub direction_assumed: bool,
    pub answered: bool,
    /// The sender's segment size, and the largest frame that is certainly one segment.
    pub unit: u32,
    pub single: u32,
}

/// Buffers that outlive a judge.
#[derive(Default)]
pub struct Bench {
    pub fates: Vec<Fate>,
    /// Per step of the way, each packet's frame numbers at its two ends.
    orders: Vec<Vec<(u32, u32)>>,
}

/// One piece, with its sightings in the order of travel.
struct Journey<'a> {
    index: usize,
    position: usize,
    seen: [Option<&'a Sighting>; MOST_CAPTURES],
    first: usize,
    last: usize,
    latest: &'a Sighting,
    /// The clocks are not exact, so this need not be the time of `latest`.
    newest: i64,
    seq: u32,
    len: u32,
    packets: u64,
    /// The step at which it is first part of a merged frame.
    merged_at: Option<usize>,
}

impl<'a> Judge<'a> {
    pub fn judge(
        &self,
        trail: &Trail,
        tally: &mut Tally,
        bench: &mut Bench,
        carry: &mut Vec<Sighting>,
    ) {
        bench.fates.clear();
        bench.fates.resize(trail.pieces.len(), Fate::Unknown);
        bench.orders.resize_with(self.way.len(), Vec::new);
        // What crossed comes first: it shows when each capture was recording.
        let mut troubled = Vec::new();
        for position in 0..trail.order.len() {
            let journey = self.journey(trail, position);
            if journey.first != journey.last {
                for (&point, seen) in self.way.iter().zip(&journey.seen) {
                    tally.watches[point].shares |= seen.is_some();
                }
            }
            if self.must_wait(&journey, tally) {
                bench.fates[journey.index] = self.pass_on(trail, &journey, carry);
            } else if self.corrupted_at(&journey).is_some() {
                troubled.push(position);
            } else {
                self.count_passage(&journey, journey.last, tally, bench);
                bench.fates[journey.index] = Fate::Delivered;
                if journey.last + 1 < self.way.len() {
                    troubled.push(position);
                }
            }
        }
        for position in troubled {
            let journey = self.journey(trail, position);
            bench.fates[journey.index] = match self.corrupted_at(&journey) {
                Some(step) => self.corrupted(trail, &journey, step, tally, bench),
                None => self.vanished(trail, &journey, tally),
            };
        }
        for (hop, order) in self.way.windows(2).zip(&mut bench.orders) {
            order.sort();
            let mut newest = 0;
            for (_, frame) in order.drain(..) {
                tally.passed_mut(hop[0], hop[1]).reordered += u64::from(frame < newest);
                newest = newest.max(frame);
            }
        }
    }

    #[inline(always)]
    fn journey(&self, trail: &Trail, position: usize) -> Journey<'a> {
        let index = trail.order[position] as usize;
        let piece = &trail.pieces[index];
        let latest = &self.batch[piece.latest as usize];
        let mut journey = Journey {
            index,
            position,
            seen: [None; MOST_CAPTURES],
            first: usize::MAX,
            last: 0,
            latest,
            newest: latest.time,
            seq: if latest.kind.is_ranged() {
                trail.base.wrapping_add(piece.start as u32)
            } else {
                latest.seq
            },
            len: piece.len,
            packets: 1,
            merged_at: None,
        };
        let mut before: Option<&Sighting> = None;
        for (step, &point) in self.way.iter().enumerate() {
            let Some(at) = trail.at(index, point) else { continue };
            let seen = &self.batch[at];
            if journey.merged_at.is_none() && seen.kind == Kind::Data {
                let unexplained = || seen.span > self.single && seen.has(TUNNELLED);
                let merged = before.map_or_else(unexplained, |before| seen.exceeds(before));
                journey.merged_at = merged.then_some(step);
            }
            journey.newest = journey.newest.max(seen.time);
            (journey.seen[step], before) = (Some(seen), Some(seen));
            (journey.first, journey.last) = (journey.first.min(step), step);
        }
        if piece.len > self.single {
            // A sender that leaves no room for options cuts at the size that was offered.
            let exact =
                piece.len.is_multiple_of(self.single) && !piece.len.is_multiple_of(self.unit);
            journey.packets =
                piece.len.div_ceil(if exact { self.single } else { self.unit }).into();
        }
        journey
    }

    #[inline]
    fn must_wait(&self, journey: &Journey, tally: &Tally) -> bool {
        let time = journey.latest.time;
        let awaited = |(&point, seen): (&usize, &Option<&Sighting>)| {
            seen.is_none()
                && self.awaited_at >> point & 1 == 1
                && !tally.watches[point].was_off(time)
        };
        journey.newest > self.moment.fresh_after
            || time > self.moment.wait_after
                && (self.way.iter().zip(&journey.seen).any(awaited)
                    || self.corrupted_at(journey).is_some())
    }

    /// Carries the piece's sightings over, with what the answers so far say, which will be gone.
    fn pass_on(&self, trail: &Trail, journey: &Journey, carry: &mut Vec<Sighting>) -> Fate {
        let corrupted = self.corrupted_at(journey).is_some();
        let open = journey.last + 1 < self.way.len() || corrupted;
        let answer = if open { self.answers.about(trail, journey.position) } else { Answer::None };
        for (step, seen) in journey.seen.iter().enumerate() {
            let Some(&&seen) = seen.as_ref() else { continue };
            carry.push(Sighting {
                skip: journey.seq.wrapping_sub(seen.seq),
                len: journey.len,
                flags: seen.flags | CARRIED,
                answer: if step == journey.last { answer } else { Answer::None },
                ..seen
            });
        }
        match answer {
            Answer::Resent if corrupted => Fate::Corrupted,
            Answer::Resent if journey.latest.time < self.moment.fresh_after => Fate::Lost,
            _ => Fate::Unknown,
        }
    }

    /// The step at which its checksum went wrong for good. Frames of several segments have none.
    #[inline]
    fn corrupted_at(&self, journey: &Journey) -> Option<usize> {
        let bad = |seen: &Sighting| {
            seen.checksum.is_bad() && (seen.kind != Kind::Data || seen.span <= self.single)
        };
        let merged_here = journey.merged_at == Some(journey.last);
        if !bad(journey.latest) || merged_here {
            return None;
        }
        let sound = |step: &usize| {
            journey.seen[*step].is_some_and(|seen| !bad(seen) || journey.merged_at == Some(*step))
        };
        let last_sound = (journey.first..journey.last).rfind(sound)?;
        (last_sound + 1..=journey.last).find(|&step| journey.seen[step].is_some())
    }

    /// The size of its packets on the wire at a point, or 0 for fragments.
    #[inline]
    fn size(&self, journey: &Journey, seen: &Sighting) -> u32 {
        let payload = match seen.kind {
            _ if journey.latest.has(FRAGMENTED) || seen.has(FRAGMENTED) => return 0,
            Kind::Data if journey.len > self.single => self.unit,
            Kind::Data => journey.len,
            Kind::Syn | Kind::Fin => 0,
            _ => seen.span,
        };
        payload + u32::from(seen.headers)
    }

    /// Counts the hops that it crossed soundly, up to the step `until`.
    #[inline]
    fn count_passage(&self, journey: &Journey, until: usize, tally: &mut Tally, bench: &mut Bench) {
        for step in 0..until {
            let (from, to) = (self.way[step], self.way[step + 1]);
            let (entering, leaving) = (journey.seen[step], journey.seen[step + 1]);
            if entering.is_none() {
                self.unrecorded(journey, from, tally);
            }
            let Some(entering) = entering else { continue };
            let passed = tally.passed_mut(from, to);
            passed.packets.0[entering.kind as usize] += journey.packets;
            passed.once_merged +=
                if journey.merged_at.is_some_and(|at| at <= step) { journey.packets } else { 0 };
            passed.largest = passed.largest.max(self.size(journey, entering));
            let Some(leaving) = leaving else { continue };
            if self.compare(journey, entering, leaving, tally) && entering.kind != Kind::Ack {
                bench.orders[step].push((entering.frame, leaving.frame));
            }
        }
    }

    /// Counts what one hop did to its frame. Returns whether it begins the frames at both ends.
    #[inline]
    fn compare(
        &self,
        journey: &Journey,
        entering: &Sighting,
        leaving: &Sighting,
        tally: &mut Tally,
    ) -> bool {
        let (from, to) = (usize::from(entering.point), usize::from(leaving.point));
        let passed = tally.passed_mut(from, to);
        let ends = |seen: &Sighting| seen.seq.wrapping_add(seen.span).wrapping_sub(journey.seq);
        let (opens_entering, opens_leaving) =
            (entering.seq == journey.seq, leaving.seq == journey.seq);
        passed.merged_frames += u64::from(opens_leaving && ends(leaving) > ends(entering));
        passed.split_frames += u64::from(opens_entering && ends(entering) > ends(leaving));
        let widen = |range: Option<(i64, i64)>, value: i64| {
            Some(range.map_or((value, value), |(least, most)| (least.min(value), most.max(value))))
        };
        passed.between = widen(passed.between, entering.time);
        if !(opens_entering && opens_leaving) {
            return false;
        }
        let delay = leaving.time - entering.time;
        passed.lately =
            widen(passed.lately.filter(|_| passed.lately_batch == self.moment.batch), delay);
        passed.lately_batch = self.moment.batch;
        let raw = delay.saturating_add(self.offsets[to].saturating_sub(self.offsets[from]));
        let delays = &mut passed.delays;
        (delays.min, delays.max) = (delays.min.min(raw), delays.max.max(raw));
        (delays.sum, delays.count) = (delays.sum + i128::from(raw), delays.count + 1);
        true
    }

    /// It passed this point, whose capture does not hold it.
    fn unrecorded(&self, journey: &Journey, point: usize, tally: &mut Tally) {
        if self.side_seen_at >> point & 1 == 1
            || self.seen_at >> point & 1 == 1 && journey.latest.kind == Kind::Data
        {
            tally.watches[point].passed_unseen(journey.latest.time, journey.packets);
        }
    }

    fn corrupted(
        &self,
        trail: &Trail,
        journey: &Journey,
        step: usize,
        tally: &mut Tally,
        bench: &mut Bench,
    ) -> Fate {
        let answer = self.answers.about(trail, journey.position);
        if answer == Answer::Arrived {
            self.count_passage(journey, journey.last, tally, bench);
            return Fate::Delivered;
        }
        let from =
            (journey.first..step).rfind(|&it| journey.seen[it].is_some()).unwrap_or(journey.first);
        self.count_passage(journey, from, tally, bench);
        for pair in journey.seen[from..=journey.last].windows(2) {
            if let [Some(entering), Some(leaving)] = pair {
                self.compare(journey, entering, leaving, tally);
                if entering.point != self.way[from] as u8 {
                    let passed = tally.passed_mut(entering.point.into(), leaving.point.into());
                    passed.packets.0[entering.kind as usize] += journey.packets;
                }
            }
        }
        self.fail(trail, journey, (from, step), (Doubt::None, None), answer, tally);
        Fate::Corrupted
    }

    fn vanished(&self, trail: &Trail, journey: &Journey, tally: &mut Tally) -> Fate {
        let (seen, from) = (journey.latest, self.way[journey.last]);
        // Acknowledgements that never come this way have another route, or were filtered out.
        let due_at = if seen.kind == Kind::Ack {
            self.side_seen_at
        } else {
            self.seen_at | self.expected_at
        };
        let ahead =
            || (journey.last + 1..self.way.len()).filter(|&step| due_at >> self.way[step] & 1 == 1);
        let Some(next) = ahead().next() else { return Fate::Delivered };
        let answer = self.answers.about(trail, journey.position);
        if answer == Answer::Arrived {
            ahead().for_each(|step| self.unrecorded(journey, self.way[step], tally));
            return Fate::Delivered;
        }
        let crossed =
            tally.passed(from, self.way[next]).between.filter(|_| next == journey.last + 1);
        let (first, last) = crossed.unwrap_or((i64::MAX, i64::MIN));
        let doubt_at = |step: usize| {
            let (watch, near) = (&tally.watches[self.way[step]], step == next);
            let (quickest, slowest) = self.transit(journey.last, step, tally);
            // A queue may be longer than it has been seen to be.
            let slack = slowest - quickest + if near { MILLISECOND } else { 50 * MILLISECOND };
            let early =
                seen.time.saturating_add(quickest - if near { 0 } else { slack }) < watch.start;
            if early && !(near && seen.time >= first) {
                Doubt::Head
            } else if seen.time.saturating_add(slowest + slack) > watch.end
                && !(near && seen.time <= last)
            {
                Doubt::Tail
            } else {
                Doubt::None
            }
        };
        let mut doubt = doubt_at(next);
        let beyond =
            ahead().skip(1).find(|&step| doubt_at(step) == Doubt::None).map(|step| self.way[step]);
        // Memory ran short before it could have arrived.
        let hurried = self
            .moment
            .now
            .is_some_and(|now| now - seen.time < self.transit(journey.last, next, tally).1);
        if hurried || doubt != Doubt::None && seen.kind == Kind::Ack {
            *tally.unjudged.entry((from, self.way[next])).or_default() += journey.packets;
            return Fate::Unknown;
        }
        let answerable = seen.kind.is_ranged() && (self.answered || answer == Answer::Resent);
        if doubt == Doubt::None && beyond.is_none() && !answerable {
            doubt = Doubt::Unanswerable;
        }
        let beyond = beyond.filter(|_| doubt != Doubt::None);
        self.fail(trail, journey, (journey.last, next), (doubt, beyond), answer, tally);
        let unsure = matches!(doubt, Doubt::Head | Doubt::Tail) && answer != Answer::Resent;
        if unsure || seen.kind == Kind::Ack { Fate::Unknown } else { Fate::Lost }
    }

    /// The least and the most time that packets lately took from one step of the way to another.
    fn transit(&self, from: usize, to: usize, tally: &Tally) -> (i64, i64) {
        let hops =
            self.way[from..=to].windows(2).filter_map(|hop| tally.passed(hop[0], hop[1]).lately);
        let bounded = |delay: i64| delay.clamp(-PATIENCE, PATIENCE);
        hops.fold((0, 0), |sum, (least, most)| (sum.0 + bounded(least), sum.1 + bounded(most)))
    }

    /// Counts a failure between two steps of the way.
    fn fail(
        &self,
        trail: &Trail,
        journey: &Journey,
        (from, to): (usize, usize),
        (doubt, beyond): (Doubt, Option<usize>),
        answer: Answer,
        tally: &mut Tally,
    ) {
        let Some(seen) = journey.seen[from] else { return };
        let (corrupted, packets) = (journey.seen[to].is_some(), journey.packets);
        let merged_at = journey.merged_at.filter(|&step| step <= from);
        let (ranged, merged) = (seen.kind.is_ranged(), merged_at.is_some());
        let case = Case {
            doubt,
            from: self.way[from],
            to: self.way[to],
            beyond,
            ranged,
            corrupted,
            merged,
        };
        let group = tally.cases.entry(case).or_default();
        let counts = if corrupted { &mut group.corrupted } else { &mut group.lost };
        counts.0[seen.kind as usize] += packets;
        let arrived = journey.seen[to].unwrap_or(seen);
        let tunnelled =
            merged_at.and_then(|step| journey.seen[step]).unwrap_or(seen).has(TUNNELLED);
        group.tunnelled += if tunnelled { packets } else { 0 };
        group.bad_tunnel_checksums +=
            if arrived.checksum == Checksum::BadTunnel { packets } else { 0 };
        *group.sizes.entry(self.size(journey, seen).min(u16::MAX.into())).or_default() += packets;
        group.count_flow(self.connections.flow(seen), packets);
        group.note_frame(arrived.frame);
        group.first_time = Some(group.first_time.map_or(seen.time, |first| first.min(seen.time)));
        group.assumed |= self.direction_assumed || self.seen_at >> case.to & 1 == 0;
        group.resent |= answer == Answer::Resent;
        let waited = tally.watches[case.from].end.saturating_sub(seen.time) > SECOND;
        group.ignored |= doubt == Doubt::Tail && self.answered && waited;
        if let Some(step) = merged_at.filter(|&step| {
            group.merge.as_ref().is_none_or(|it| it.parts.is_none() && step > journey.first)
        }) {
            group.merge = self.merge(trail, journey, step);
        }
    }

    fn merge(&self, trail: &Trail, journey: &Journey, step: usize) -> Option<Merge> {
        let (merged, point) = (journey.seen[step]?, self.way[step]);
        let before =
            journey.seen[..step].iter().flatten().next_back().map(|it| usize::from(it.point));
        let parts = before.map(|before| {
            let part = |piece: usize| {
                trail.at(piece, point).filter(|&at| self.batch[at].frame == merged.frame)?;
                trail.at(piece, before).map(|at| (self.batch[at].frame, self.batch[at].frame_len()))
            };
            let mut parts: Vec<_> = (0..trail.pieces.len()).filter_map(part).collect();
            parts.sort_unstable();
            parts.dedup();
            (before, parts)
        });
        Some(Merge { point, frame: (merged.frame, merged.frame_len()), parts })
    }
}
