//! Replaces addresses, MACs and host names: the same one always by the same stand-in.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::Recording;
use crate::report::Cause;

/// Stand-ins come from the ranges set aside for benchmarks and for documentation.
const FIRST_IPV4: u32 = 0xc612_0001;
const FIRST_IPV6: u128 = (0x2001_0db8 << 96) + 1;
/// Hosts with these names give nothing away, and reports use the words themselves.
const COMMON_WORDS: &[&str] =
    &["client", "host", "localhost", "node", "router", "server", "sender", "receiver", "vm"];
/// Keys whose values name a host or a guest.
const NAMING_KEYS: &[&str] = &["host", "target", "vm"];
/// Keys whose plain words are our own, even on a host that is called `udp` or `live`.
const OWN_WORD_KEYS: &[&str] = &[
    "audience",
    "confidence",
    "direction",
    "kind",
    "range_from",
    "ring",
    "role",
    "severity",
    "source",
];

#[derive(Debug, Default)]
pub struct Redactor {
    addresses: HashMap<IpAddr, usize>,
    macs: HashMap<String, usize>,
    /// In lower case; a full name and its first label share a number.
    names: HashMap<String, usize>,
    hosts: usize,
}

impl Redactor {
    /// A copy with every string redacted.
    pub fn copy<T: Serialize + DeserializeOwned>(&mut self, original: &T) -> serde_json::Result<T> {
        let mut value = serde_json::to_value(original)?;
        self.json(&mut value);
        serde_json::from_value(value)
    }

    pub fn json(&mut self, value: &mut Value) {
        visit(value, false, &mut |text, names_a_host| {
            if names_a_host {
                self.learn_host(text);
            }
        });
        visit(value, false, &mut |text, names_a_host| {
            let known = self.names.get(&text.to_lowercase()).filter(|_| names_a_host).copied();
            *text = known.map_or_else(|| self.text(text), stand_in_host);
        });
    }

    pub fn learn_hosts(&mut self, recording: &Recording) {
        let targets = recording.measurements.iter().map(|measurement| &measurement.target);
        targets.chain([&recording.host.name]).flatten().for_each(|name| self.learn_host(name));
    }

    /// Host names have no shape to know them by, so only those that were learnt are replaced.
    pub fn learn_host(&mut self, name: &str) {
        let name = name.to_lowercase();
        let is_address = name.contains(':') || name.parse::<IpAddr>().is_ok();
        if is_address || name.is_empty() || self.names.contains_key(&name) {
            return;
        }
        let short = name.split('.').next().unwrap_or_default().to_owned();
        let number = self.names.get(&short).copied().unwrap_or_else(|| {
            self.hosts += 1;
            self.hosts
        });
        self.names.extend([(short, number), (name, number)]);
    }

    pub fn text(&mut self, text: &str) -> String {
        let is_inside = |c: char| c.is_alphanumeric() || matches!(c, '.' | ':' | '-');
        let mut redacted = String::with_capacity(text.len());
        for piece in text.split_inclusive(|c| !is_inside(c)) {
            let word = piece.trim_end_matches(|c| !is_inside(c));
            self.word(word, 0, &mut redacted);
            redacted.push_str(&piece[word.len()..]);
        }
        redacted
    }

    /// Tries the word whole, then without what ends it, then in parts, at ever finer separators.
    fn word(&mut self, word: &str, depth: usize, out: &mut String) {
        const SEPARATORS: [char; 3] = [':', '-', '.'];
        const LONGEST_ADDRESS: usize = 64;
        // On a host called `firewall`, `firewall-drop` is still a cause.
        if Cause::ALL.iter().any(|cause| cause.name() == word.trim_end_matches(['.', ':'])) {
            return out.push_str(word);
        }
        // An address may be followed by a port or a full stop, and may follow a label such as `addr:`.
        let ends = word.rmatch_indices(['.', ':']).map(|(at, _)| at).take(2);
        let label = word.find(':').map(|at| at + 1).filter(|&at| {
            word[..at].contains(|c: char| c.is_alphabetic() && !c.is_ascii_hexdigit())
        });
        for end in [word.len()].into_iter().chain(ends) {
            for start in [0]
                .into_iter()
                .chain(label)
                .filter(|&start| start < end && end - start <= LONGEST_ADDRESS)
            {
                if let Some(stand_in) = self.stand_in(&word[start..end]) {
                    self.word(&word[..start], depth, out);
                    out.push_str(&stand_in);
                    return self.word(&word[end..], depth.max(1), out);
                }
            }
        }
        let Some(&separator) = SEPARATORS.get(depth) else { return out.push_str(word) };
        for (index, part) in word.split(separator).enumerate() {
            out.extend((index > 0).then_some(separator));
            self.word(part, depth + 1, out);
        }
    }

    fn stand_in(&mut self, word: &str) -> Option<String> {
        let lower = word.to_lowercase();
        if let Ok(address) = word.parse::<IpAddr>() {
            return Some(
                self.address(address.to_canonical())
                    .map_or(word.to_owned(), |address| address.to_string()),
            );
        }
        let octets: Vec<&str> = lower.split([':', '-']).collect();
        if octets.len() == 6
            && octets.iter().all(|octet| octet.len() <= 2 && u8::from_str_radix(octet, 16).is_ok())
        {
            let is_special = octets.iter().all(|octet| *octet == "ff")
                || octets.iter().all(|octet| *octet == "00");
            let next = self.macs.len() + 1;
            let [_, a, b, c] =
                (*self.macs.entry(octets.join(":")).or_insert(next) as u32).to_be_bytes();
            return Some(if is_special {
                word.to_owned()
            } else {
                format!("02:00:00:{a:02x}:{b:02x}:{c:02x}")
            });
        }
        let (short, domain) = lower.split_once('.').unwrap_or((&lower, ""));
        let is_full_name = domain.contains('.') || self.names.contains_key(&lower);
        let number = self
            .names
            .get(short)
            .filter(|_| is_full_name && !COMMON_WORDS.contains(&lower.as_str()))?;
        Some(stand_in_host(*number))
    }

    /// `None` for addresses that are the same everywhere.
    fn address(&mut self, address: IpAddr) -> Option<IpAddr> {
        let is_mask = matches!(address, IpAddr::V4(v4) if v4.octets()[0] == 255);
        if address.is_loopback() || address.is_unspecified() || address.is_multicast() || is_mask {
            return None;
        }
        let next = self.addresses.len();
        let number = *self.addresses.entry(address).or_insert(next);
        Some(match address {
            IpAddr::V4(_) => Ipv4Addr::from(FIRST_IPV4.wrapping_add(number as u32)).into(),
            IpAddr::V6(_) => Ipv6Addr::from(FIRST_IPV6 + number as u128).into(),
        })
    }
}

fn stand_in_host(number: usize) -> String {
    format!("host-{number}")
}

fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_lowercase() || matches!(c, '-' | '_'))
}

fn visit(value: &mut Value, names_a_host: bool, action: &mut impl FnMut(&mut String, bool)) {
    match value {
        Value::String(text) => action(text, names_a_host),
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, false, action)),
        Value::Object(fields) => {
            for (key, field) in fields {
                if OWN_WORD_KEYS.contains(&key.as_str()) && field.as_str().is_some_and(is_plain) {
                    continue;
                }
                let is_name = NAMING_KEYS.contains(&key.as_str()) || names_a_host && key == "name";
                visit(field, is_name, action);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_thing_gets_the_same_stand_in_however_it_is_written() {
        let mut redactor = Redactor::default();
        redactor.learn_host("DB-7.corp.example");
        for (text, redacted) in [
            ("udp 10.1.2.3:53 > 10.9.9.9.443.", "udp 198.18.0.1:53 > 198.18.0.2.443."),
            (
                "inet addr:10.1.2.3/24 Mask:255.255.255.0",
                "inet addr:198.18.0.1/24 Mask:255.255.255.0",
            ),
            (
                "[fd00::7]:80, FD00:0::7: 0.0.0.0:53 ::1",
                "[2001:db8::3]:80, 2001:db8::3: 0.0.0.0:53 ::1",
            ),
            ("FA:16:3E:00:11:22 is fa-16-3e-00-11-22.", "02:00:00:00:00:01 is 02:00:00:00:00:01."),
            ("root@db-7:~# ping db-7.corp.example", "root@host-1:~# ping host-1"),
            (
                "Linux 5.14.0-70.13.1.el9 at 12:30:45, db-70",
                "Linux 5.14.0-70.13.1.el9 at 12:30:45, db-70",
            ),
        ] {
            assert_eq!(redactor.text(text), redacted);
        }
    }
}
