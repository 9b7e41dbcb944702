//! The table that needs no collector.

use super::index::Index;
use super::store::Store;
use super::{Admission, Entry, Evicted, Id, Key, State, Table, Timeouts};
use crate::Nanos;

const FINISHED: [State; 4] = [State::Closed, State::Reset, State::Idle, State::Unanswered];

/// A table with no timers and no collector, constant work for each new connection, and no
/// allocation after it is made. It never evicts a live connection.
///
/// Each state has one timeout and one list, so the first entry of a list is the first to expire.
/// A new connection takes, in this order:
///
/// 1. the entry with its own key;
/// 2. an expired entry, found by looking at the first of each list;
/// 3. an unused place;
/// 4. the entry that finished longest ago, if that was at least `min_hold` ago.
///
/// Only then is it refused. Expired entries stay in place, unseen, until they are needed.
///
/// ```
/// use dropsleuth_conntrack::SECOND;
/// use dropsleuth_conntrack::table::{Lazy, Refusal, State, Table, Timeouts};
///
/// let mut table = Lazy::new(2, Timeouts::default(), 0, 0x5eed);
/// let first = table.open("first", 0, &mut |_| ()).entry.unwrap();
/// table.open("second", 0, &mut |_| ());
/// assert_eq!(table.open("third", 0, &mut |_| ()).entry, Err(Refusal::TableFull));
///
/// table.set_state(first, State::Closed, SECOND);
/// assert_eq!(table.open("third", 2 * SECOND, &mut |_| ()).entry, Ok(first));
/// assert!(table.get(&"second", 2 * SECOND).is_some());
/// ```
#[derive(Debug)]
pub struct Lazy<K> {
    store: Store<K>,
    min_hold: Nanos,
}

impl<K: Key> Lazy<K> {
    /// No admission does more: two buckets of eight slots, and the first entry of nine lists.
    pub const MOST_WORK: u32 = 16 + (State::ALL.len() + FINISHED.len()) as u32;

    /// A finished entry is safe from reuse for `min_hold`, so that its last packets still pass.
    ///
    /// # Panics
    /// If `capacity` is over 1.6 billion.
    pub fn new(capacity: usize, timeouts: Timeouts, min_hold: Nanos, seed: u64) -> Self {
        Self { store: Store::new(capacity, Index::two_choices(capacity), timeouts, seed), min_hold }
    }
}

impl<K: Key> Table<K> for Lazy<K> {
    #[inline]
    fn open(&mut self, key: K, now: Nanos, evicted: Evicted<K>) -> Admission {
        let store = &mut self.store;
        let (hash, mut work) = (store.hash(&key), store.lookup_work());
        if let Some(id) = store.find(&key, hash) {
            store.set_state(id, State::Open, now);
            return Admission { entry: Ok(id), work };
        }
        work += State::ALL.len() as u32;
        if let Some(id) = store.expired(now) {
            store.remove(id);
        } else if store.is_full() {
            work += FINISHED.len() as u32;
            if let Some(id) = store.oldest(&FINISHED)
                && now.saturating_sub(store.entry(id).since) >= self.min_hold
            {
                evicted(&store.entry(id));
                store.remove(id);
            }
        }
        Admission { entry: store.insert(key, hash, now), work }
    }

    fn get(&self, key: &K, now: Nanos) -> Option<(Id, Entry<K>)> {
        self.store.get(key, now)
    }

    #[inline]
    fn set_state(&mut self, id: Id, state: State, now: Nanos) {
        self.store.set_state(id, state, now);
    }

    fn remove(&mut self, id: Id) {
        self.store.remove(id);
    }

    fn occupied(&self) -> usize {
        self.store.len()
    }
}
