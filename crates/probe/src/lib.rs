//! Test traffic that provokes rare loss, measures what it costs, and finds where it happens.
//!
//! Sockets and threads belong to the network namespace of the thread that calls in here.
//!
//! ```no_run
//! use std::time::Duration;
//! use dropsleuth_probe::client::bulk;
//! use dropsleuth_probe::server::{Server, ServerOptions};
//!
//! # fn main() -> anyhow::Result<()> {
//! let server = Server::start("127.0.0.1:0".parse()?, ServerOptions::default())?;
//! for way in bulk::quick(server.address(), Duration::from_secs(1))?.directions {
//!     println!("{} bit/s, lossy: {}", way.bits_per_second, way.is_lossy());
//! }
//! # Ok(()) }
//! ```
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
