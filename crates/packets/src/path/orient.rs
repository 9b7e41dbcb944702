//! Which way each side of a connection travels, and in which order the points really lie.

use super::SECOND;
use super::connections::Basis;
use super::follow::Trail;
use super::sighting::{Sighting, TUNNELLED};

const SAMPLES: usize = 16;
/// Smaller differences are the rounding of microsecond stamps.
const RESOLUTION: i64 = 2000;

/// A packet that began a frame wherever it was seen, at two points or more.
type Crossing<'a> = Vec<Option<&'a Sighting>>;

/// Packets of a connection's two sides that passed at about the same time.
pub struct Sample<'a> {
    sides: [Vec<Crossing<'a>>; 2],
    /// Per side, how many more packets the first point that saw any has than the last.
    surplus: [i64; 2],
    present: [bool; 2],
}

impl<'a> Sample<'a> {
    /// `trails` holds two for each side. Packets after `until` may still be on their way.
    pub fn take(
        trails: &[Trail; 4],
        batch: &'a [Sighting],
        points: usize,
        ends: (usize, usize),
        until: i64,
    ) -> Self {
        let (mut surplus, mut present) = ([0; 2], [false; 2]);
        let mut crossed: [Vec<(i64, usize, usize)>; 2] = Default::default();
        let mut most = [2; 2];
        for (stream, trail) in trails.iter().enumerate() {
            for (index, piece) in trail.pieces.iter().enumerate() {
                let latest = &batch[piece.latest as usize];
                let sightings = || (0..points).filter_map(|point| trail.at(index, point));
                let (side, count) = (stream / 2, sightings().count());
                if count >= most[side] && sightings().all(|at| batch[at].seq == latest.seq) {
                    // Those that were seen at most points say most.
                    if count > std::mem::replace(&mut most[side], count) {
                        crossed[side].clear();
                    }
                    crossed[side].push((latest.time, stream, index));
                }
                let seen_at =
                    |point| i64::from(latest.time <= until && trail.at(index, point).is_some());
                surplus[stream / 2] += seen_at(ends.0) - seen_at(ends.1);
                present[stream / 2] = true;
            }
        }
        let row = |&(_, stream, piece): &(i64, usize, usize)| -> Crossing<'a> {
            (0..points).map(|point| trails[stream].at(piece, point).map(|at| &batch[at])).collect()
        };
        let lead =
            usize::from(crossed[0].is_empty() || (1..crossed[0].len()).contains(&crossed[1].len()));
        let mut sides: [Vec<Crossing>; 2] = Default::default();
        for chosen in crossed[lead].iter().step_by(crossed[lead].len().div_ceil(SAMPLES).max(1)) {
            sides[lead].push(row(chosen));
            // Near in time, so that the clocks cannot have drifted in between.
            let nearest = crossed[1 - lead].iter().min_by_key(|other| (other.0 - chosen.0).abs());
            sides[1 - lead].extend(nearest.map(row));
        }
        Self { sides, surplus, present }
    }

    /// Sums a measure that is positive when a packet goes from its first point to its last.
    fn vote(&self, measure: impl Fn(&Sighting, &Sighting) -> i64) -> i64 {
        let of_side = |side: &Vec<Crossing>| -> i64 {
            let vote = |crossing: &Crossing| {
                let mut seen = crossing.iter().flatten();
                Some(measure(seen.next()?, seen.next_back()?).signum())
            };
            side.iter().filter_map(vote).sum()
        };
        of_side(&self.sides[0]) - of_side(&self.sides[1])
    }

    /// The time from `a` to `b` and back if side 0 goes that way, and its negative otherwise.
    /// The clocks' difference cancels out.
    fn round_trip(pair: (&Crossing, &Crossing), a: usize, b: usize) -> Option<i64> {
        let across = |crossing: &Crossing| Some(crossing[b]?.time - crossing[a]?.time);
        Some(across(pair.0)?.saturating_sub(across(pair.1)?))
    }

    /// The side that travels towards the last point, if anything tells.
    /// `by_address` is what other connections say; `offsets` were subtracted from the points' times.
    pub fn forward_side(
        &self,
        by_address: Option<usize>,
        offsets: &[i64],
    ) -> Option<(usize, Basis)> {
        let side = |vote: i64, basis| (vote != 0).then_some((usize::from(vote < 0), basis));
        let round_trips = || {
            let vote = |pair: (&Crossing, &Crossing)| {
                let mut both =
                    (0..offsets.len()).filter(|&it| pair.0[it].and(pair.1[it]).is_some());
                Self::round_trip(pair, both.next()?, both.next_back()?).map(i64::signum)
            };
            self.sides[0].iter().zip(&self.sides[1]).filter_map(vote).sum()
        };
        let one_tunnel = |a: &Sighting, b: &Sighting| a.has(TUNNELLED) && a.headers == b.headers;
        let outer_ttl = |a: &Sighting, b: &Sighting| {
            i64::from(one_tunnel(a, b)) * (i64::from(a.outer_ttl) - i64::from(b.outer_ttl))
        };
        let clock = |a: &Sighting, b: &Sighting| {
            let raw = |seen: &Sighting| seen.time.saturating_add(offsets[usize::from(seen.point)]);
            Some(raw(b).saturating_sub(raw(a)))
                .filter(|it| (-SECOND..SECOND).contains(it))
                .unwrap_or(0)
        };
        let surplus = (self.surplus[0] - self.surplus[1]).signum();
        side(self.vote(|a, b| i64::from(a.ttl) - i64::from(b.ttl)), Basis::Ttl)
            .or_else(|| side(round_trips(), Basis::RoundTrip))
            .or(by_address.map(|side| (side, Basis::Addresses)))
            .or_else(|| side(self.vote(outer_ttl), Basis::Addresses))
            .or_else(|| side(surplus, Basis::Counts).filter(|_| self.present == [true; 2]))
            .or_else(|| {
                // Clocks may be a little off, so they only overrule the order given when the
                // packet counts do not speak for that order.
                let as_given = if self.present[0] { 1 } else { -1 };
                let by_clock = self.vote(clock).signum();
                match surplus {
                    _ if surplus == by_clock => side(surplus, Basis::Counts),
                    _ if surplus == as_given => side(surplus, Basis::Guess),
                    _ => side(by_clock, Basis::Clock),
                }
            })
    }
}

/// Evidence on which of each two points comes first.
pub struct Precedence {
    points: usize,
    votes: Vec<u64>,
    samples: usize,
}

impl Precedence {
    pub fn new(points: usize) -> Self {
        Self { points, votes: vec![0; points * points], samples: 0 }
    }

    pub fn wants_more(&self) -> bool {
        self.points > 2 && self.samples < 200 * SAMPLES
    }

    pub fn add(&mut self, sample: &Sample, forward_side: usize) {
        self.samples += 1;
        let (forward, back) = (&sample.sides[forward_side], &sample.sides[1 - forward_side]);
        if forward.iter().chain(back).flatten().any(Option::is_none) {
            return;
        }
        self.samples += forward.len().max(back.len()).max(1);
        let points = self.points;
        for (a, b) in (0..points).flat_map(|a| (0..points).map(move |b| (a, b))) {
            let falls = |crossing: &&Crossing, from: usize, to: usize| {
                crossing[from].zip(crossing[to]).is_some_and(|(from, to)| from.ttl > to.ttl)
            };
            let by_ttl = forward.iter().filter(|it| falls(it, a, b)).count()
                + back.iter().filter(|it| falls(it, b, a)).count();
            let trips = forward.iter().zip(back).filter_map(|pair| Sample::round_trip(pair, a, b));
            self.votes[a * points + b] +=
                (by_ttl + trips.filter(|&it| it > RESOLUTION).count()) as u64;
        }
    }

    /// The points in their true order, if that is clearly not the order given.
    pub fn correction(&self) -> Option<Vec<usize>> {
        let votes = |a: usize, b: usize| self.votes[a * self.points + b];
        let mut order: Vec<usize> = Vec::new();
        for point in 0..self.points {
            let precedes = |&other: &usize| votes(point, other) >= 3 + 9 * votes(other, point);
            order.insert(order.iter().position(precedes).unwrap_or(order.len()), point);
        }
        if order.first() > order.last() {
            order.reverse();
        }
        (!order.is_sorted()).then_some(order)
    }
}
