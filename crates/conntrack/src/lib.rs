//! Connection tables and NAT port allocators, and a simulator that runs them on the same load.
//!
//! [`table`] and [`nat`] are real data structures that need nothing else in this crate. To use or
//! port the table that needs no collector, start at [`table::Lazy`].
#![forbid(unsafe_code)]

pub mod load;
pub mod nat;
pub mod sim;
pub mod table;

/// A time or a length of time. The caller keeps the clock, which must not run backwards.
pub type Nanos = u64;

pub const SECOND: Nanos = 1_000_000_000;

pub fn seconds(time: Nanos) -> f64 {
    time as f64 / SECOND as f64
}
