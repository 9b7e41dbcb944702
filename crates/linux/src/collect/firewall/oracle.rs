//! The questions that a walk puts to the kernel of the calling thread's namespace.

use std::collections::HashMap;
use std::net::IpAddr;

use super::nftables;
use super::ruleset::Chain;
use super::walk::Oracle;
use crate::netlink::{Netlink, Request};

const GET_ROUTE: u16 = 26;
const DESTINATION: u16 = 1;
const TYPE_AT: usize = 7;
const UNICAST: u8 = 1;
const LOCAL: u8 = 2;

#[derive(Default)]
pub struct Kernel {
    netfilter: Option<Netlink>,
    local: HashMap<IpAddr, Option<bool>>,
}

impl Oracle for Kernel {
    fn is_local(&mut self, address: IpAddr) -> Option<bool> {
        *self.local.entry(address).or_insert_with(|| has_local_route(address))
    }

    fn is_in_set(&mut self, chain: &Chain, set: &str, key: &[u8]) -> Option<bool> {
        if self.netfilter.is_none() {
            self.netfilter = Netlink::netfilter().ok();
        }
        nftables::is_in_set(self.netfilter.as_mut()?, chain, set, key)
    }
}

/// Broadcast and multicast can be delivered here and passed on as well.
fn has_local_route(address: IpAddr) -> Option<bool> {
    let (family, octets) = match address {
        _ if address.is_unspecified() => return None,
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        // Without its device, such an address cannot be looked up.
        IpAddr::V6(address) if address.is_unicast_link_local() => return None,
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let mut header = [0; 12];
    header[..2].copy_from_slice(&[family as u8, octets.len() as u8 * 8]);
    let question = Request::new(GET_ROUTE, &header).attribute(DESTINATION, &octets);
    match Netlink::route().ok()?.get(&question, |route| route.u8_at(TYPE_AT)).ok()?? {
        LOCAL => Some(true),
        UNICAST => Some(false),
        _ => None,
    }
}
