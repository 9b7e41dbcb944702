//! Route lookups in the calling thread's namespace.

use std::io;
use std::net::IpAddr;

use dropsleuth_core::model::{Content, Tally};

use super::Collector;
use super::place::Reach;
use crate::netlink::{Netlink, Request};

const GET_ROUTE: u16 = 26;
const DESTINATION: u16 = 1;
const TYPE_AT: usize = 7;
pub const UNICAST: u8 = 1;
pub const LOCAL: u8 = 2;

/// The type of the route to an address. It is an error if there is none.
pub fn type_of(address: IpAddr) -> io::Result<Option<u8>> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let mut header = [0; 12];
    header[..2].copy_from_slice(&[family as u8, octets.len() as u8 * 8]);
    let question = Request::new(GET_ROUTE, &header).attribute(DESTINATION, &octets);
    Netlink::route()?.get(&question, |route| route.u8_at(TYPE_AT))
}

impl Collector {
    /// Loosening the reverse-path filter helps only where some route leads back to the sender.
    pub fn add_routes_back(&mut self, tallies: &mut [Tally]) {
        for Tally { site, examples, .. } in tallies {
            let may_be_filtered = match &site.reason {
                Some(reason) => reason == "IP_RPFILTER",
                None => {
                    site.function.starts_with("ip_rcv_finish")
                        && site.content != Some(Content::Chatter)
                }
            };
            let Some(example) = examples.first_mut().filter(|_| may_be_filtered) else { continue };
            let Some((netns, flow)) = site.netns.zip(example.flow) else { continue };
            example.has_route_back = self.visit(netns, |reach| {
                matches!(reach, Reach::Inside).then(|| type_of(flow.source).is_ok())
            });
        }
    }
}
