//! Test traffic that provokes rare loss, measures what it costs, and finds where it happens.
//!
//! Sockets and threads belong to the network namespace of the thread that calls in here.
#![forbid(unsafe_code)]

mod auth;
pub mod case;
pub mod client;
pub mod halo;
pub mod latency;
pub mod limits;
pub mod mesh;
mod net;
pub mod peers;
mod pour;
mod resends;
pub mod server;
pub mod wire;
pub mod witness;

pub use auth::Key;
