//! What a snapshot could not read, said once however many namespaces it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use dropsleuth_core::report::Unchecked;
use dropsleuth_core::text;

pub const ROOT: &str = "root (run with sudo)";
const MOST_PLACES_NAMED: usize = 3;

#[derive(Debug, Default)]
pub struct Gaps {
    /// The namespaces concerned, by what was missed and what that needs.
    missed: BTreeMap<(&'static str, String), BTreeSet<String>>,
    place: Option<String>,
}

impl Gaps {
    /// Sets the namespace that the next gaps belong to; `None` for the host as a whole.
    pub fn set_place(&mut self, place: Option<String>) {
        self.place = place;
    }

    pub fn add(&mut self, what: &'static str, needs: impl Into<String>) {
        self.missed.entry((what, needs.into())).or_default().extend(self.place.clone());
    }

    /// Turns a failure into a gap.
    pub fn check<T>(&mut self, what: &'static str, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.add(what, needs(&error))).ok()
    }

    pub fn into_unchecked(self) -> Vec<Unchecked> {
        let word = |((what, needs), places): ((&str, String), BTreeSet<String>)| {
            let noun = match places.len() {
                0 => return Unchecked::new(what, needs),
                1 => "namespace",
                _ => "namespaces",
            };
            let places = text::list(places, MOST_PLACES_NAMED);
            Unchecked::new(format!("{what} in {noun} {places}"), needs)
        };
        self.missed.into_iter().map(word).collect()
    }
}

/// What the user must provide to get past an error.
pub fn needs(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::PermissionDenied => privileges().into(),
        _ if error.raw_os_error() == Some(libc::EMFILE) => "more open files (ulimit -n)".into(),
        _ => format!("another try; reading failed with: {error}"),
    }
}

/// Telling root to use sudo would not help.
pub fn privileges() -> &'static str {
    if rustix::process::geteuid().is_root() {
        "root's full privileges (in a container: --privileged --pid=host --network=host)"
    } else {
        ROOT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_source_is_one_gap_however_many_namespaces_miss_it() {
        let mut gaps = Gaps::default();
        for place in ["a", "b", "b", "c", "d", "e"] {
            gaps.set_place(Some(place.into()));
            gaps.add("qdiscs", ROOT);
        }
        let expected = Unchecked::new("qdiscs in namespaces a, b, c and 2 more", ROOT);
        assert_eq!(gaps.into_unchecked(), [expected]);
    }
}
