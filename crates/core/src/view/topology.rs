//! The way that a packet takes through a host's devices.

use super::{Spot, View};
use crate::report::Stage;

/// Real stacks are a few devices deep; the limit also ends loops in damaged input.
const DEEPEST_STACK: usize = 6;

impl View<'_> {
    /// The other end of a veth.
    pub fn peer(&self, spot: Spot) -> Option<Spot> {
        self.device(spot).filter(|device| device.is_kind("veth"))?.link
    }

    /// The devices that a received packet crossed, up to and including this one.
    pub fn way_in(&self, spot: Spot) -> Vec<Stage> {
        let mut spots = vec![spot];
        while let Some(before) = self.feeder(spots[spots.len() - 1]) {
            if spots.contains(&before) || spots.len() == DEEPEST_STACK {
                break;
            }
            let crossed_veth = self.peer(spots[spots.len() - 1]).is_some();
            spots.push(before);
            if crossed_veth {
                break;
            }
        }
        spots.iter().rev().filter_map(|&other| self.stage(other, spot)).collect()
    }

    /// The devices that a packet crossed before it was given to this one to send.
    pub fn way_to(&self, spot: Spot) -> Vec<Stage> {
        let Some(master) = self.device(spot).and_then(|device| device.master) else {
            return Vec::new();
        };
        let is_bond = self.device(master).is_some_and(|master| master.is_kind("bond"));
        let entry = self.busiest_port(master, Some(spot)).filter(|_| !is_bond);
        entry.into_iter().chain([master]).filter_map(|other| self.stage(other, spot)).collect()
    }

    /// The way in, ending in the stage that lost the packet.
    pub fn lost_after(&self, spot: Spot, stage: impl Into<String>) -> Vec<Stage> {
        let mut path = self.way_in(spot);
        path.push(Stage::losing(stage));
        path
    }

    /// The way in, ending in the device itself as the loser.
    pub fn lost_entering(&self, spot: Spot) -> Vec<Stage> {
        let mut path = self.way_in(spot);
        if let Some(last) = path.last_mut() {
            last.losing = true;
        }
        path
    }

    /// The way out, through the stage that lost the packet (the device itself if `None`), to the peer.
    pub fn lost_leaving(&self, spot: Spot, stage: Option<&str>) -> Vec<Stage> {
        let mut path = self.way_to(spot);
        path.extend(stage.map(Stage::losing));
        path.extend(
            self.stage(spot, spot).map(|device| Stage { losing: stage.is_none(), ..device }),
        );
        path.extend(self.peer(spot).and_then(|peer| self.stage(peer, spot)));
        path
    }

    fn feeder(&self, spot: Spot) -> Option<Spot> {
        self.device(spot)?.link.or_else(|| self.busiest_port(spot, None))
    }

    /// The port that took in most of a bridge's or bond's traffic, if one clearly did.
    fn busiest_port(&self, master: Spot, except: Option<Spot>) -> Option<Spot> {
        let received =
            |port: &Spot| self.device(*port).map_or(0, |port| port.stats.or_zero("rx_packets"));
        let ports = self.device(master)?.ports.iter().map(|&port| master.with_device(port));
        let ports = ports.filter(|&port| Some(port) != except);
        let all = ports.clone().map(|port| received(&port)).fold(0, u64::saturating_add);
        ports.max_by_key(received).filter(|port| received(port) > all / 2)
    }

    fn stage(&self, spot: Spot, seen_from: Spot) -> Option<Stage> {
        let name = self.device_name(spot)?;
        Some(Stage::passed(match &self.namespace(spot).label {
            Some(label) if spot.netns != seen_from.netns => format!("{label}:{name}"),
            _ => name.to_owned(),
        }))
    }
}
