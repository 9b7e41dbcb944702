//! The two most frequent device requests, made directly: under emulation each `ip` takes long.

use anyhow::{Context, Result};
use dropsleuth_linux::netlink::{Netlink, Request};

use crate::Netns;

const RTM_GETLINK: u16 = 18;
const RTM_SETLINK: u16 = 19;
const IFLA_IFNAME: u16 = 3;
const IFLA_OPERSTATE: u16 = 16;
const IFF_UP: u32 = 1;
const IF_OPER_UP: u8 = 6;

fn request(kind: u16, device: &str, set_flags: u32) -> Request {
    let header = [0, 0, set_flags, set_flags].map(u32::to_ne_bytes).concat();
    Request::new(kind, &header).text(IFLA_IFNAME, device)
}

pub(crate) fn set_up(netns: &Netns, device: &str) -> Result<()> {
    netns
        .enter(|| Ok(Netlink::route()?.execute(&request(RTM_SETLINK, device, IFF_UP))?))
        .with_context(|| format!("cannot bring {device} up"))
}

pub(crate) fn is_running(netns: &Netns, device: &str) -> Result<bool> {
    let state = netns.enter(|| {
        let question = request(RTM_GETLINK, device, 0);
        Ok(Netlink::route()?
            .get(&question, |link| link.attributes_after(16).get(IFLA_OPERSTATE)?.u8_at(0))?)
    });
    Ok(state.with_context(|| format!("cannot read the state of {device}"))? == Some(IF_OPER_UP))
}
