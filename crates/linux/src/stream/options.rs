//! What a stream shows, and how that is put to the BPF program.

use std::array;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, ensure};
use bytemuck::cast;
use dropsleuth_core::model::DropSite;

use super::layout::{MAX_CHOICES, MAX_SNAP, STACK_BYTES, Settings};
use super::names::TunnelPorts;
use crate::trace::TraceOptions;

/// The allowance of this many seconds can be saved up for a burst.
const BURST_SECONDS: u64 = 10;
const SECOND_NS: u64 = 1_000_000_000;
const DEVICE_NAME_BYTES: usize = 15;

/// A packet must match each list that is not empty, in any of its layers.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Names, paths or pids.
    pub netns: Vec<String>,
    pub devices: Vec<String>,
    pub hosts: Vec<Network>,
    pub ports: Vec<u16>,
    pub protocols: Vec<u8>,
    /// As the kernel names them, in any case, with or without `SKB_DROP_REASON_`.
    pub reasons: Vec<String>,
    pub functions: Vec<String>,
    /// Also the drops that healthy traffic causes.
    pub healthy: bool,
}

#[derive(Debug, Clone)]
pub struct StreamOptions {
    pub filter: Filter,
    /// Samples a second: of each kind of drop, and of packets to follow.
    pub rate: u32,
    /// How much of each dropped packet to copy.
    pub snap_length: u32,
    pub stack: bool,
    pub path: bool,
    /// Report receive queues from this fullness on.
    pub sockets_percent: Option<u32>,
}

/// An address, or a network such as `10.0.0.0/8`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Network {
    /// IPv4 is mapped into IPv6.
    address: u128,
    mask: u128,
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (address, prefix) = match text.trim().split_once('/') {
            Some((address, prefix)) => (address, Some(prefix)),
            None => (text.trim(), None),
        };
        let (address, bits) = match address.trim_matches(['[', ']']).parse() {
            Ok(IpAddr::V4(address)) => (address.to_ipv6_mapped(), 32),
            Ok(IpAddr::V6(address)) => (address, 128),
            Err(_) => return Err("write an address or a network, such as 10.0.0.0/24".into()),
        };
        let prefix = prefix.map_or(Some(bits), |prefix| prefix.parse::<u32>().ok());
        let free_bits = prefix.and_then(|prefix| bits.checked_sub(prefix));
        let free_bits = free_bits.ok_or_else(|| format!("the prefix must be from 0 to {bits}"))?;
        Ok(Self { address: address.to_bits(), mask: u128::MAX.checked_shl(free_bits).unwrap_or(0) })
    }
}

/// A reason as the reports spell it.
pub(super) fn reason_name(typed: &str) -> String {
    typed.trim().to_uppercase().replace('-', "_").trim_start_matches("SKB_DROP_REASON_").into()
}

impl Filter {
    /// Whether drops were chosen by why or where in the code they happened.
    pub(super) fn names_causes(&self) -> bool {
        !self.reasons.is_empty() || !self.functions.is_empty()
    }

    pub(super) fn matches_cause(&self, site: &DropSite) -> bool {
        let reason = site.reason.as_deref().unwrap_or("NOT_SPECIFIED");
        (self.reasons.is_empty() || self.reasons.iter().any(|typed| reason_name(typed) == reason))
            && (self.functions.is_empty() || self.functions.contains(&site.function))
    }
}

impl StreamOptions {
    pub(super) fn check(&self) -> Result<()> {
        let Filter { hosts, ports, protocols, devices, .. } = &self.filter;
        let lists =
            [("hosts", hosts.len()), ("ports", ports.len()), ("protocols", protocols.len())];
        for (what, count) in lists {
            ensure!(count <= MAX_CHOICES, "{count} {what} given, but a filter holds {MAX_CHOICES}");
        }
        for name in devices {
            let fits = (1..=DEVICE_NAME_BYTES).contains(&name.len());
            ensure!(fits, "no device can be named {name:?}: names have 1 to 15 characters");
        }
        ensure!(self.snap_length <= MAX_SNAP, "at most {MAX_SNAP} bytes of a packet can be saved");
        Ok(())
    }

    /// Room for a whole burst, so that one is not cut short when we are slow to read.
    pub(super) fn ring_bytes(&self) -> u32 {
        let of_drop = u64::from(self.snap_length) + if self.stack { 400 } else { 150 };
        let of_journey = if self.path { 2500 } else { 0 };
        let burst = u64::from(self.rate) * BURST_SECONDS * (of_drop + of_journey);
        burst.clamp(1 << 20, 64 << 20).next_power_of_two() as u32
    }

    pub(super) fn settings(&self, tunnels: &TunnelPorts) -> Settings {
        let filter = &self.filter;
        Settings {
            interval_ns: SECOND_NS / u64::from(self.rate.max(1)),
            burst_ns: BURST_SECONDS * SECOND_NS,
            hosts: padded(&filter.hosts, |network| cast(network.address.to_be_bytes())),
            masks: padded(&filter.hosts, |network| cast(network.mask.to_be_bytes())),
            ports: padded(&filter.ports, u16::to_be),
            vxlan_ports: padded(&tunnels.vxlan, |port| port),
            geneve_ports: padded(&tunnels.geneve, |port| port),
            protocols: padded(&filter.protocols, |protocol| protocol),
            host_count: filter.hosts.len() as u32,
            port_count: filter.ports.len() as u32,
            protocol_count: filter.protocols.len() as u32,
            filter_netns: (!filter.netns.is_empty()).into(),
            filter_devices: (!filter.devices.is_empty()).into(),
            withhold_reasons: TraceOptions::from_env().withhold_reasons.into(),
            snap_length: self.snap_length,
            stack_bytes: if self.stack { STACK_BYTES } else { 0 },
            full_percent: self.sockets_percent.unwrap_or(100),
            padding: 0,
        }
    }
}

fn padded<T: Copy, U: Default>(items: &[T], convert: impl Fn(T) -> U) -> [U; MAX_CHOICES] {
    array::from_fn(|index| items.get(index).copied().map(&convert).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn networks_are_read_as_people_type_them() {
        let mask = |text: &str| text.parse::<Network>().map(|network| network.mask.count_ones());
        assert_eq!(mask(" 10.0.0.1 "), Ok(128));
        assert_eq!(mask("10.0.0.0/8"), Ok(104));
        assert_eq!(mask("0.0.0.0/0"), Ok(96));
        assert_eq!(mask("[FD00::1]"), Ok(128));
        assert_eq!(mask("::/0"), Ok(0));
        assert!(mask("10.0.0.0/33").is_err() && mask("web").is_err() && mask("::1/x").is_err());
    }

    #[test]
    fn reasons_are_read_as_people_type_them() {
        for typed in ["NO_SOCKET", "no-socket", "SKB_DROP_REASON_NO_SOCKET"] {
            assert_eq!(reason_name(typed), "NO_SOCKET");
        }
    }
}
