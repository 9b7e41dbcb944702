//! Counter names that only the running kernel knows, stored once for all snapshots.

use std::collections::HashSet;
use std::sync::{LazyLock, Mutex, PoisonError};

use dropsleuth_core::model::Name;

/// Bounds the memory that is never given back.
const MOST_NAMES: usize = 50_000;

static NAMES: LazyLock<Mutex<HashSet<&'static str>>> = LazyLock::new(Mutex::default);

pub fn intern(name: &str) -> Name {
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = names.get(name) {
        return Name::Borrowed(known);
    }
    if names.len() >= MOST_NAMES {
        return Name::Owned(name.to_owned());
    }
    let stored: &'static str = Box::leak(name.into());
    names.insert(stored);
    Name::Borrowed(stored)
}
