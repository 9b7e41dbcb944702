//! One pass over a load.

use std::collections::VecDeque;

use super::agenda::Agenda;
use super::translator::Translator;
use super::{Outcome, RETRIES, Setup};
use crate::Nanos;
use crate::load::Load;
use crate::nat::{Shortage, Tuple};
use crate::table::{Entry, Refusal, State, Table, Timeouts};

const SAMPLES: u64 = 120;

pub struct Run<'a> {
    load: &'a Load,
    table: Box<dyn Table<Tuple>>,
    timeouts: Timeouts,
    /// The index of each open connection, and when it was admitted.
    endings: Agenda<(u64, Nanos)>,
    books: Books,
}

/// What an eviction touches.
struct Books {
    outcome: Outcome,
    nat: Option<Translator>,
}

impl Books {
    fn evicted(&mut self, entry: &Entry<Tuple>, now: Nanos) {
        if entry.state == State::Open {
            self.outcome.live_evicted += 1;
        } else {
            let held = now.saturating_sub(entry.since);
            self.outcome.reused_early += 1;
            self.outcome.shortest_hold =
                Some(self.outcome.shortest_hold.map_or(held, |least| least.min(held)));
        }
        if let Some(nat) = &mut self.nat {
            nat.unbind(entry.key);
        }
    }
}

impl<'a> Run<'a> {
    pub fn new(setup: &Setup, load: &'a Load) -> Self {
        let nat = setup.nat.as_ref().map(|nat| Translator::new(nat, load.clients(), setup.seed));
        let books = Books { outcome: Outcome::default(), nat };
        Self {
            load,
            table: setup.table(load),
            timeouts: setup.timeouts(),
            endings: Agenda::new(),
            books,
        }
    }

    /// Tries each connection once. Stops early when more than `most_lost` are lost.
    pub fn once(mut self, most_lost: u64) -> Outcome {
        let duration = u128::from(self.load.duration());
        let times =
            (0..=SAMPLES).map(|step| (duration * u128::from(step) / u128::from(SAMPLES)) as Nanos);
        let mut times = times.peekable();
        for index in 0..self.load.connections() {
            let start = self.load.connection(index).start;
            while let Some(time) = times.next_if(|&time| time < start) {
                self.sample(time);
            }
            self.books.outcome.admitted[0] += u64::from(self.connect(index, start));
            if self.books.outcome.lost() > most_lost {
                return self.books.outcome;
            }
        }
        times.for_each(|time| self.sample(time));
        self.books.outcome
    }

    /// Refused connections try again, so only `admitted` keeps its meaning.
    pub fn with_retries(mut self) -> Outcome {
        // Those waiting for the same retry stay in the order of their starts.
        let mut waiting: [VecDeque<(Nanos, u64)>; RETRIES.len()] = Default::default();
        let load = self.load;
        let mut fresh =
            (0..load.connections()).map(|index| (load.connection(index).start, index)).peekable();
        loop {
            let retries =
                (1..).zip(&waiting).filter_map(|(tries, queue)| Some((*queue.front()?, tries)));
            let next = retries.chain(fresh.peek().map(|&first| (first, 0))).min();
            let Some(((now, index), tries)): Option<(_, usize)> = next else {
                return self.books.outcome;
            };
            match tries.checked_sub(1) {
                Some(queue) => waiting[queue].pop_front(),
                None => fresh.next(),
            };
            if self.connect(index, now) {
                self.books.outcome.admitted[tries] += 1;
            } else if let Some(delay) = RETRIES.get(tries) {
                waiting[tries].push_back((load.connection(index).start + delay, index));
            }
        }
    }

    fn sample(&mut self, now: Nanos) {
        self.catch_up(now);
        self.books.outcome.occupancy.push((now, self.table.occupied() as u64));
    }

    fn catch_up(&mut self, now: Nanos) {
        while let Some((at, (index, admitted))) = self.endings.due(now) {
            self.advance(at);
            let connection = self.load.connection(index);
            // It may have been evicted, or its tuple taken over by a later connection.
            let is_its =
                |entry: &Entry<Tuple>| entry.state == State::Open && entry.since == admitted;
            if let Some((id, _)) =
                self.table.get(&connection.tuple, at).filter(|(_, entry)| is_its(entry))
            {
                self.table.set_state(id, connection.ending, at);
                if let Some(nat) = &mut self.books.nat {
                    let until = at.saturating_add(self.timeouts.of(connection.ending));
                    nat.finish(connection.tuple, connection.ending, until);
                }
            }
        }
        self.advance(now);
    }

    fn advance(&mut self, now: Nanos) {
        let swept = self.table.advance(now, &mut |entry| self.books.evicted(entry, now));
        self.books.outcome.largest_sweep = self.books.outcome.largest_sweep.max(swept);
    }

    /// Returns whether it was admitted.
    fn connect(&mut self, index: u64, now: Nanos) -> bool {
        self.catch_up(now);
        let connection = self.load.connection(index);
        let tuple = connection.tuple;
        let overlaps =
            self.table.get(&tuple, now).is_some_and(|(_, entry)| entry.state == State::Open);
        let admission = self.table.open(tuple, now, &mut |entry| self.books.evicted(entry, now));
        let (mut work, mut shortage) = (admission.work, None);
        if let (Ok(id), Some(nat), false) = (admission.entry, &mut self.books.nat, overlaps) {
            let (allocation, displaced) = nat.bind(tuple, now);
            (work, shortage) = (work + allocation.work, allocation.binding.err());
            if shortage.is_some() {
                self.table.remove(id);
            } else if let Some((id, entry)) = displaced.and_then(|old| self.table.get(&old, now)) {
                self.books.evicted(&entry, now);
                self.table.remove(id);
            }
        }
        let outcome = &mut self.books.outcome;
        outcome.overlapping += u64::from(overlaps);
        outcome.worst_work = outcome.worst_work.max(work);
        outcome.peak_entries = outcome.peak_entries.max(self.table.occupied() as u64);
        let cause = match (admission.entry, shortage) {
            (Err(Refusal::TableFull), _) => &mut outcome.refused.table_full,
            (Err(Refusal::BucketFull), _) => &mut outcome.refused.bucket_full,
            (_, Some(Shortage::PortsExhausted)) => &mut outcome.refused.nat_ports_exhausted,
            (_, Some(Shortage::SearchGaveUp)) => &mut outcome.refused.nat_search_gave_up,
            (Ok(_), None) => {
                self.endings.add(now.saturating_add(connection.lifetime), (index, now));
                return true;
            }
        };
        *cause += 1;
        outcome.first_refusal.get_or_insert(now);
        false
    }
}
