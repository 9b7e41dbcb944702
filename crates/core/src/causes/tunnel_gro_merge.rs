//! GRO on a forwarding node merged tunnel packets that were not its own.

use std::collections::BTreeSet;

use super::prelude::*;
use super::shared::tunnels::{self, is_tunnel};
use crate::causes::shared::bugs::{Affected, Bug};
use crate::view::{Delta, DeviceView};

rule! {
    TUNNEL_GRO_MERGE = "tunnel-gro-merge",
    title: "tunnel packets merged by GRO",
    needs: &[Need::Protocols],
    overlaps: &[&[UDP_IN_ERRORS]],
    outranks: &[Cause::TUNNEL_CHECKSUM_OFFLOAD],
    settings: &["offload"],
}

const DOC: &str = "\
A node on the way merged VXLAN or Geneve packets that it should only have passed on. The merged \
packet is then too big for the next link, or is cut up again with a wrong outer UDP checksum. \
Single packets get through, so ping works while TCP falls to a few hundred kbit/s, often in one \
direction only.

The wrong checksum needs four things on the forwarding node: a kernel with the bug (Debian's 6.1 \
has it, 6.12 does not), GRO on the receiving link, a tunnel device of its own on the same UDP \
port, and a checksum in the forwarded packets. The node itself drops nothing, so there `diagnose` \
gives a `risk`; it cannot see whether the packets that it routes are tunnel packets. The far end \
drops them as UDP_CSUM. That is reported under this cause when the node is watched too, and as \
`tunnel-checksum-offload` otherwise.

`capture` and `pcap` prove it from both sides of the node: frames hold several of the segments \
that were sent, and those segments then vanish or come out with a checksum that the receiver \
rejects. Merging without either is healthy, and is not reported.

Turn GRO off on the links where the node receives tunnel traffic, or update its kernel.";

const BUG: Bug = Bug::TunnelGroChecksum;
const FORWARDED: [&str; 2] = ["IpForwDatagrams", "Ip6OutForwDatagrams"];

/// A namespace that has all that the bug needs.
struct Node<'a> {
    /// Where GRO is on, the busiest first.
    links: Vec<Spot>,
    tunnel: Spot,
    ports: BTreeSet<u16>,
    forwarded: (&'static str, Delta<'a>),
}

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let host = &view.recording.host;
    if host.kernel.is_none() || BUG.affects(host) == Affected::No {
        return;
    }
    let nodes: Vec<_> = view.namespace_spots().filter_map(|spot| Node::at(view, spot)).collect();
    let mut blamed = BTreeSet::new();
    for node in nodes.iter().filter(|node| node.forwarded.1.value() > 0) {
        for spot in node.downstream(view) {
            if let Some(loss) =
                tunnels::claim_bad_checksums(view, ledger, spot, &node.ports, !view.is_traced())
            {
                report_loss(view, ledger.book(RULE.cause, &loss), &loss, node);
                blamed.insert(node.tunnel);
            }
        }
    }
    for node in &nodes {
        let is_blamed = blamed.contains(&node.tunnel);
        let confidence = if is_blamed { Confidence::Likely } else { Confidence::Possible };
        let finding = ledger.remark(RULE.cause, confidence, node.links[0]);
        finding.severity = Severity::Risk;
        finding.place.direction = Some(Direction::Ingress);
        finding.summary = format!(
            "This node routes packets with GRO on, on a kernel that can damage the tunnel packets among them: \
             if they are for UDP port {} and carry a checksum, the far end drops them.",
            list(&node.ports, 3)
        );
        node.explain(view, finding);
        if !is_blamed {
            finding.next_step(
                "On the tunnel's far end, see whether checksum errors increase during a transfer.",
                command!("nstat -az UdpInCsumErrors Udp6InCsumErrors"),
            );
        }
    }
}

fn report_loss(view: &View, finding: &mut Finding, loss: &Loss, node: &Node) {
    let link = view.place(node.links[0]);
    let link = [link.netns, link.device].into_iter().flatten().collect::<Vec<_>>().join(":");
    finding.confidence = Confidence::Likely;
    finding.place.direction = Some(Direction::Ingress);
    finding.path = vec![Stage::passed(format!("GRO on {link}"))];
    finding.path.extend(view.lost_after(loss.spot, "tunnel UDP checksum"));
    finding.summary = format!(
        "{} arrived with a wrong outer UDP checksum from a node that merges what it forwards (GRO on {link}).",
        count(loss.packets, "tunnel packet")
    );
    node.explain(view, finding);
    finding.next_step(
        "Compare captures from both sides of the node.",
        command!("dropsleuth capture --at {} --at NEXT_HOP_DEVICE --out captures", link),
    );
}

impl<'a> Node<'a> {
    fn at(view: &View<'a>, spot: Spot) -> Option<Self> {
        let up = || view.devices_in(spot).filter(|(_, device)| device.facts.up != Some(false));
        let tunnels = || up().filter(|(_, device)| is_tunnel(device));
        let tunnel = tunnels().next()?.0;
        let forwarded = transit(view, spot)?;
        let mut links: Vec<_> = up().filter(|(_, device)| merges(device)).collect();
        links.sort_by_key(|(_, device)| std::cmp::Reverse(device.stats.or_zero("rx_packets")));
        let ports: BTreeSet<_> =
            tunnels().filter_map(|(_, device)| device.facts.tunnel_port).collect();
        (!links.is_empty()).then(|| Self {
            links: links.into_iter().map(|(spot, _)| spot).collect(),
            tunnel,
            ports: if ports.is_empty() { tunnels::ports(view) } else { ports },
            forwarded,
        })
    }

    /// The other namespaces that end a tunnel, and that veths connect to this one.
    fn downstream(&self, view: &View) -> Vec<Spot> {
        let mut reached = vec![self.tunnel.namespace()];
        let mut next = 0;
        while let Some(&spot) = reached.get(next) {
            for peer in view.devices_in(spot).filter_map(|(device, _)| view.peer(device)) {
                if !reached.contains(&peer.namespace()) {
                    reached.push(peer.namespace());
                }
            }
            next += 1;
        }
        let ends_tunnel = |spot: &Spot| view.devices_in(*spot).any(|(_, device)| is_tunnel(device));
        reached.into_iter().skip(1).filter(ends_tunnel).collect()
    }

    fn explain(&self, view: &View, finding: &mut Finding) {
        let host = &view.recording.host;
        let has = if BUG.affects(host) == Affected::Yes { "has" } else { "may have" };
        let kernel = host.kernel.as_deref().unwrap_or_default();
        finding.cite(format!("Linux {kernel} {has} the bug"), "table of known bugs");
        let names = self.links.iter().map(|&link| view.the_device(link));
        finding.cite(
            format!(
                "GRO is on for {}, and the tunnel {} is up there",
                list(names, 4),
                view.the_device(self.tunnel)
            ),
            "device settings",
        );
        let (counter, change) = self.forwarded;
        finding.cite(format!("its {counter} stands at {}", number(change.latest)), change.origin);
        for &link in self.links.iter().take(2) {
            let text = format!(
                "Turn GRO off on {}, if tunnel traffic enters there. It costs CPU at high rates.",
                view.the_device(link)
            );
            let gro = DeviceKnob::Offload("rx-gro".to_owned());
            finding.remedy(text, view.set_on_device(link, gro, Value::Switch(false)));
        }
        finding.facts.bug_fix = Some(BUG.known().fix);
        finding.remedy(format!("Or run a kernel with commit {}.", BUG.known().fix), None);
    }
}

/// Bridges, bonds and VLANs list GRO too, but only a device that polls for packets merges them.
fn merges(device: &DeviceView) -> bool {
    device.facts.offloads.get("rx-gro") == Some(&true)
        && (device.facts.kind.is_none() || device.is_kind("veth"))
}

/// The counter of forwarded packets, unless the host's own containers and guests explain them.
fn transit<'a>(view: &View<'a>, spot: Spot) -> Option<(&'static str, Delta<'a>)> {
    let protocols = &view.namespace(spot).protocols;
    let counters = FORWARDED.into_iter().filter_map(|name| Some((name, protocols.get(name)?)));
    let (name, forwarded) = counters.max_by_key(|(_, change)| (change.value(), change.latest))?;
    let devices = || view.devices_in(spot).map(|(_, device)| device);
    let has_hardware = devices().any(|device| device.facts.kind.is_none());
    let own = devices()
        .filter(|device| has_hardware && (device.is_kind("veth") || device.is_kind("tun")))
        .flat_map(|device| ["rx_packets", "tx_packets"].map(|name| device.stats.or_zero(name)))
        .reduce(u64::saturating_add);
    let is_transit = own.map_or(forwarded.latest > 0, |own| forwarded.value() / 2 > own);
    is_transit.then_some((name, forwarded))
}

#[cfg(test)]
fn cases() -> Cases {
    let node = |kernel: &str, gro: bool, forwarded| {
        Scene::counters()
            .kernel(kernel)
            .protocol("IpForwDatagrams", forwarded)
            .device("eth0", None)
            .with(|device| device.offloads = [("rx-gro".into(), gro)].into())
    };
    let tunnel = |scene: Scene| {
        scene.device("gen0", Some("geneve")).with(|device| device.tunnel_port = Some(6081))
    };
    Cases {
        fire: vec![(tunnel(node("6.1.0-59-amd64", true, 900)), None)],
        near_miss: vec![
            tunnel(node("6.12.122+deb12-amd64", true, 900)),
            tunnel(node("6.1.0-59-amd64", false, 900)),
            tunnel(node("6.1.0-59-amd64", true, 0)),
            node("6.1.0-59-amd64", true, 900),
            tunnel(node("6.1.0-59-amd64", true, 900))
                .device("pod0", Some("veth"))
                .link("rx_packets", 900),
        ],
    }
}
