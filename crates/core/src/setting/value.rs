//! The values that settings take.

use std::fmt;

use crate::model::CpuSet;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    Number(u64),
    /// The least, usual and largest size, as in `tcp_rmem`.
    Triple([u64; 3]),
    Switch(bool),
    Cpus(CpuSet),
    Word(String),
}

/// Which values a setting takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Number { least: u64, most: u64 },
    Triple,
    Switch,
    Cpus { may_be_empty: bool },
    Word,
}

const NO_CPUS: &str = "none";

impl Kind {
    pub const fn at_least(least: u64) -> Self {
        Kind::Number { least, most: i32::MAX as u64 }
    }

    /// The same kind without bounds: whatever a kernel held must be fit to put back.
    pub fn unbounded(self) -> Self {
        match self {
            Kind::Number { .. } => Kind::Number { least: 0, most: u64::MAX },
            other => other,
        }
    }

    pub fn parse(self, text: &str) -> Option<Value> {
        let text = text.trim().to_ascii_lowercase();
        match self {
            Kind::Number { least, most } => {
                text.parse().ok().filter(|n| (least..=most).contains(n)).map(Value::Number)
            }
            Kind::Triple => {
                let numbers = text.split_whitespace().map(|word| word.parse().ok());
                numbers.collect::<Option<Vec<u64>>>()?.try_into().ok().map(Value::Triple)
            }
            Kind::Switch => match text.as_str() {
                "on" | "true" => Some(Value::Switch(true)),
                "off" | "false" => Some(Value::Switch(false)),
                _ => None,
            },
            Kind::Cpus { may_be_empty } => {
                let list = if text == NO_CPUS { String::new() } else { text.replace(", ", ",") };
                let cpus = CpuSet::from_list(&list)?;
                let is_meant = !cpus.0.is_empty() || may_be_empty && list.is_empty();
                is_meant.then_some(Value::Cpus(cpus))
            }
            Kind::Word => is_word(&text).then_some(Value::Word(text)),
        }
    }
}

/// The name of a governor or an offload.
pub(crate) fn is_word(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    text.len() <= 32 && text.starts_with(char::is_alphabetic) && text.chars().all(is_plain)
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Number { least, most } => write!(f, "a whole number from {least} to {most}"),
            Kind::Triple => f.write_str("three numbers, such as \"4096 131072 6291456\""),
            Kind::Switch => f.write_str("\"on\" or \"off\""),
            Kind::Cpus { .. } => f.write_str("a list of CPUs, such as \"2-3,8\""),
            Kind::Word => f.write_str("one word, such as \"performance\""),
        }
    }
}

impl Value {
    pub fn number(&self) -> Option<u64> {
        match self {
            Value::Number(number) => Some(*number),
            _ => None,
        }
    }

    pub fn cpus(&self) -> Option<&CpuSet> {
        match self {
            Value::Cpus(cpus) => Some(cpus),
            _ => None,
        }
    }

    /// As the files under a device's `queues/` take it: CPUs as a mask.
    pub fn for_sysfs(&self) -> String {
        self.cpus().map_or_else(|| self.to_string(), CpuSet::to_mask)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Number(number) => write!(f, "{number}"),
            Value::Triple([least, usual, most]) => write!(f, "{least} {usual} {most}"),
            Value::Switch(on) => f.write_str(if *on { "on" } else { "off" }),
            Value::Cpus(cpus) if cpus.0.is_empty() => f.write_str(NO_CPUS),
            Value::Cpus(cpus) => write!(f, "{cpus}"),
            Value::Word(word) => f.write_str(word),
        }
    }
}
