//! A hash index that never grows, rehashes or follows a chain.

use super::Id;

const WAYS: usize = 8;
/// With two choices and this many keys in the average bucket, the odds that both buckets of a key
/// are full are below 1 in 10^20.
const KEYS_PER_BUCKET: usize = 3;
const FREE: u8 = 0;

/// A slot, counted over all buckets.
pub type Position = u32;

/// Buckets of eight slots. A byte of each key's hash is kept apart from the ids, so that a miss
/// reads eight bytes of each bucket and no entry.
#[derive(Debug)]
pub struct Index {
    tags: Vec<[u8; WAYS]>,
    ids: Vec<Id>,
    /// Each choice has its own run of this many buckets.
    buckets: usize,
    choices: usize,
}

impl Index {
    /// A key goes into the emptier of two buckets.
    pub fn two_choices(capacity: usize) -> Self {
        Self::new(capacity.div_ceil(2 * KEYS_PER_BUCKET), 2)
    }

    /// One slot for each entry, and one bucket for each key.
    pub fn one_choice(capacity: usize) -> Self {
        Self::new(capacity.div_ceil(WAYS), 1)
    }

    fn new(buckets: usize, choices: usize) -> Self {
        let buckets = buckets.max(1);
        let all = buckets * choices;
        assert!(Position::try_from(all * WAYS).is_ok(), "the table is too large");
        Self { tags: vec![[FREE; WAYS]; all], ids: vec![0; all * WAYS], buckets, choices }
    }

    pub fn memory(capacity: u64) -> u64 {
        capacity.div_ceil(KEYS_PER_BUCKET as u64) * (WAYS * (1 + size_of::<Id>())) as u64
    }

    /// The most slots that a lookup looks at.
    #[inline]
    pub fn reach(&self) -> u32 {
        (self.choices * WAYS) as u32
    }

    #[inline]
    pub fn find(&self, hash: u64, is_it: impl Fn(Id) -> bool) -> Option<Id> {
        for &bucket in &self.candidates(hash)[..self.choices] {
            let mut ways = matching(self.tags[bucket], tag(hash));
            while ways != 0 {
                let id = self.ids[bucket * WAYS + first(ways)];
                if is_it(id) {
                    return Some(id);
                }
                ways &= ways - 1;
            }
        }
        None
    }

    #[inline]
    pub fn vacancy(&self, hash: u64) -> Option<Position> {
        let [left, right] = self.candidates(hash).map(|at| (at, matching(self.tags[at], FREE)));
        let (bucket, free) = if count(right.1) > count(left.1) { right } else { left };
        (free != 0).then(|| (bucket * WAYS + first(free)) as Position)
    }

    #[inline]
    pub fn fill(&mut self, at: Position, hash: u64, id: Id) {
        self.tags.as_flattened_mut()[at as usize] = tag(hash);
        self.ids[at as usize] = id;
    }

    #[inline]
    pub fn clear(&mut self, at: Position) {
        self.tags.as_flattened_mut()[at as usize] = FREE;
    }

    #[inline]
    fn candidates(&self, hash: u64) -> [usize; 2] {
        let left = scale((hash >> 32) as u32, self.buckets);
        [
            left,
            if self.choices == 1 { left } else { self.buckets + scale(hash as u32, self.buckets) },
        ]
    }
}

/// Maps a hash onto `0..range` without a division.
#[inline]
pub fn scale(hash: u32, range: usize) -> usize {
    ((u64::from(hash) * range as u64) >> 32) as usize
}

#[inline]
fn tag(hash: u64) -> u8 {
    (hash as u8).max(FREE + 1)
}

/// The top bit of each byte that equals `tag`.
#[inline]
fn matching(tags: [u8; WAYS], tag: u8) -> u64 {
    const LOW_BITS: u64 = u64::from_ne_bytes([0x7f; WAYS]);
    let differences = u64::from_le_bytes(tags) ^ u64::from_ne_bytes([tag; WAYS]);
    !(((differences & LOW_BITS) + LOW_BITS) | differences | LOW_BITS)
}

#[inline]
fn first(ways: u64) -> usize {
    ways.trailing_zeros() as usize / 8
}

#[inline]
fn count(ways: u64) -> u64 {
    (ways >> 7).wrapping_mul(u64::from_ne_bytes([1; WAYS])) >> 56
}
