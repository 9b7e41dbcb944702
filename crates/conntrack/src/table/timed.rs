//! The usual designs, which rely on timers or a collector.

use super::index::Index;
use super::store::Store;
use super::{Admission, Entry, Evicted, Id, Key, State, Table, Timeouts};
use crate::Nanos;

/// A table whose expired entries are freed by [`Table::advance`].
#[derive(Debug)]
pub struct Timed<K> {
    store: Store<K>,
    evicts: bool,
    /// The time between sweeps, and the time of the last. Without it, each entry has a timer.
    sweeps: Option<(Nanos, Nanos)>,
}

impl<K: Key> Timed<K> {
    /// When full, it refuses.
    pub fn refusing(capacity: usize, timeouts: Timeouts, seed: u64) -> Self {
        Self::of(Store::new(capacity, Index::two_choices(capacity), timeouts, seed))
    }

    /// When full, it evicts the entry whose state was set longest ago.
    pub fn lru(capacity: usize, timeouts: Timeouts, seed: u64) -> Self {
        Self { evicts: true, ..Self::refusing(capacity, timeouts, seed) }
    }

    /// Buckets of eight entries, as in hardware: it refuses a key whose bucket is full.
    pub fn buckets(capacity: usize, timeouts: Timeouts, seed: u64) -> Self {
        Self::of(Store::new(capacity, Index::one_choice(capacity), timeouts, seed))
    }

    /// Expired entries keep their places until the next sweep. When full, it refuses.
    pub fn collected(capacity: usize, timeouts: Timeouts, every: Nanos, seed: u64) -> Self {
        Self { sweeps: Some((every.max(1), 0)), ..Self::refusing(capacity, timeouts, seed) }
    }

    fn of(store: Store<K>) -> Self {
        Self { store, evicts: false, sweeps: None }
    }

    fn free_expired(&mut self, now: Nanos) {
        while let Some(id) = self.store.expired(now) {
            self.store.remove(id);
        }
    }
}

impl<K: Key> Table<K> for Timed<K> {
    fn open(&mut self, key: K, now: Nanos, evicted: Evicted<K>) -> Admission {
        let store = &mut self.store;
        let (hash, mut work) = (store.hash(&key), store.lookup_work());
        if let Some(id) = store.find(&key, hash) {
            store.set_state(id, State::Open, now);
            return Admission { entry: Ok(id), work };
        }
        if self.evicts
            && store.is_full()
            && let Some(id) = store.oldest(&State::ALL)
        {
            work += State::ALL.len() as u32;
            evicted(&store.entry(id));
            store.remove(id);
        }
        Admission { entry: store.insert(key, hash, now), work }
    }

    fn get(&self, key: &K, now: Nanos) -> Option<(Id, Entry<K>)> {
        self.store.get(key, now)
    }

    fn set_state(&mut self, id: Id, state: State, now: Nanos) {
        self.store.set_state(id, state, now);
    }

    fn remove(&mut self, id: Id) {
        self.store.remove(id);
    }

    fn occupied(&self) -> usize {
        self.store.len()
    }

    fn advance(&mut self, now: Nanos, _: Evicted<K>) -> u64 {
        match self.sweeps {
            None => self.free_expired(now),
            Some((every, last)) if now.saturating_sub(last) >= every => {
                let (swept, at) = (self.store.len() as u64, now - now % every);
                self.sweeps = Some((every, at));
                self.free_expired(at);
                return swept;
            }
            Some(_) => {}
        }
        0
    }
}
