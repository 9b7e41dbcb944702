//! Locks that the loop and the server share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A request that panicked must not stop the watching.
pub fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
