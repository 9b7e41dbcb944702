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

impl Socket {
    /// Takes over the facts of a later sighting, but keeps the fullest queue.
    pub fn learn(&mut self, newer: &Socket) {
        self.kind = newer.kind;
        self.origin.clone_from(&newer.origin);
        self.queued = self.queued.max(newer.queued);
        learn_fields!(self, newer: inode, local, remote, owner, limit, drops);
    }

    /// `udp 0.0.0.0:53`, or `tcp 10.0.0.1:80 < 10.0.0.2:40312` for a connection.
    pub fn label(&self) -> Option<String> {
        let protocol = if self.kind == SocketKind::Udp { "udp" } else { "tcp" };
        Some(match self.remote.filter(|remote| remote.port() != 0) {
            Some(remote) => format!("{protocol} {} < {remote}", self.local?),
            None => format!("{protocol} {}", self.local?),
        })
    }
}
