//! The always-on agent: it watches, keeps a flight record, finds incidents and serves HTTP.
//!
//! Each snapshot becomes an `activity`: how far counters rose since the one before. Rises add up,
//! also across restarts, so [`history`] sums any window and gives it to the usual rules.
#![forbid(unsafe_code)]

mod activity;
pub mod config;
mod daemon;
pub mod fleet;
pub mod history;
pub mod http;
pub mod incidents;
mod locking;
mod meter;
mod metrics;
mod notify;
mod recorder;
mod routes;
#[cfg(test)]
mod tests;
pub mod time;
pub mod watch;

pub use daemon::run;
pub use meter::LossKey;
pub use routes::{Hooks, TokenCheck};
