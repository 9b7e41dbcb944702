//! Open vSwitch dropped a packet that was too large for the port it was to leave by.

use std::collections::BTreeMap;

use crate::causes::prelude::*;
use crate::model::LogLine;
use crate::view::DeviceView;

const MESSAGE: &str = ": dropped over-mtu packet: ";
/// The trace sees the packet on the port that it came in by.
const SIGNATURE: Signature = Signature {
    sites: &[SENDER, Site::function("do_output"), Site::function("do_execute_actions")],
    ..Signature::NONE
};
/// It ends by freeing the packet, so most builds name its callers, which drop for other reasons too.
const SENDER: Site = Site::function("ovs_vport_send");

/// A port that is too narrow, as the log or the devices tell.
#[derive(Default)]
struct Port<'a> {
    name: &'a str,
    spot: Option<Spot>,
    mtu: u32,
    largest: u32,
    lines: Vec<&'a LogLine>,
}

pub fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let mut logged = logged_ports(view);
    for spot in view.namespace_spots() {
        let is_oversized = |drops: &TracedDrops| {
            let mtus = switch_ports(view, spot).filter_map(|(_, port)| port.facts.mtu);
            let Some(mtu) = mtus.min().filter(|_| drops.packets == drops.events) else {
                return false;
            };
            let fitting = drops.examples.iter().filter(|example| example.length <= mtu).count();
            fitting < drops.examples.len() && (fitting == 0 || !logged.is_empty())
        };
        let is_it = |drops: &TracedDrops| SENDER.matches(drops.site) || is_oversized(drops);
        let Some(mut loss) = ledger.claim_where(spot, &SIGNATURE, 0, is_it) else { continue };
        let is_here = |port: &mut Port| port.spot.is_none_or(|at| at.netns == spot.netns);
        let mut ports: Vec<_> = logged.extract_if(.., is_here).collect();
        loss.proven = !ports.is_empty();
        if ports.is_empty() {
            ports = narrow_ports(view, &loss);
        }
        if let [Port { spot: Some(only), .. }] = ports[..] {
            loss.spot = only;
        }
        ledger.debit(loss.spot, Link("tx_errors"), loss.packets);
        let finding = ledger.book(Cause::MTU_EXCEEDED, &loss);
        if ports.is_empty() {
            // The function also refuses a packet without an Ethernet header for a port that needs one.
            finding.confidence = Confidence::Possible;
        }
        describe(view, loss.spot, &ports, finding);
    }
    // The log is the whole host's, and a trace would have seen drops in the watched namespaces.
    let is_elsewhere = |port: &Port| {
        view.is_live() && view.is_traced() || view.recording.scoped && port.spot.is_none()
    };
    for port in logged.into_iter().filter(|port| !is_elsewhere(port)) {
        let spot = port.spot.unwrap_or(view.nowhere());
        // Not all drivers show the count that Open vSwitch keeps there.
        let errors = Signature { hints: &[Link("tx_errors")], ..Signature::NONE };
        let finding = match port.spot.and_then(|spot| ledger.claim(spot, &errors)) {
            Some(loss) => ledger.book(Cause::MTU_EXCEEDED, &loss),
            None => ledger.remark(Cause::MTU_EXCEEDED, Confidence::Confirmed, spot),
        };
        finding.place.device = Some(port.name.to_owned());
        describe(view, spot, &[port], finding);
    }
}

fn logged_ports<'a>(view: &'a View<'a>) -> Vec<Port<'a>> {
    let mut ports: BTreeMap<&str, Port> = BTreeMap::new();
    for line in view.logged(MESSAGE) {
        let Some((name, length, mtu)) = parse(&line.text) else { continue };
        let port = ports.entry(name).or_default();
        (port.name, port.mtu, port.largest) = (name, mtu, port.largest.max(length));
        port.lines.push(line);
    }
    for port in ports.values_mut() {
        let mut namesakes = view.devices().filter(|(_, device)| {
            device.facts.name == port.name && device.facts.mtu.is_none_or(|mtu| mtu == port.mtu)
        });
        port.spot = namesakes.next().filter(|_| namesakes.next().is_none()).map(|(spot, _)| spot);
    }
    ports.into_values().collect()
}

/// `openvswitch: eth1: dropped over-mtu packet: 1542 > 1500`.
fn parse(text: &str) -> Option<(&str, u32, u32)> {
    let (before, sizes) = text.split_once(MESSAGE)?;
    let (length, mtu) = sizes.split_once('>')?;
    let mtu = mtu.split_whitespace().next()?.parse().ok()?;
    Some((before.split_whitespace().next_back()?, length.trim().parse().ok()?, mtu))
}

fn switch_ports<'a>(
    view: &'a View<'a>,
    spot: Spot,
) -> impl Iterator<Item = (Spot, &'a DeviceView<'a>)> {
    let is_switch = |master| view.device(master).is_some_and(|it| it.is_kind("openvswitch"));
    view.devices_in(spot).filter(move |(_, it)| it.master.is_some_and(is_switch))
}

/// The switch's ports that the dropped packets would not fit. The log is rate-limited, or unread.
fn narrow_ports<'a>(view: &'a View<'a>, loss: &Loss) -> Vec<Port<'a>> {
    let largest = loss.examples().map(|example| example.length).max().unwrap_or(0);
    let narrow = switch_ports(view, loss.spot).filter_map(|(spot, device)| {
        let mtu = device.facts.mtu.filter(|&mtu| mtu < largest)?;
        Some(Port { name: &device.facts.name, spot: Some(spot), mtu, largest, lines: Vec::new() })
    });
    narrow.collect()
}

fn describe(view: &View, spot: Spot, ports: &[Port], finding: &mut Finding) {
    let packets = finding.packets.map_or("packets".to_owned(), |packets| count(packets, "packet"));
    let named = ports.iter().map(|port| format!("{} (MTU {})", port.name, port.mtu));
    finding.place.direction = Some(Direction::Egress);
    finding.path = view.lost_leaving(spot, Some("Open vSwitch"));
    finding.summary = match ports.iter().map(|port| port.largest).max() {
        Some(largest) => format!(
            "Open vSwitch dropped {packets} of up to {} bytes, too large for {}{}, and nobody was told.",
            number(largest.into()),
            if ports.len() > 1 { "at least one of " } else { "" },
            list(named, 3),
        ),
        None => format!(
            "Open vSwitch dropped {packets} as they were to leave by a port, most often for its MTU."
        ),
    };
    for port in ports {
        cite_log(finding, &port.lines);
    }
    let known = ports.iter().filter(|port| ports.len() == 1 || !port.lines.is_empty());
    for Port { name, spot: at, largest, .. } in known.take(3) {
        let change = Change::Device(name.to_string(), DeviceChange::Mtu(*largest));
        finding.remedy(
            format!("Raise the MTU of {name} if its network allows it (mtu_request in Open vSwitch's database makes that last), or lower the sender's."),
            view.fix(at.unwrap_or(spot), change),
        );
    }
    if finding.remedies.is_empty() {
        finding.remedy("Give the switch's ports the same MTU, or lower the sender's.", None);
        finding.next_step("The kernel's log names the port.", command!("dmesg | grep over-mtu"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{DeviceRef, Example};

    const LINE: &str = "openvswitch: tap7: dropped over-mtu packet: 1542 > 1450";

    fn switch(scene: Scene) -> Scene {
        let port = |scene: Scene, name, mtu| {
            scene.device(name, None).with(|port| {
                port.master = Some(DeviceRef { ifindex: Some(1), ..DeviceRef::default() });
                port.mtu = Some(mtu);
            })
        };
        port(port(scene.device("ovs-system", Some("openvswitch")), "tap7", 1450), "eth0", 9000)
    }

    fn dropping(function: &str, length: u32) -> Scene {
        let scene = switch(Scene::traced()).drops("", function, 40);
        scene.tally(|tally| tally.examples.push(Example { length, ..Example::default() }))
    }

    #[test]
    fn packets_that_fit_every_port_were_dropped_for_another_reason() {
        let report = crate::diagnose(&dropping("do_execute_actions", 1450).build());
        assert_eq!(
            report.losses().map(|it| it.cause).collect::<Vec<_>>(),
            [Cause::OTHER_KERNEL_DROP]
        );
    }

    #[test]
    fn the_narrow_port_is_found_from_the_trace_the_log_or_both() {
        let traced = |function| dropping(function, 1542).on("tap7").link("tx_errors", 40);
        let counted = switch(Scene::counters()).on("tap7").link("tx_errors", 40);
        for (scene, packets) in [
            (traced("ovs_vport_send"), Some(40)),
            (traced("do_execute_actions"), Some(40)),
            (traced("do_execute_actions").log(LINE), Some(40)),
            (counted.log(LINE), Some(40)),
            (Scene::pasted().log(LINE).log(LINE), None),
        ] {
            let report = crate::diagnose(&scene.build());
            let [finding] = &report.findings[..] else { panic!("{report:#?}") };
            assert_eq!((finding.cause, finding.packets), (Cause::MTU_EXCEEDED, packets));
            assert_eq!(finding.place.device.as_deref(), Some("tap7"));
            let command = finding.remedies[0].command.as_ref().unwrap();
            assert!(command.ends_with("ip link set dev tap7 mtu 1542"), "{command}");
        }
    }

    #[test]
    fn a_line_about_a_namespace_that_is_not_watched_is_no_finding() {
        for scene in [Scene::counters().scoped(), switch(Scene::traced().scoped())] {
            assert_eq!(crate::diagnose(&scene.log(LINE).build()).findings, []);
        }
    }
}
