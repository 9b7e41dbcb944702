//! Open vSwitch's kernel datapath. The lab plays ovs-vswitchd itself.

use anyhow::{Context, Result, bail};
use dropsleuth_core::report::Cause;
use dropsleuth_linux::netlink::{Netlink, Request};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt;

use super::Flows;
use crate::flow::{Flow, SERVICE, datagrams, nobody};
use crate::site::Site;
use crate::{Expected, Family, Link, Port, Unsupported, program, traffic};

const NEW: u8 = 1;
const GET: u8 = 3;
const DATAPATH: &str = "switch";
const PORT_NUMBER: u32 = 1;

/// No flow is ever installed, and the daemon's socket is never read.
pub fn upcall_lost(site: &mut Site) -> Flows {
    let Link { near, far } = site.link(Family::V4)?;
    let Switch { daemon, .. } = Switch::behind(&far)?;
    sockopt::set_socket_recv_buffer_size(&daemon, 16_000)?;
    let send = datagrams(&near.netns, far.at(SERVICE), 230, 100)?;
    let receive = Box::new(move || {
        // The overflow would otherwise fail the first read.
        let _ = sockopt::socket_error(&daemon)?;
        traffic::drain(&daemon)
    });
    Ok(vec![Flow::new(Expected::behind(Cause::OvsUpcallLost, &far), send, receive)])
}

pub fn flow_drop(site: &mut Site) -> Flows {
    const IN_PORT: u16 = 3;
    const ETHERNET: u16 = 4;
    let Link { near, far } = site.link(Family::V4)?;
    let mut switch = Switch::behind(&far)?;
    let key = |port: u32| {
        move |key: Request| {
            key.attribute(IN_PORT, &port.to_ne_bytes()).attribute(ETHERNET, &[0; 12])
        }
    };
    let (key, mask) = (key(PORT_NUMBER), key(u32::MAX));
    let flow = switch.request("ovs_flow", NEW)?.nested(1, key).nested(7, mask);
    let no_actions = flow.nested(2, |actions| actions);
    switch.daemon.execute(&no_actions).context("cannot add a flow")?;
    let send = datagrams(&near.netns, far.at(SERVICE), 125, 100)?;
    site.keep(switch);
    Ok(vec![Flow::new(Expected::behind(Cause::OvsFlowDrop, &far), send, nobody())])
}

/// A datapath with one port. It goes with its namespace.
struct Switch {
    daemon: Netlink,
    ifindex: u32,
}

impl Switch {
    fn behind(port: &Port) -> Result<Self> {
        const NETDEV: u32 = 1;
        let mut switch = Self { daemon: port.netns.enter(|| Ok(Netlink::generic()?))?, ifindex: 0 };
        if switch.daemon.family_id("ovs_datapath")?.is_none() {
            // A failure shows below.
            let _ = program::run("modprobe openvswitch", "");
        }
        let address = SocketAddrNetlink::try_from(rustix::net::getsockname(&switch.daemon)?)?;
        let upcalls_to = address.pid().to_ne_bytes();
        let datapath =
            switch.request("ovs_datapath", NEW)?.text(1, DATAPATH).attribute(2, &upcalls_to);
        switch.daemon.execute(&datapath).context("cannot add a datapath")?;
        let question = switch.request("ovs_datapath", GET)?.text(1, DATAPATH);
        let ifindex = switch.daemon.get(&question, |reply| reply.u32_at(4))?;
        switch.ifindex = ifindex.context("the datapath has gone")?;
        let vport = (switch.request("ovs_vport", NEW)?)
            .attribute(1, &PORT_NUMBER.to_ne_bytes())
            .attribute(2, &NETDEV.to_ne_bytes())
            .text(3, &port.device)
            .attribute(5, &upcalls_to);
        switch.daemon.execute(&vport).context("cannot add a port")?;
        Ok(switch)
    }

    fn request(&mut self, family: &str, command: u8) -> Result<Request> {
        let Some(id) = self.daemon.family_id(family)? else {
            bail!(Unsupported("the kernel has no Open vSwitch".into()))
        };
        Ok(Request::new(id, &[[command, 1, 0, 0], self.ifindex.to_ne_bytes()].concat()))
    }
}
