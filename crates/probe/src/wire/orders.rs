//! What a trusted caller may have a server do with other servers, and what comes of it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// Another server, which has to confirm that it knows the session.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Target {
    pub index: u16,
    pub address: SocketAddr,
    pub session: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    /// UDP, of 64 bytes.
    Small,
    /// UDP, as large as a full TCP segment.
    Full,
    /// Back-to-back TCP segments, which offloads merge.
    Burst,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Small, Self::Full, Self::Burst];

    /// The flow that the receiver counts a sender's datagrams under.
    pub fn flow(self, sender: u16) -> u16 {
        sender.wrapping_mul(2) | u16::from(self == Self::Full)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MeshOrder {
    pub own: u16,
    pub targets: Vec<Target>,
    /// Datagrams a second of each size to each target.
    pub rate: u32,
}

/// What went to one target.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sent {
    pub to: u16,
    pub unconfirmed: Option<Unconfirmed>,
    pub small: u64,
    pub full: u64,
    pub bursts: u64,
    pub segments: u64,
    /// The serial and the segments of each burst in which something was sent again.
    pub doubtful: Vec<(u16, u16)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unconfirmed {
    Silent,
    Failed(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HaloOrder {
    pub own: u16,
    pub neighbours: Vec<Target>,
    pub compute_us: u32,
    /// Steps that are not measured, in which the ranks fall into line.
    pub warm_up: u16,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RankLog {
    /// For each step, how long the exchange took.
    pub waits_us: Vec<u32>,
    pub computing_us: u64,
    /// Needed retransmissions of this rank's sockets.
    pub lost: u32,
    pub timer_us: u32,
}
