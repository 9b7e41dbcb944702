//! What a connection tracking table held at one moment.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Census {
    pub origin: String,
    /// The entries that were looked at.
    pub counted: u64,
    /// Reading stopped early. Tables are in hash order, so shares still hold.
    pub partial: bool,
    /// TCP connections that have ended and are only being remembered.
    pub closed: u64,
    /// Each list has its largest few, largest first.
    pub states: Vec<Group>,
    pub zones: Vec<Group>,
    pub sources: Vec<Group>,
    pub destinations: Vec<Group>,
    pub distinct_sources: u64,
    pub distinct_destinations: u64,
    pub crowd: Option<Crowd>,
    pub nat: Vec<NatPool>,
    /// From the entries' timers. Open TCP connections do not show their age, and are left out.
    pub new_per_s: Option<f64>,
    pub expiring_per_s: Option<f64>,
    /// Measured on the table's size.
    pub growth_per_s: Option<f64>,
}

/// The entries that have something in common.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    pub name: String,
    pub entries: u64,
    pub closed: u64,
}

/// The main clients of the busiest destination. Each of their entries is one source port.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Crowd {
    pub destination: String,
    pub clients: u64,
    pub entries: u64,
}

/// The ports of one NAT address that are in use towards one destination.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NatPool {
    pub address: IpAddr,
    pub destination: String,
    pub zone: u16,
    pub ports: u64,
    pub closed: u64,
    pub lowest_port: u16,
    pub highest_port: u16,
    /// Connections that could not keep their own port.
    pub remapped: u64,
    /// How many ports there are to choose from. A table does not say: see `range_from`.
    pub range: u64,
    pub range_from: RangeFrom,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RangeFrom {
    /// 1024 to 65535, which a rule without ports uses.
    Default,
    /// The lowest and the highest port in use.
    Observed,
    Given,
}
