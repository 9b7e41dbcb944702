//! Named numbers that remember where they were read.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::is_default;

/// The name of a counter or setting. Borrowed where the collector knows it in advance.
pub type Name = Cow<'static, str>;

/// Where a fact was read, as evidence cites it: `netlink: link statistics` or `ticket.txt:14`.
pub type Origin = Cow<'static, str>;

/// Settings by name: sysctls in dotted form, with whitespace runs folded to one space.
pub type Settings = BTreeMap<Name, String>;

/// One reading of a group of ever-growing counters.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    origin: Origin,
    values: BTreeMap<Name, u64>,
    /// Origins of the counters that do not share the group's.
    origins: BTreeMap<Name, Origin>,
}

impl Counters {
    pub fn new(origin: impl Into<Origin>) -> Self {
        Self { origin: origin.into(), ..Self::default() }
    }

    pub fn from_values<N: Into<Name>>(
        origin: impl Into<Origin>,
        values: impl IntoIterator<Item = (N, u64)>,
    ) -> Self {
        let values = values.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Self { values, ..Self::new(origin) }
    }

    pub fn set(&mut self, name: impl Into<Name>, value: u64) {
        self.values.insert(name.into(), value);
    }

    /// Sets a counter that was read somewhere else than the rest of the group.
    pub fn set_from(&mut self, name: impl Into<Name>, value: u64, origin: impl Into<Origin>) {
        let name = name.into();
        self.origins.insert(name.clone(), origin.into());
        self.values.insert(name, value);
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.values.get(name).copied()
    }

    pub fn origin_of(&self, name: &str) -> &str {
        self.origins.get(name).unwrap_or(&self.origin)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.values.iter().map(|(name, value)| (name.as_ref(), *value))
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// How far each counter moved since `before`. Those that stood still or are new are left out.
    pub fn rises_since(&self, before: &Counters) -> Counters {
        if self.values == before.values {
            return Counters::default();
        }
        let rises = self.values.iter().filter_map(|(name, &now)| {
            let rise = step(before.get(name)?, now);
            (rise > 0).then(|| (name.clone(), rise))
        });
        Counters { values: rises.collect(), ..Counters::default() }
    }

    /// The same counters, all at zero.
    pub fn zeroed(&self) -> Counters {
        let mut zeroed = self.clone();
        zeroed.values.values_mut().for_each(|value| *value = 0);
        zeroed
    }

    /// Takes in the counters of `other`, with `join` deciding where both have one.
    pub fn merge(&mut self, other: Counters, join: impl Fn(u64, u64) -> u64) {
        if self.origin.is_empty() {
            self.origin = other.origin;
        }
        self.origins.extend(other.origins);
        for (name, value) in other.values {
            self.values.entry(name).and_modify(|own| *own = join(*own, value)).or_insert(value);
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str, u64) -> bool) {
        self.values.retain(|name, value| keep(name, *value));
        self.origins.retain(|name, _| self.values.contains_key(name));
    }
}

/// How far a counter moved between two readings.
pub fn step(before: u64, after: u64) -> u64 {
    const WRAP: u64 = 1 << 32;
    // A larger jump across the top is more likely a reset, and would invent billions of drops.
    const LARGEST_WRAPPED_STEP: u64 = WRAP / 16;
    match after.checked_sub(before) {
        Some(rise) => rise,
        None if before < WRAP && after + WRAP - before <= LARGEST_WRAPPED_STEP => {
            after + WRAP - before
        }
        // Sums over queues or CPUs slip back a little when one of them goes away.
        None if after > before / 2 => 0,
        None => after,
    }
}
