//! Decides, once everything is read, which vanished packets were lost and on which hop.

use std::collections::BTreeMap;

use super::sighting::Kind;
use super::tally::{Case, Doubt, Failed, Group, Tally};

/// By the two points that they failed between, in the order of travel.
pub type Failures = BTreeMap<(usize, usize), Failed>;

impl Tally {
    /// Decides each doubt. `drops` is what each capture says it dropped.
    pub fn settle(&mut self, drops: &[u64]) -> Failures {
        let mut failed = Failures::new();
        let cases = std::mem::take(&mut self.cases);
        for (case, group) in &cases {
            let alike = |(other, _): &(&Case, &Group)| {
                (other.doubt, other.from, other.to, other.ranged)
                    == (case.doubt, case.from, case.to, case.ranged)
            };
            let mut whole = Group::default();
            cases.iter().filter(alike).for_each(|(_, group)| whole.absorb(group));
            let certain = failed.get(&(case.from, case.to)).map_or(0, Failed::lost_total);
            let to = if self.believes(case, &whole, certain, drops[case.to]) {
                Some(case.to)
            } else {
                case.beyond
            };
            let Some(to) = to else {
                *self.unjudged.entry((case.from, case.to)).or_default() += group.total();
                continue;
            };
            let failed = failed.entry((case.from, to)).or_default();
            let groups = if case.corrupted { &mut failed.corrupted } else { &mut failed.lost };
            groups[usize::from(case.merged)].absorb(group);
        }
        self.move_missed_losses(&mut failed);
        self.fold_spans(&mut failed);
        failed
    }

    /// `certain` packets are known to have been lost at the same place.
    fn believes(&self, case: &Case, group: &Group, certain: u64, drops: u64) -> bool {
        let (watch, passed) = (&self.watches[case.to], self.passed(case.from, case.to));
        let vanished = group.total();
        match case.doubt {
            Doubt::None => true,
            Doubt::Unanswerable => {
                // The capture misses these as readily as the packets that it is known to miss.
                let answerable =
                    passed.packets.of(Kind::Data) + self.passed(case.to, case.from).packets.total();
                let exposed = passed.packets.total() - passed.packets.of(Kind::Data) + vanished;
                let expected = watch.missed as f64 * exposed as f64 / answerable.max(1) as f64;
                let explained = watch.missed > 0 && vanished as f64 <= 3.0 * expected + 5.0;
                // The next acknowledgement makes up for a lost one, so a stray few harm nobody.
                let stray_acks =
                    vanished == group.lost.of(Kind::Ack) && vanished < 3 && certain == 0;
                !(explained
                    || stray_acks
                    || vanished <= drops
                    || group.was_reshaped(passed.appeared))
            }
            Doubt::Head if watch.late => false,
            Doubt::Tail if watch.early || watch.end_is_stated => false,
            // Nothing got through unrecorded, and the sender had to try again.
            _ if case.ranged => {
                group.resent
                    || group.ignored
                    || case.merged && certain > 1 && passed.once_merged == 0
            }
            _ => {
                let rate = certain as f64 / (certain + passed.packets.total()).max(1) as f64;
                let too_large = group.sizes.keys().all(|&size| size > passed.largest.max(576));
                certain > 1 && rate.powf(vanished as f64) >= 0.02 || too_large && passed.largest > 0
            }
        }
    }

    /// A packet that a capture missed and the next hop lost seems to be lost one hop early.
    /// Where the misses explain that many, they go to the next hop.
    fn move_missed_losses(&mut self, failures: &mut Failures) {
        let hops: Vec<_> = failures.keys().copied().filter(|(a, b)| a.abs_diff(*b) == 1).collect();
        for (from, to) in hops {
            let next = (to, (2 * to).wrapping_sub(from));
            let Some(later) = failures.get(&next).map(Failed::lost_total) else { continue };
            let (missed, here) = (self.watches[to].missed, failures[&(from, to)].lost_total());
            let seen =
                self.passed(from, to).packets.total() + self.passed(to, from).packets.total();
            let expected = later as f64 * missed as f64 / seen.max(1) as f64;
            let corrupts = failures[&(from, to)].corrupted.iter().any(|it| it.total() > 0);
            if missed > 0 && !corrupts && here * 3 <= later && here as f64 <= 3.0 * expected + 2.0 {
                self.move_failures(failures, (from, to), next);
            }
        }
    }

    /// Failures across several hops, where one of those hops has failures of its own, are
    /// no second fault. They join it if a capture just missed them, and else are only noted.
    fn fold_spans(&mut self, failures: &mut Failures) {
        let spans: Vec<_> = failures.keys().copied().filter(|(a, b)| a.abs_diff(*b) > 1).collect();
        for (from, to) in spans {
            let within = from.min(to)..=from.max(to);
            let inside = |&(a, b): &(usize, usize)| {
                a.abs_diff(b) == 1
                    && (a < b) == (from < to)
                    && within.contains(&a)
                    && within.contains(&b)
            };
            let hops: Vec<_> = failures.keys().copied().filter(inside).collect();
            let between = &self.watches[within.start() + 1..*within.end()];
            match hops[..] {
                [] => {}
                [hop] if between.iter().all(|it| it.missed > 0 && !it.late && !it.early) => {
                    self.move_failures(failures, (from, to), hop);
                }
                _ => {
                    let failed = failures.remove(&(from, to)).unwrap_or_default();
                    self.unplaced.push((from, to, failed.groups().map(Group::total).sum()));
                }
            }
        }
    }

    fn move_failures(&mut self, failures: &mut Failures, from: (usize, usize), to: (usize, usize)) {
        let moved = failures.remove(&from).unwrap_or_default();
        self.moved.push((to.0, to.1, moved.groups().map(Group::total).sum()));
        let target = failures.entry(to).or_default();
        for (groups, others) in
            [(&mut target.lost, moved.lost), (&mut target.corrupted, moved.corrupted)]
        {
            // The capture that missed them would have shown whether they were merged.
            let likeliest = usize::from(groups[1].total() > groups[0].total());
            for mut other in others {
                other.frames.clear();
                groups[likeliest].absorb(&other);
            }
        }
    }
}
