//! The trait, or pair of traits, that best tells two groups of hosts apart.
//!
//! Among enough traits some always match by luck. So a match must pass Fisher's exact test after its
//! chance is multiplied by the number of matches that could have been tried.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Trait;

const GREATEST_CHANCE: f64 = 0.01;
/// Of the losing hosts, at least this share must have the traits.
const LEAST_SHARE: f64 = 0.75;
/// Pairs are made of so many traits, the rarest first.
const MOST_CANDIDATES: usize = 24;
/// Every host has one of these; where none is known, the host is left out of the comparison.
const UNIVERSAL: [&str; 5] = ["kernel", "driver", "os", "model", "firmware"];

#[derive(Debug, Clone, Serialize)]
pub struct Shared {
    #[serde(serialize_with = "super::by_name")]
    pub traits: BTreeSet<Trait>,
    pub losing: usize,
    pub losing_with: usize,
    pub others: usize,
    pub others_with: usize,
    /// How often so good a match would turn up by luck, allowing for all that was tried.
    pub chance: f64,
}

/// For each host, whether it has a trait; `None` when that is not known.
type Column = Vec<Option<bool>>;

/// Each host comes with whether it is losing. `searches` is how many of these are made in all.
pub fn find(hosts: &[(&BTreeSet<Trait>, bool)], searches: usize) -> Option<Shared> {
    let losing = hosts.iter().filter(|(_, is_losing)| *is_losing).count();
    if losing < 2 || losing == hosts.len() {
        return None;
    }
    let mut uses: BTreeMap<&Trait, (usize, usize)> = BTreeMap::new();
    for (traits, is_losing) in hosts {
        for it in *traits {
            let (all, of_losing) = uses.entry(it).or_default();
            (*all, *of_losing) = (*all + 1, *of_losing + usize::from(*is_losing));
        }
    }
    uses.retain(|_, (all, _)| (2..hosts.len()).contains(all));
    let singles = uses.len() as f64;
    let is_common = |with: usize| with as f64 >= LEAST_SHARE * losing as f64;
    let mut common: Vec<_> = uses.into_iter().filter(|(_, uses)| is_common(uses.1)).collect();
    common.sort_by_key(|(_, (all, _))| *all);
    let columns: Vec<_> =
        common.iter().take(MOST_CANDIDATES).map(|(it, _)| (*it, column(hosts, it))).collect();

    let ln_factorial = ln_factorials(hosts.len());
    let mut best: Option<(f64, Shared, Column)> = None;
    for (index, (one, first)) in columns.iter().enumerate() {
        for (other, second) in &columns[index..] {
            let both = first.iter().zip(second).map(|(a, b)| a.zip(*b).map(|(a, b)| a && b));
            let both: Column = both.collect();
            let mut found = tally(hosts, &both);
            let tried = if one == other { singles } else { singles * singles };
            let ln_chance = ln_fisher(&found, &ln_factorial) + (tried * searches as f64).ln();
            let is_rare_elsewhere =
                2 * found.others_with * found.losing <= found.losing_with * found.others;
            let bar = best.as_ref().map_or(GREATEST_CHANCE.ln(), |best| best.0);
            if is_common(found.losing_with) && is_rare_elsewhere && ln_chance < bar {
                found.traits = [*one, *other].into_iter().cloned().collect();
                found.chance = ln_chance.exp();
                best = Some((ln_chance, found, both));
            }
        }
    }
    let (_, mut found, matched) = best?;
    // Traits that pick out the very same hosts cannot be told apart, so all are named.
    let twins = columns.iter().filter(|(_, column)| *column == matched);
    found.traits.extend(twins.map(|(it, _)| (*it).clone()));
    Some(found)
}

fn column(hosts: &[(&BTreeSet<Trait>, bool)], wanted: &Trait) -> Column {
    let is_universal = UNIVERSAL.contains(&wanted.0.as_str());
    let is_known =
        |traits: &BTreeSet<Trait>| !is_universal || traits.iter().any(|it| it.0 == wanted.0);
    hosts.iter().map(|(traits, _)| is_known(traits).then(|| traits.contains(wanted))).collect()
}

fn tally(hosts: &[(&BTreeSet<Trait>, bool)], column: &Column) -> Shared {
    let mut cells = [[0; 2]; 2];
    for ((_, is_losing), has) in hosts.iter().zip(column) {
        if let Some(has) = has {
            cells[usize::from(*is_losing)][usize::from(*has)] += 1;
        }
    }
    let [[others_without, others_with], [losing_without, losing_with]] = cells;
    Shared {
        traits: BTreeSet::new(),
        losing: losing_with + losing_without,
        losing_with,
        others: others_with + others_without,
        others_with,
        chance: 1.0,
    }
}

fn ln_factorials(most: usize) -> Vec<f64> {
    let sums = (0..=most).scan(0.0, |sum, n| {
        *sum += (n.max(1) as f64).ln();
        Some(*sum)
    });
    sums.collect()
}

/// The logarithm of the chance that hosts drawn at random would have the traits at least as often.
fn ln_fisher(found: &Shared, ln_factorial: &[f64]) -> f64 {
    let choose = |n: usize, k: usize| ln_factorial[n] - ln_factorial[k] - ln_factorial[n - k];
    let (all, with) = (found.losing + found.others, found.losing_with + found.others_with);
    let exactly =
        |k| choose(with, k) + choose(all - with, found.losing - k) - choose(all, found.losing);
    let first = exactly(found.losing_with);
    let tail = found.losing_with..=with.min(found.losing);
    first + tail.map(|k| (exactly(k) - first).exp()).sum::<f64>().ln()
}
