//! A socket and its receive queue.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Origin, Process};

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum SocketKind {
    #[default]
    Udp,
    Tcp,
    TcpListener,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Socket {
    pub kind: SocketKind,
    /// Unset for a socket without a file, such as a connection that was not yet accepted.
    pub inode: Option<u64>,
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    pub owner: Option<Process>,
    /// Bytes charged to the receive buffer; for a listener, connections waiting to be accepted.
    pub queued: Option<u64>,
    /// The receive buffer in bytes; for a listener, its backlog.
    pub limit: Option<u64>,
    /// Packets dropped at this socket since it was opened, for any reason; 32 bits wide.
    pub drops: Option<u64>,
    pub origin: Origin,
}
