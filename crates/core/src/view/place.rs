//! How a spot is named in findings.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Spot, View};

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub host: Option<String>,
    pub netns: Option<String>,
    pub device: Option<String>,
    pub direction: Option<Direction>,
    pub socket: Option<String>,
    /// The process that owns the full queue, not the sender.
    pub pid: Option<u32>,
    pub process: Option<String>,
    pub container: Option<String>,
    pub vm: Option<String>,
    pub rule: Option<String>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub site: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl View<'_> {
    pub fn place(&self, spot: Spot) -> Place {
        let container = |spot| self.namespace(spot).container;
        let container = container(spot).or_else(|| container(self.peer(spot)?));
        Place {
            container: container.map(str::to_owned),
            vm: self.reader(spot).and_then(|reader| reader.vm.as_ref()?.name.clone()),
            netns: self.namespace(spot).label.clone(),
            device: self.device_name(spot).map(str::to_owned),
            ..Place::default()
        }
    }

    pub fn device_name(&self, spot: Spot) -> Option<&str> {
        Some(self.device(spot)?.facts.name.as_str()).filter(|name| !name.is_empty())
    }

    /// The device as the subject of a sentence.
    pub fn the_device(&self, spot: Spot) -> &str {
        self.device_name(spot).unwrap_or("the device")
    }

    /// ` on eth0`, or nothing.
    pub fn on_device(&self, spot: Spot) -> String {
        self.device_name(spot).map(|name| format!(" on {name}")).unwrap_or_default()
    }

    /// The device as an argument of a command.
    pub fn device_word(&self, spot: Spot) -> &str {
        self.device_name(spot).unwrap_or("DEVICE")
    }
}
