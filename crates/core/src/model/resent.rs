//! What TCP had to send again, and to whom.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::NetnsId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resent {
    pub netns: NetnsId,
    pub peer: IpAddr,
    /// The peer's; unset where this end is the server.
    pub port: Option<u16>,
    pub what: Resending,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resending {
    /// A client's SYN.
    Opening,
    Data,
    /// Data, after an earlier timeout had brought no answer either.
    Stalled,
    /// A FIN without data.
    Closing,
}
