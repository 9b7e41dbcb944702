//! The counters of dropping rules in `nft list ruleset`.

use std::collections::{HashMap, HashSet};

use dropsleuth_core::model::Listing;

use crate::text::block::{Block, Reader, Row};
use crate::text::words::{after, integer, only_if};

const VERDICTS: &[&str] = &["accept", "return", "jump", "goto", "queue", "vmap"];

#[derive(Default)]
pub struct Nft {
    table: String,
    chain: String,
    /// Open braces.
    depth: usize,
    /// A rule of this chain lets packets leave it, or counts its drops itself.
    has_exit: bool,
    /// The table's chains that drop all that enters them, without counting it.
    dead_ends: HashSet<String>,
    /// Counted jumps, by the chain that they lead to, which may be listed later.
    jumps: HashMap<String, Vec<(Listing, String, u64)>>,
}

impl Reader for Nft {
    fn read(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        match row.words[..] {
            ["table", family, name, "{", ..] => {
                *self = Self { table: format!("{family} {name} "), ..Self::default() };
            }
            ["chain", name, "{", ..] => (self.chain, self.has_exit) = (name.to_owned(), false),
            _ => {
                only_if(self.depth > 0 || row.text.contains("counter packets "))?;
                self.rule(block, row);
            }
        }
        let braces = |brace| row.text.matches(brace).count();
        self.depth = (self.depth + braces('{')).saturating_sub(braces('}'));
        Some(())
    }
}

impl Nft {
    fn rule(&mut self, block: &mut Block, row: &Row) {
        // Comments and log prefixes may hold any word.
        let bare: Vec<&str> =
            row.text.split('"').step_by(2).flat_map(str::split_whitespace).collect();
        let drops =
            bare.iter().any(|word| matches!(*word, "drop" | "reject")) && !bare.contains(&"vmap");
        let counter = row.words.windows(5).position(|it| it[..2] == ["counter", "packets"]);
        let packets = counter.and_then(|at| integer(row.words[at + 2]));
        if let Some((at, packets)) = counter.zip(packets) {
            let rule = [&row.words[..at], &row.words[at + 5..]].concat().join(" ");
            let name = format!("nft {}{}: {rule}", self.table, self.chain);
            let is_invalid = bare.windows(3).any(|it| it == ["ct", "state", "invalid"]);
            let listing = if is_invalid { Listing::InvalidRule } else { Listing::DroppingRule };
            let target = after(&bare, "jump").or(after(&bare, "goto"));
            if drops || target.is_some_and(|chain| self.dead_ends.contains(chain)) {
                block.count_listed(listing, None, &name, packets);
            } else if let Some(chain) = target {
                self.jumps.entry(chain.to_owned()).or_default().push((listing, name, packets));
            }
        } else if matches!(bare.first(), Some(&("drop" | "reject"))) && !self.has_exit {
            self.dead_ends.insert(self.chain.clone());
            for (listing, name, packets) in self.jumps.remove(&self.chain).unwrap_or_default() {
                block.count_listed(listing, None, &name, packets);
            }
        } else if drops || row.text.contains("policy drop") {
            block.facts.assume("nftables rules and policies without `counter` may drop packets too, and show none of them.");
        }
        self.has_exit |=
            drops && packets.is_some() || bare.iter().any(|word| VERDICTS.contains(word));
    }
}
