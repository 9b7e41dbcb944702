//! A bond's counters are its own plus those of its ports, which node_exporter lists too.

use std::collections::BTreeSet;

use dropsleuth_core::model::Device;

use super::api::{Series, Server};

/// `IFF_SLAVE`. PromQL has no operators for bits.
const PORT_FLAG: u32 = 0x800;

/// What a host tells of its bonds. It does not tell which port is whose.
#[derive(Default)]
pub struct Bonds {
    names: BTreeSet<String>,
    ports: BTreeSet<String>,
}

pub fn queries(server: &Server) -> [(&'static str, String); 2] {
    let last = |name| server.over("last_over_time", name);
    let port = format!("{}%{}>={PORT_FLAG}", last("node_network_flags"), 2 * PORT_FLAG);
    [("bond", last("node_bonding_slaves")), ("port", port)]
}

impl Bonds {
    pub fn learn(&mut self, series: &Series) {
        match series.part() {
            "bond" => self.names.insert(series.label("master").to_owned()),
            "port" => self.ports.insert(series.label("device").to_owned()),
            _ => false,
        };
    }

    /// Leaves the bonds with only what their ports did not count.
    pub fn take_out_ports(&self, devices: &mut [Device]) {
        let (mut bonds, others): (Vec<_>, Vec<_>) =
            devices.iter_mut().partition(|device| self.is_bond(device));
        bonds.iter_mut().for_each(|bond| bond.kind = Some("bond".into()));
        for device in others {
            for (name, rise) in device.stats.iter() {
                let room = bonds.iter().filter_map(|bond| bond.stats.get(name));
                let room = room.fold(0, u64::saturating_add);
                // Where flags are not exported, a NIC is a port if the bonds counted as much.
                let is_port = match self.ports.is_empty() {
                    true => device.kind.is_none() && rise - rise / 100 <= room,
                    false => self.ports.contains(&device.name),
                };
                let mut left = if is_port { rise } else { 0 };
                bonds.sort_by_key(|bond| bond.stats.get(name).unwrap_or(0).abs_diff(rise));
                for bond in &mut bonds {
                    let Some(own) = bond.stats.get(name) else { continue };
                    let origin = bond.stats.origin_of(name).to_owned();
                    bond.stats.set_from(name.to_owned(), own.saturating_sub(left), origin);
                    left = left.saturating_sub(own);
                }
            }
        }
    }

    fn is_bond(&self, device: &Device) -> bool {
        let is_named_so = device.kind.as_deref() == Some("bond") && !device.name.contains('.');
        self.names.contains(&device.name) || (self.names.is_empty() && is_named_so)
    }
}
