//! One form for nftables' and iptables' rules.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::condition::Condition;
use crate::model::{DropRule, Insertion, RuleId};
use crate::text::shell_word;

/// Netfilter's numbers for protocol families.
pub mod family {
    pub const INET: u8 = 1;
    pub const IPV4: u8 = 2;
    pub const ARP: u8 = 3;
    pub const NETDEV: u8 = 5;
    pub const BRIDGE: u8 = 7;
    pub const IPV6: u8 = 10;
}

#[derive(Debug, Default)]
pub struct Ruleset {
    pub chains: Vec<Chain>,
}

#[derive(Debug, Default)]
pub struct Chain {
    pub legacy: bool,
    pub family: u8,
    pub table: String,
    pub name: String,
    pub hook: Option<Hook>,
    /// A base chain's last rule is its policy.
    pub rules: Vec<Rule>,
}

#[derive(Debug, Clone, Copy)]
pub struct Hook {
    pub number: u32,
    pub priority: i32,
    pub is_nat: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Rule {
    /// Set by [`Ruleset::identify`], for those that drop.
    pub id: RuleId,
    pub position: Position,
    pub conditions: Vec<Condition>,
    pub action: Action,
    /// Its counter, if that counts just the packets that the action is taken on.
    pub packets: Option<u64>,
    pub comment: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Position {
    #[default]
    Policy,
    Handle(u64),
    Number(usize),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Action {
    #[default]
    Continue,
    Accept,
    /// With the word for it.
    Drop(&'static str),
    Return,
    /// To this index of [`Ruleset::chains`].
    Jump(usize),
    Goto(usize),
}

impl Rule {
    /// For an action that is taken or not for reasons that are out of sight.
    pub fn perhaps(&mut self, action: Action) {
        self.conditions.push(Condition::UNKNOWN);
        self.packets = None;
        self.action = action;
    }
}

impl Ruleset {
    pub fn dropping(&self) -> impl Iterator<Item = (&Chain, &Rule)> {
        let rules =
            self.chains.iter().flat_map(|chain| chain.rules.iter().map(move |r| (chain, r)));
        rules.filter(|(_, rule)| matches!(rule.action, Action::Drop(_)))
    }

    /// Handles are used again after a reload and numbers shift, so the contents are part of the id.
    pub fn identify(&mut self) {
        let mut taken = HashSet::new();
        for Chain { legacy, family, table, name, rules, .. } in &mut self.chains {
            for rule in rules.iter_mut().filter(|rule| matches!(rule.action, Action::Drop(_))) {
                let mut hasher = DefaultHasher::new();
                (&legacy, &family, &table, &name).hash(&mut hasher);
                (&rule.conditions, rule.action, &rule.comment).hash(&mut hasher);
                match rule.position {
                    Position::Handle(handle) => handle.hash(&mut hasher),
                    other => (other == Position::Policy).hash(&mut hasher),
                }
                rule.id = hasher.finish();
                while !taken.insert(rule.id) {
                    rule.id = rule.id.wrapping_add(1);
                }
            }
        }
    }
}

impl Chain {
    pub fn describe(&self, rule: &Rule, packets: Option<u64>) -> DropRule {
        let (table, chain) = (shell_word(&self.table), shell_word(&self.name));
        let (tool, listing, insertion) = if self.legacy {
            let tool = if self.family == family::IPV6 { "ip6tables" } else { "iptables" };
            let tool = format!("{tool}-legacy");
            let listing = format!("{tool} -t {table} -L {chain} -nv --line-numbers");
            let insertion = Insertion::Iptables(format!("{tool} -t {table} -I {chain}"));
            (tool, listing, insertion)
        } else {
            let family = self.family_name();
            let listing = format!("nft -a list chain {family} {table} {chain}");
            let insertion = Insertion::Nft(format!("nft insert rule {family} {table} {chain}"));
            (format!("nft {family}"), listing, insertion)
        };
        let position = match rule.position {
            Position::Policy => "policy".to_owned(),
            Position::Handle(handle) => format!("handle {handle}"),
            Position::Number(number) => format!("rule {number}"),
        };
        let mut words: Vec<_> = rule.conditions.iter().filter_map(Condition::text).collect();
        words.dedup();
        if let Action::Drop(word) = rule.action {
            words.push(word.to_owned());
        }
        words.extend(rule.comment.as_ref().map(|comment| format!("comment {comment:?}")));
        DropRule {
            id: rule.id,
            name: format!("{tool} {} {} {position}", self.table, self.name),
            text: words.join(" "),
            listing,
            insertion: Some(insertion),
            packets,
            only_invalid: rule.conditions.iter().any(Condition::is_only_invalid),
            example: None,
        }
    }

    fn family_name(&self) -> &'static str {
        match self.family {
            family::IPV4 => "ip",
            family::IPV6 => "ip6",
            family::ARP => "arp",
            family::NETDEV => "netdev",
            family::BRIDGE => "bridge",
            _ => "inet",
        }
    }
}
