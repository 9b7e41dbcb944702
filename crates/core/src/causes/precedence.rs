//! The order in which causes claim evidence, from what each says of the others.

use super::Rule;

/// Every rule comes after those of an earlier turn, and after those that outrank it.
pub fn in_order_of_claims<'r>(rules: impl Iterator<Item = &'r Rule>) -> Vec<&'r Rule> {
    let mut waiting: Vec<_> = rules.collect();
    let mut ordered = Vec::new();
    while !waiting.is_empty() {
        let is_free = |rule: &&Rule| {
            waiting
                .iter()
                .all(|other| other.turn >= rule.turn && !other.outranks.contains(&rule.cause))
        };
        let next = waiting.iter().position(is_free).expect("no causes outrank each other");
        ordered.push(waiting.remove(next));
    }
    ordered
}
