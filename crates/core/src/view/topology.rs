//! The way that dropped packets took through a host's devices. What is not known is left out.

use serde::{Deserialize, Serialize};

use super::{Spot, TracedDrops, View};
use crate::model::Way;

/// Real stacks are a few devices deep; the limit also ends loops in damaged input.
const DEEPEST_STACK: usize = 6;
/// Devices that receive only through the device that they are linked to.
const FED_BY_LINK: &[&str] = &["veth", "vlan", "macvlan", "macvtap", "ipvlan", "ipvtap"];

/// One step of a packet's way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    /// The packets were lost here.
    pub losing: bool,
}

impl Stage {
    pub fn passed(name: impl Into<String>) -> Self {
        Self { name: name.into(), losing: false }
    }

    pub fn losing(name: impl Into<String>) -> Self {
        Self { name: name.into(), losing: true }
    }
}

/// Where packets were dropped, and what all of them tell about how they came there.
#[derive(Debug, Clone, Copy)]
pub struct Course {
    spot: Spot,
    way: Option<Way>,
    entry: Option<Spot>,
}

/// A course of which only the place is known.
impl From<Spot> for Course {
    fn from(spot: Spot) -> Self {
        Self { spot, way: None, entry: None }
    }
}

impl View<'_> {
    /// The other end of a veth.
    pub fn peer(&self, spot: Spot) -> Option<Spot> {
        self.device(spot).filter(|device| device.is_kind("veth"))?.link
    }

    /// The device with this ifindex in the spot's namespace.
    pub fn numbered(&self, spot: Spot, ifindex: u32) -> Option<Spot> {
        let mut devices = self.devices_in(spot);
        devices.find(|(_, device)| device.facts.ifindex == Some(ifindex)).map(|(spot, _)| spot)
    }

    pub fn course(&self, spot: Spot, traced: &[TracedDrops]) -> Course {
        fn shared<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
            let first = values.next()?;
            values.all(|value| value == first).then_some(first)?
        }
        let here = || traced.iter().map(|drops| Some(drops.site).filter(|_| drops.spot == spot));
        let entry = shared(here().map(|site| site?.entry)).and_then(|it| self.numbered(spot, it));
        Course { spot, way: shared(here().map(|site| site?.way)), entry }
    }

    /// The way in, ending in the stage that lost the packet.
    pub fn lost_after(&self, course: impl Into<Course>, stage: impl Into<String>) -> Vec<Stage> {
        let mut path = self.way_in(course.into());
        path.push(Stage::losing(stage));
        path
    }

    /// The way in, ending in the device itself as the loser.
    pub fn lost_entering(&self, course: impl Into<Course>) -> Vec<Stage> {
        let mut path = self.way_in(course.into());
        if let Some(last) = path.last_mut() {
            last.losing = true;
        }
        path
    }

    /// The way out, through the stage that lost the packet (the device itself if `None`), to the peer.
    pub fn lost_leaving(&self, course: impl Into<Course>, stage: Option<&str>) -> Vec<Stage> {
        let Course { spot, entry, .. } = course.into();
        let mut spots = entry.map(|entry| self.feeders(entry)).unwrap_or_default();
        let master = self.device(spot).and_then(|device| device.master);
        spots.extend(master.filter(|&master| Some(master) != entry));
        let mut path = self.stages(spots, spot);
        path.extend(stage.map(Stage::losing));
        path.extend(
            self.stage(spot, spot).map(|device| Stage { losing: stage.is_none(), ..device }),
        );
        path.extend(self.peer(spot).and_then(|peer| self.stage(peer, spot)));
        path
    }

    /// For a stage that both received and sent packets pass. Empty unless they tell which they were.
    pub fn lost_either_way(&self, course: Course, stage: &str) -> Vec<Stage> {
        match course.way {
            Some(Way::In) => self.lost_after(course, stage),
            Some(Way::Out) => self.lost_leaving(course, Some(stage)),
            None => Vec::new(),
        }
    }

    /// The devices that a received packet crossed.
    fn way_in(&self, Course { spot, way, entry }: Course) -> Vec<Stage> {
        let mut spots = entry.map(|entry| self.feeders(entry)).unwrap_or_default();
        match (way, entry) {
            // It was on its way out by then, and has not crossed the device.
            (Some(Way::Out), _) => {}
            (_, Some(_)) => spots.push(spot),
            (_, None) => spots = self.feeders(spot),
        }
        self.stages(spots, spot)
    }

    /// The devices that anything received by this one has crossed, ending with itself.
    fn feeders(&self, spot: Spot) -> Vec<Spot> {
        let mut spots = vec![spot];
        while let Some(device) = self.device(spots[0]).filter(|_| spots.len() < DEEPEST_STACK) {
            let is_fed = FED_BY_LINK.iter().any(|kind| device.is_kind(kind));
            let Some(before) = device.link.filter(|link| is_fed && !spots.contains(link)) else {
                break;
            };
            spots.insert(0, before);
            if device.is_kind("veth") {
                break;
            }
        }
        spots
    }

    fn stages(&self, spots: Vec<Spot>, seen_from: Spot) -> Vec<Stage> {
        spots.into_iter().filter_map(|spot| self.stage(spot, seen_from)).collect()
    }

    fn stage(&self, spot: Spot, seen_from: Spot) -> Option<Stage> {
        let name = self.device_name(spot)?;
        Some(Stage::passed(match &self.namespace(spot).label {
            Some(label) if spot.netns != seen_from.netns => format!("{label}:{name}"),
            _ => name.to_owned(),
        }))
    }
}
