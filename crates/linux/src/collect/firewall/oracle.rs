//! The questions that a walk puts to the kernel of the calling thread's namespace.

use std::collections::HashMap;
use std::net::IpAddr;

use dropsleuth_core::firewall::{Chain, Oracle};

use super::nftables;
use crate::collect::routes::{self, LOCAL, UNICAST};
use crate::netlink::Netlink;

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
    // Without its device, a link-local address cannot be looked up.
    if address.is_unspecified() || matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()) {
        return None;
    }
    match routes::type_of(address).ok()?? {
        LOCAL => Some(true),
        UNICAST => Some(false),
        _ => None,
    }
}
