//! The counters of dropping rules in `iptables -vnL`, `iptables-save -c` and `iptables -vS`.

use dropsleuth_core::model::Listing;

use crate::text::block::{Block, Reader, Row};
use crate::text::words::{after, integer, only_if, scaled};

#[derive(Default)]
pub struct Iptables {
    /// The chain whose rules `-L` is listing.
    chain: Option<String>,
    /// `--line-numbers` puts a column first.
    is_numbered: bool,
    /// The table that `iptables-save` is listing.
    table: Option<String>,
}

impl Reader for Iptables {
    fn read(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        let words = &row.words[..];
        match *words {
            ["Chain", chain, kind, ref rest @ ..] if kind.starts_with('(') => {
                self.chain = Some(chain.to_owned());
                if let ["DROP", packets, ..] = *rest {
                    self.count(block, &[chain, "policy", "DROP"], packets)?;
                }
            }
            ["num", "pkts", "bytes", "target", ..] | ["pkts", "bytes", "target", ..] => {
                self.is_numbered = words[0] == "num";
            }
            [table @ ("*filter" | "*nat" | "*mangle" | "*raw" | "*security")] => {
                self.table = Some(table[1..].to_owned());
            }
            ["COMMIT"] => drop(self.table.take()?),
            [chain, policy, counters] if chain.starts_with(':') => {
                let packets = bracketed(counters)?;
                if policy == "DROP" {
                    self.count(block, &[&chain[1..], "policy", "DROP"], packets)?;
                }
            }
            [counters, "-A", ref rule @ ..] => self.saved(block, rule, bracketed(counters)?)?,
            ["-A" | "-P", ..] => {
                let at = words.iter().position(|word| *word == "-c")?;
                let rule = [&words[1..at], words.get(at + 3..)?].concat();
                match rule[..] {
                    [chain, "DROP"] => {
                        self.count(block, &[chain, "policy", "DROP"], words[at + 1])?
                    }
                    _ => self.saved(block, &rule, words[at + 1])?,
                }
            }
            _ => self.listed(block, words)?,
        }
        Some(())
    }
}

impl Iptables {
    fn saved(&self, block: &mut Block, rule: &[&str], packets: &str) -> Option<()> {
        match after(rule, "-j") {
            Some("DROP" | "REJECT") => self.count(block, rule, packets),
            _ => Some(()),
        }
    }

    fn listed(&self, block: &mut Block, words: &[&str]) -> Option<()> {
        // An excerpt has no heading to tell of line numbers, but no target is a number.
        let is_numbered = self.is_numbered
            || words.len() > 8
                && scaled(words[2], 1000.0).is_some()
                && matches!(words[3], "DROP" | "REJECT");
        let [packets, bytes, ref rule @ ..] = words[usize::from(is_numbered)..] else {
            return None;
        };
        let has_options = rule.iter().take(3).any(|word| *word == "--");
        only_if(rule.len() >= 5 && (has_options || self.chain.is_some()))?;
        scaled(packets, 1000.0).and(scaled(bytes, 1000.0))?;
        if matches!(rule[0], "DROP" | "REJECT") {
            let says = |word: &&str| *word != "--";
            let rule: Vec<&str> = self
                .chain
                .as_deref()
                .into_iter()
                .chain(rule.iter().copied().filter(says))
                .collect();
            self.count(block, &rule, packets)?;
        }
        Some(())
    }

    fn count(&self, block: &mut Block, rule: &[&str], packets: &str) -> Option<()> {
        let value = scaled(packets, 1000.0)?;
        if integer(packets).is_none() {
            block
                .facts
                .assume("iptables rounded its larger counters; with -x it prints them exactly.");
        }
        let is_invalid =
            rule.windows(2).any(|pair| pair[0].ends_with("state") && pair[1] == "INVALID")
                && !rule.contains(&"!");
        let listing = if is_invalid { Listing::InvalidRule } else { Listing::DroppingRule };
        let table = self.table.as_ref().map(|table| format!("{table} ")).unwrap_or_default();
        let is_ipv6 = block.command.runs("ip6tables") + block.command.runs("ip6tables-save") > 0;
        let tool = if is_ipv6 { "ip6tables" } else { "iptables" };
        block.count_listed(listing, None, &format!("{tool} {table}{}", rule.join(" ")), value);
        Some(())
    }
}

/// The packets of `[12:3456]`.
fn bracketed(word: &str) -> Option<&str> {
    let (packets, bytes) = word.strip_prefix('[')?.strip_suffix(']')?.split_once(':')?;
    integer(packets).and(integer(bytes)).map(|_| packets)
}
