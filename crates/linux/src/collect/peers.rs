//! Which namespace the other end of a link is in.
//!
//! The kernel names it by a number that holds only in the device's own namespace, and can only be
//! asked the other way round: for the number of a namespace that one has open.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, AsRawFd};

use dropsleuth_core::model::NetnsId;

use super::links::Link;
use super::namespace::Round;
use super::place::Place;
use crate::netlink::{Netlink, Request};

const RTM_GETNSID: u16 = 90;
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
/// A peer's namespace may be discovered one snapshot after the device.
const ATTEMPTS: u8 = 2;

#[derive(Debug, Default)]
pub struct Peers {
    by_nsid: HashMap<i32, NetnsId>,
    /// Searches made for each ifindex and number. A new device makes its number suspect, since
    /// the numbers of dead namespaces are used again.
    searches: HashMap<(u32, i32), u8>,
}

impl Peers {
    pub fn resolve(
        &mut self,
        route: &mut Netlink,
        here: NetnsId,
        links: &mut [Link],
        round: &mut Round<'_>,
        thorough: bool,
    ) {
        self.by_nsid.retain(|_, id| round.places.contains_key(id));
        let before = std::mem::take(&mut self.searches);
        let mut wanted = HashSet::new();
        for link in links.iter().filter(|link| link.device.link.is_some()) {
            let Some(nsid) = link.link_nsid else { continue };
            let searches = before.get(&(link.ifindex, nsid)).copied().unwrap_or(0);
            let retry = !self.by_nsid.contains_key(&nsid) && (thorough || searches < ATTEMPTS);
            if searches == 0 || retry {
                wanted.insert(nsid);
            }
            self.searches.insert((link.ifindex, nsid), searches.saturating_add(1));
        }
        if !wanted.is_empty() {
            self.search(route, here, wanted, round);
        }
        for link in links {
            if let (Some(nsid), Some(other_end)) = (link.link_nsid, &mut link.device.link) {
                let netns = self.by_nsid.get(&nsid).copied();
                other_end.elsewhere = netns.is_none();
                other_end.netns = netns.filter(|&netns| netns != here);
            }
        }
    }

    fn search(
        &mut self,
        route: &mut Netlink,
        here: NetnsId,
        mut wanted: HashSet<i32>,
        round: &mut Round<'_>,
    ) {
        self.by_nsid.retain(|nsid, _| !wanted.contains(nsid));
        let numbered: HashSet<NetnsId> = self.by_nsid.values().copied().collect();
        // Most links lead where the last one did, to the host, or to a namespace of the same age.
        let mut candidates: Vec<&Place> = round.places.values().collect();
        candidates.sort_by_cached_key(|place| {
            let likely = place.is_host || round.last_peer == Some(place.id);
            (numbered.contains(&place.id), !likely, place.id.abs_diff(here))
        });
        for place in candidates {
            if let Some(nsid) = nsid_of(route, place) {
                self.by_nsid.insert(nsid, place.id);
                if wanted.remove(&nsid) && wanted.is_empty() {
                    round.last_peer = Some(place.id);
                    break;
                }
            }
        }
    }
}

fn nsid_of(route: &mut Netlink, place: &Place) -> Option<i32> {
    let handle = place.open().ok()??;
    let fd = handle.as_fd().as_raw_fd().to_ne_bytes();
    let request = Request::new(RTM_GETNSID, &[0]).attribute(NETNSA_FD, &fd);
    let nsid = route.get(&request, |reply| reply.attributes_after(1).get(NETNSA_NSID)?.i32_at(0));
    nsid.ok()?.filter(|&nsid| nsid >= 0)
}
