//! What another tool counted in a table of its own: a rule, a flow, a switch's port, a hop.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{NetnsId, Origin};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Listing {
    /// Packets of a firewall rule or policy that drops or rejects.
    DroppingRule,
    /// The same, of a rule for what conntrack found invalid.
    InvalidRule,
    /// Lines of a firewall's log, by what their prefix and addresses say.
    LoggedDrop,
    LoggedInvalid,
    LoggedBroadcast,
    LoggedWithoutVerdict,
    /// Packets of an OpenFlow rule that drops.
    DroppingFlow,
    CiliumDrop,
    SwitchOutputDrops,
    SwitchCrcErrors,
    /// Probes that a hop left unanswered, although a later one answered.
    QuietHop,
    RepeatedSyn,
    /// These three are the highest rate of a device's counter, in hundredths a second.
    LinkErrorRate,
    OverrunRate,
    DropRate,
}

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub listing: Listing,
    pub netns: NetnsId,
    pub device: Option<String>,
    /// The rule, flow, hop or column.
    pub name: String,
    pub value: u64,
    /// The first reading of a counter that was shown more than once.
    pub earlier: Option<u64>,
    pub origin: Origin,
}

impl Listed {
    /// The increase, if there were two readings.
    pub fn amount(&self) -> u64 {
        self.value.saturating_sub(self.earlier.unwrap_or(0))
    }
}
