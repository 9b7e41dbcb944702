//! Names of hosts, guests and sites. They have no shape to know them by, so they must be learnt.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

/// These names give nothing away, and reports use the words themselves.
const COMMON_WORDS: &[&str] =
    &["client", "host", "localhost", "node", "router", "server", "sender", "receiver", "vm"];
const LONGEST_DNS_NAME: usize = 253;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Host,
    Site,
}

#[derive(Debug, Default)]
pub struct Names {
    /// By name in lower case; a full name and its first label share one.
    stand_ins: HashMap<String, String>,
    /// For each first word of a name, the length of the longest name that begins with it.
    longest: HashMap<String, usize>,
    /// Those of known hosts, with the leading dot. Any other name in them is a host's too.
    domains: HashSet<String>,
    counts: [usize; 2],
}

impl Names {
    pub fn learn(&mut self, name: &str, kind: Kind) {
        let is_address = name.parse::<IpAddr>().is_ok();
        let name = normal(name);
        // A number or a single letter cannot be told from a count or an article.
        let is_telling =
            |name: &str| name.chars().count() > 1 && name.contains(char::is_alphabetic);
        if is_address || !is_telling(&name) || self.stand_ins.contains_key(&name) {
            return;
        }
        let (short, domain) = name.split_at(name.find('.').unwrap_or(name.len()));
        let stand_in = self.stand_ins.get(short).cloned().unwrap_or_else(|| {
            self.counts[kind as usize] += 1;
            format!("{}-{}", ["host", "site"][kind as usize], self.counts[kind as usize])
        });
        if domain.matches('.').count() > 1 {
            self.domains.insert(domain.to_owned());
        }
        let quoted_for_a_shell = name.replace('\'', r"'\''");
        for spelling in [short, &name, &quoted_for_a_shell].into_iter().filter(|it| is_telling(it))
        {
            let longest = self.longest.entry(first_word(spelling).to_owned()).or_default();
            *longest = spelling.len().max(*longest);
            self.stand_ins.insert(spelling.to_owned(), stand_in.clone());
        }
    }

    /// For text that is known to be a name, and nothing else.
    pub fn exactly(&self, name: &str) -> Option<String> {
        self.stand_ins.get(&normal(name)).cloned()
    }

    /// The length of the name that begins the word `text`, and what to put in its place.
    pub fn at_word(&mut self, text: &str) -> Option<(usize, String)> {
        let dns_name = dns_name(text).to_lowercase();
        if dns_name.match_indices('.').any(|(at, _)| self.domains.contains(&dns_name[at..])) {
            self.learn(&dns_name, Kind::Host);
        }
        let longest = *self.longest.get(&first_word(text).to_lowercase())?;
        let ends = (1..=longest.min(text.len())).rev();
        let mut ends = ends.filter(|&end| {
            text.get(end..).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
        });
        ends.find_map(|end| {
            let name = text[..end].to_lowercase();
            let stand_in = self.stand_ins.get(&name).filter(|_| !COMMON_WORDS.contains(&&*name))?;
            // One more label may be a file's ending; two are a domain.
            let rest = self::dns_name(&text[end..]);
            let has_domain = rest.starts_with('.') && rest.matches('.').count() > 1;
            Some((if has_domain { end + rest.len() } else { end }, stand_in.clone()))
        })
    }
}

fn normal(name: &str) -> String {
    name.trim_matches(|c: char| !c.is_alphanumeric()).to_lowercase()
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default()
}

fn dns_name(text: &str) -> &str {
    let fits = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    text[..text.bytes().take(LONGEST_DNS_NAME).take_while(fits).count()].trim_end_matches('.')
}
