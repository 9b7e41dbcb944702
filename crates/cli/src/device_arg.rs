//! `[NETNS:]DEVICE` on the command line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use dropsleuth_linux::netns::NetnsHandle;

/// A device, in the caller's own namespace unless another is named.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceArg {
    /// A name from `ip netns`, a path, or a pid.
    pub netns: Option<String>,
    pub device: String,
}

impl DeviceArg {
    pub fn open_netns(&self) -> Result<NetnsHandle> {
        match &self.netns {
            Some(netns) => NetnsHandle::open(netns),
            None => NetnsHandle::current().context("cannot open this process's network namespace"),
        }
    }
}

impl FromStr for DeviceArg {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A device's name cannot hold a colon, but a path can.
        let (netns, device) = match text.trim().rsplit_once(':') {
            Some((netns, device)) => (Some(netns), device),
            None => (None, text.trim()),
        };
        if netns == Some("") || device.is_empty() || device.contains(['/', ' ']) {
            return Err("write DEVICE or NETNS:DEVICE, such as eth0 or hv1:eth0");
        }
        Ok(Self { netns: netns.map(str::to_owned), device: device.to_owned() })
    }
}

impl fmt::Display for DeviceArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.netns {
            Some(netns) => write!(f, "{netns}:{}", self.device),
            None => f.write_str(&self.device),
        }
    }
}
