//! Sums by key that stay fast when nearly every key is new.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;

const MOST_SUMMED_AT_ONCE: usize = 512;
const PILES: usize = 128;

#[derive(Debug, Clone, Copy, Default)]
pub struct Amount {
    pub entries: u32,
    pub closed: u32,
}

impl Amount {
    pub fn add(&mut self, other: Amount) {
        self.entries = self.entries.saturating_add(other.entries);
        self.closed = self.closed.saturating_add(other.closed);
    }
}

type Pile<K, D> = Vec<(K, D, Amount)>;

/// One large hash map would miss the cache on every entry, which costs a third as much as the
/// kernel's listing. So only the first keys are summed at once. The rest are dealt onto piles by
/// key, and each pile is small enough to be summed in the cache. `D` is a detail kept with the key.
#[derive(Debug, Default)]
pub struct Piles<K, D> {
    first: HashMap<(K, D), Amount>,
    piles: Vec<Pile<K, D>>,
}

impl<K: Copy + Hash + Eq, D: Copy + Hash + Eq> Piles<K, D> {
    pub fn add(&mut self, key: K, detail: D, amount: Amount) {
        if let Some(sum) = self.first.get_mut(&(key, detail)) {
            sum.add(amount);
        } else if self.first.len() < MOST_SUMMED_AT_ONCE {
            self.first.insert((key, detail), amount);
        } else {
            self.deal(key, detail, amount);
        }
    }

    fn deal(&mut self, key: K, detail: D, amount: Amount) {
        self.piles.resize_with(PILES, Vec::new);
        let pile = self.first.hasher().hash_one(key) as usize % PILES;
        self.piles[pile].push((key, detail, amount));
    }

    /// Gives each key once, with its sum and the number of its entries that have `detail`.
    pub fn sum(mut self, detail: D, mut each: impl FnMut(K, Amount, u32)) {
        for ((key, detail), amount) in Vec::from_iter(self.first.drain()) {
            self.deal(key, detail, amount);
        }
        let mut sums: HashMap<K, (Amount, u32)> = HashMap::default();
        for pile in self.piles {
            for (key, its_detail, amount) in pile {
                let sum = sums.entry(key).or_default();
                sum.0.add(amount);
                sum.1 += if its_detail == detail { amount.entries } else { 0 };
            }
            sums.drain().for_each(|(key, (amount, with_detail))| each(key, amount, with_detail));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_has_one_sum_wherever_its_entries_went() {
        let mut piles = Piles::default();
        for detail in [0, 1, 1] {
            (0..2000).for_each(|key| piles.add(key, detail, Amount { entries: 1, closed: detail }));
        }
        let mut sums = Vec::new();
        piles
            .sum(1, |key, sum, with_detail| sums.push((key, sum.entries, sum.closed, with_detail)));
        sums.sort_unstable();
        assert_eq!(sums, Vec::from_iter((0..2000).map(|key| (key, 3, 2, 2))));
    }
}
