//! HTTP: the agent's small server, and a client for agents, Prometheus and webhooks.

pub mod client;
pub(crate) mod server;
mod tls;

pub use tls::Tls;
