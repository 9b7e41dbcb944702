//! `fleet` as a user runs it, against real agents, exporters and databases on loopback.

mod live;
mod newer;
mod servers;
mod shipped;
mod stored;
#[path = "../support/mod.rs"]
mod support;
