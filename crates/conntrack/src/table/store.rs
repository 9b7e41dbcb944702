//! What all tables are made of: an array of entries, a hash index, and one list for each state.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::index::{Index, Position};
use super::{Entry, Id, Key, Refusal, State, Timeouts};
use crate::Nanos;

pub const NONE: Id = Id::MAX;

#[derive(Debug)]
pub struct Slot<K> {
    key: K,
    since: Nanos,
    older: Id,
    newer: Id,
    /// Kept so that removal needs no second search.
    position: Position,
    state: State,
}

#[derive(Debug, Clone, Copy)]
struct List {
    oldest: Id,
    newest: Id,
}

/// All entries of one state have the same timeout and join their list at the newest end. So each
/// list is sorted by expiry without ever being sorted.
#[derive(Debug)]
pub struct Store<K> {
    slots: Vec<Slot<K>>,
    index: Index,
    lists: [List; State::ALL.len()],
    /// Slots that were given back, chained through `newer`.
    spare: Id,
    len: usize,
    capacity: usize,
    hasher: FixedState,
    timeouts: Timeouts,
}

impl<K: Key> Store<K> {
    pub fn new(capacity: usize, index: Index, timeouts: Timeouts, seed: u64) -> Self {
        Self {
            slots: Vec::with_capacity(capacity),
            index,
            lists: [List { oldest: NONE, newest: NONE }; State::ALL.len()],
            spare: NONE,
            len: 0,
            capacity,
            hasher: FixedState::with_seed(seed),
            timeouts,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    pub fn lookup_work(&self) -> u32 {
        self.index.reach()
    }

    pub fn hash(&self, key: &K) -> u64 {
        self.hasher.hash_one(key)
    }

    pub fn entry(&self, id: Id) -> Entry<K> {
        let Slot { key, state, since, .. } = self.slots[id as usize];
        Entry { key, state, since }
    }

    pub fn expiry(&self, id: Id) -> Nanos {
        let slot = &self.slots[id as usize];
        slot.since.saturating_add(self.timeouts.of(slot.state))
    }

    /// Finds expired entries too.
    #[inline]
    pub fn find(&self, key: &K, hash: u64) -> Option<Id> {
        self.index.find(hash, |id| self.slots[id as usize].key == *key)
    }

    pub fn get(&self, key: &K, now: Nanos) -> Option<(Id, Entry<K>)> {
        let id = self.find(key, self.hash(key)).filter(|&id| self.expiry(id) > now)?;
        Some((id, self.entry(id)))
    }

    /// An expired entry, if there is any.
    #[inline]
    pub fn expired(&self, now: Nanos) -> Option<Id> {
        let mut oldest = self.lists.iter().map(|list| list.oldest);
        oldest.find(|&id| id != NONE && self.expiry(id) <= now)
    }

    /// The entry that has been longest in one of these states.
    #[inline]
    pub fn oldest(&self, states: &[State]) -> Option<Id> {
        let oldest = states.iter().map(|&state| self.lists[state as usize].oldest);
        oldest.filter(|&id| id != NONE).min_by_key(|&id| self.slots[id as usize].since)
    }

    pub fn ids(&self) -> impl Iterator<Item = Id> {
        let known = |id: Id| Some(id).filter(|&id| id != NONE);
        self.lists.iter().flat_map(move |list| {
            std::iter::successors(known(list.oldest), move |&id| {
                known(self.slots[id as usize].newer)
            })
        })
    }

    /// Adds an open entry for a key that has none.
    #[inline]
    pub fn insert(&mut self, key: K, hash: u64, now: Nanos) -> Result<Id, Refusal> {
        if self.is_full() {
            return Err(Refusal::TableFull);
        }
        let position = self.index.vacancy(hash).ok_or(Refusal::BucketFull)?;
        let slot = Slot { key, since: now, older: NONE, newer: NONE, position, state: State::Open };
        let id = if self.spare == NONE {
            self.slots.push(slot);
            (self.slots.len() - 1) as Id
        } else {
            let id = self.spare;
            self.spare = std::mem::replace(&mut self.slots[id as usize], slot).newer;
            id
        };
        self.index.fill(position, hash, id);
        self.link(id);
        self.len += 1;
        Ok(id)
    }

    #[inline]
    pub fn set_state(&mut self, id: Id, state: State, now: Nanos) {
        self.unlink(id);
        let slot = &mut self.slots[id as usize];
        (slot.state, slot.since) = (state, now);
        self.link(id);
    }

    #[inline]
    pub fn remove(&mut self, id: Id) {
        self.unlink(id);
        let slot = &mut self.slots[id as usize];
        self.index.clear(slot.position);
        slot.newer = std::mem::replace(&mut self.spare, id);
        self.len -= 1;
    }

    #[inline]
    fn link(&mut self, id: Id) {
        let slot = &mut self.slots[id as usize];
        let list = &mut self.lists[slot.state as usize];
        (slot.older, slot.newer) = (list.newest, NONE);
        match std::mem::replace(&mut list.newest, id) {
            NONE => list.oldest = id,
            before => self.slots[before as usize].newer = id,
        }
    }

    #[inline]
    fn unlink(&mut self, id: Id) {
        let Slot { older, newer, state, .. } = self.slots[id as usize];
        let list = &mut self.lists[state as usize];
        match older {
            NONE => list.oldest = newer,
            _ => self.slots[older as usize].newer = newer,
        }
        match newer {
            NONE => list.newest = older,
            _ => self.slots[newer as usize].older = older,
        }
    }
}
