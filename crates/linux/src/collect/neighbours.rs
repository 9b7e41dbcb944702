//! Neighbours that do not answer.

use std::io;

use dropsleuth_core::model::Neighbour;

use crate::netlink::{Netlink, Request};

const RTM_GETNEIGH: u16 = 30;
const HEADER: [u8; 12] = [0; 12];
const NDA_DST: u16 = 1;
const NUD_INCOMPLETE: u16 = 0x01;
const NUD_FAILED: u16 = 0x20;

pub fn unresolved(route: &mut Netlink) -> io::Result<Vec<Neighbour>> {
    route.dump(&Request::new(RTM_GETNEIGH, &HEADER), |entry| {
        entry.u16_at(8).filter(|state| state & (NUD_INCOMPLETE | NUD_FAILED) != 0)?;
        let address = entry.attributes_after(HEADER.len()).get(NDA_DST)?.address()?;
        Some(Neighbour { address, ifindex: entry.u32_at(4)? })
    })
}
