//! A path of several hops for faults that only a comparison of captures can place.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Result, ensure};

use crate::wait::PATIENCE;
use crate::{Family, Link, Netns, Port};

/// `near:eth0 - node:in0, node:out0 - far:eth0`, with a tunnel `tun0` from `near` to `far`.
///
/// No device segments or merges, so every frame is one packet until a fault says otherwise.
pub struct Overlay {
    pub entry: Link,
    pub exit: Link,
    /// The two ends of the tunnel.
    pub client: Port,
    pub server: Port,
}

impl Overlay {
    /// `tunnel` is the kind and its options for `ip link add`, such as `vxlan id 7 dstport 4789`.
    pub fn new(tunnel: &str) -> Result<Self> {
        let (near, node, far) = (Netns::new("near")?, Netns::new("node")?, Netns::new("far")?);
        let entry = Link::ipv4(1, (&near, "eth0"), (&node, "in0"))?;
        let exit = Link::ipv4(2, (&node, "out0"), (&far, "eth0"))?;
        node.forward()?;
        let client = Port::new(&near, "tun0", Family::V4, 9, 1);
        let server = Port::new(&far, "tun0", Family::V4, 9, 2);
        let ends = [
            (&client, &server, &entry.far, &exit.far),
            (&server, &client, &exit.near, &entry.near),
        ];
        for (end, peer, gateway, remote) in ends {
            let (gateway, remote, mac) = (gateway.address, remote.address, end.mac_text());
            end.netns.ip(&format!(
                "route add default via {gateway}\n\
                 link add tun0 address {mac} mtu 1400 up type {tunnel} remote {remote}"
            ))?;
            end.configure(&[peer])?;
        }
        for port in [&entry.near, &entry.far, &exit.near, &exit.far, &client, &server] {
            port.netns
                .run(&format!("ethtool -K {} tx off tso off gso off gro off", port.device))?;
        }
        Ok(Self { entry, exit, client, server })
    }

    pub fn node(&self) -> &Netns {
        &self.entry.far.netns
    }

    /// Drops what the node forwards and this nftables expression matches.
    pub fn drop_at_node(&self, matching: &str) -> Result<()> {
        self.node().nft(&format!(
            "table ip fault {{ chain forwarded {{ type filter hook forward priority 0; {matching} drop; }}; }}"
        ))
    }

    /// Makes the node merge the VXLAN packets that come in from `near`.
    pub fn merge_at_node(&self) -> Result<()> {
        // GRO only looks inside tunnel packets on a host that has such a tunnel itself.
        self.node().ip("link add other0 up type vxlan id 99 dstport 4789 udpcsum")?;
        self.node().run("ethtool -K in0 gro on").map(drop)
    }

    /// Sends `bytes` over one TCP connection from `near` to `far`'s address `to`.
    pub fn transfer(&self, to: IpAddr, bytes: usize) -> Result<()> {
        let listener =
            self.server.netns.enter(|| Ok(TcpListener::bind(SocketAddr::new(to, 0))?))?;
        let address = listener.local_addr()?;
        let mut sender =
            self.client.netns.enter(|| Ok(TcpStream::connect_timeout(&address, PATIENCE)?))?;
        let (mut receiver, _) = listener.accept()?;
        sender.set_write_timeout(Some(PATIENCE))?;
        receiver.set_read_timeout(Some(PATIENCE))?;
        std::thread::scope(|scope| {
            scope.spawn(move || sender.write_all(&vec![b'x'; bytes]));
            let received = receiver.read_to_end(&mut Vec::new())?;
            ensure!(received == bytes, "{received} of {bytes} bytes arrived");
            Ok(())
        })
    }
}
