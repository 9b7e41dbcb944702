//! What a test between two hosts found: ping, iperf3, netperf, or one connection of `ss -i`.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Cause;
use super::Origin;

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    pub tool: String,
    pub target: Option<String>,
    /// Packets.
    pub sent: Option<u64>,
    pub lost: Option<u64>,
    pub retransmits: Option<u64>,
    pub bytes: Option<u64>,
    pub seconds: Option<f64>,
    /// The payload of each ping.
    pub size: Option<u32>,
    pub longest_wait_us: Option<u64>,
    pub intervals: Vec<Interval>,
    /// An error that came back: what it points to, and its words.
    pub refusal: Option<(Cause, String)>,
    pub origin: Origin,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Interval {
    pub bytes: u64,
    pub retransmits: Option<u64>,
    /// The congestion window in bytes.
    pub window: Option<u64>,
}
