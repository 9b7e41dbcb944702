//! Which of a device's features are suspects, and which need one another.

use super::search::Suspect;

/// One switch of `ethtool -K` on one device. It can stand for several of the kernel's features.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offload {
    /// An index into the caller's devices.
    pub device: usize,
    pub name: String,
    pub features: Vec<String>,
}

/// The usual suspects, after what they need, with how often each is to blame.
const USUAL: [(&str, u32); 7] =
    [("rx", 3), ("tx", 5), ("sg", 2), ("gso", 3), ("tso", 5), ("lro", 8), ("gro", 12)];

/// `None` for a feature that is no offload, or whose loss could not be undone, such as filters.
fn switch_of(feature: &str) -> Option<&str> {
    Some(match feature {
        "rx-checksum" => "rx",
        "tx-generic-segmentation" => "gso",
        "rx-gro" => "gro",
        "rx-lro" => "lro",
        "rx-hashing" => "rxhash",
        "rx-vlan-hw-parse" => "rxvlan",
        "tx-vlan-hw-insert" => "txvlan",
        "tx-udp-fragmentation" => "ufo",
        "tx-checksum-fcoe-crc" | "tx-fcoe-segmentation" => return None,
        _ if feature.starts_with("tx-checksum-") => "tx",
        _ if feature.starts_with("tx-scatter-gather") => "sg",
        _ if feature.starts_with("tx-tcp") && feature.ends_with("-segmentation") => "tso",
        _ if ["-segmentation", "-gro-", "-gso-", "-stag-hw-", "udp_tunnel"]
            .iter()
            .any(|part| feature.contains(part)) =>
        {
            feature
        }
        _ => return None,
    })
}

/// The switches without which the kernel turns this one off, or never uses it.
fn needs(switch: &str) -> &'static [&'static str] {
    match switch {
        "tso" | "ufo" => &["tx", "sg"],
        "gso" => &["sg"],
        "lro" | "rx-gro-hw" => &["rx"],
        "rx-gro-list" | "rx-udp-gro-forwarding" => &["gro"],
        "tx-udp-segmentation" => &["tx"],
        _ => &[],
    }
}

/// The offloads among each device's features that are on and can be changed, in search order.
pub fn offloads(devices: &[Vec<String>]) -> Vec<Offload> {
    let mut offloads: Vec<Offload> = Vec::new();
    for (device, features) in devices.iter().enumerate() {
        for feature in features {
            let Some(name) = switch_of(feature) else { continue };
            match offloads.iter_mut().find(|known| known.device == device && known.name == name) {
                Some(known) => known.features.push(feature.clone()),
                None => offloads.push(Offload {
                    device,
                    name: name.to_owned(),
                    features: vec![feature.clone()],
                }),
            }
        }
    }
    offloads.sort_by_key(|it| USUAL.iter().position(|(name, _)| *name == it.name).unwrap_or(99));
    offloads
}

pub fn suspects(offloads: &[Offload]) -> Vec<Suspect> {
    let suspect = |offload: &Offload| {
        let is_needed = |other: &Offload| {
            other.device == offload.device && needs(&offload.name).contains(&other.name.as_str())
        };
        Suspect {
            needs: (0..offloads.len()).filter(|&other| is_needed(&offloads[other])).collect(),
            weight: USUAL.iter().find(|(name, _)| *name == offload.name).map_or(1, |usual| usual.1),
        }
    };
    offloads.iter().map(suspect).collect()
}
