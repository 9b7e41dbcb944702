//! Just enough of C, as the kernel lays it out, to tell functions apart.

use std::collections::{BTreeMap, BTreeSet};

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

pub fn is_comment(line: &str) -> bool {
    let line = line.trim();
    line == "*" || ["/*", "* ", "*/", "//"].iter().any(|start| line.starts_with(start))
}

/// The names that stand before an opening parenthesis.
fn called(line: &str) -> impl Iterator<Item = &str> {
    let before = line.match_indices('(').map(|(at, _)| &line[..at]);
    let ends_in_name =
        |text: &&str| text.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    before.filter(ends_in_name).filter_map(|text| words(text).last())
}

/// The function whose definition begins on this line.
pub fn defined_by(line: &str) -> Option<&str> {
    let is_at_margin = line.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    let name = called(line).find(|name| name.contains(|c: char| c.is_ascii_lowercase()));
    name.filter(|_| is_at_margin && !line.trim_end().ends_with(';'))
}

/// Each function of a file, with the functions that it calls.
pub fn functions(source: &str) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut functions: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    let mut current = None;
    for line in source.lines().filter(|line| !is_comment(line)) {
        if line.starts_with('}') {
            current = None;
        } else if let Some(name) = defined_by(line) {
            current = Some(name);
        } else if let Some(name) = current {
            functions.entry(name).or_default().extend(called(line));
        }
    }
    functions
}
