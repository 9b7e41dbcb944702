//! What a bridge filters, floods and refuses, and the hops that are drawn across it.

use dropsleuth_core::report::Cause;
use dropsleuth_lab::{needs_root, traffic};

use crate::networks::{Bridged, send};
use crate::{background, diagnose, loss, run_fix, way};

#[test]
fn frames_that_need_no_forwarding_are_background() {
    needs_root!();
    for pods in [1, 2] {
        let network = Bridged::new(pods);
        let stranger = network.stranger();
        if pods > 1 {
            let behind_same_port =
                format!("bridge fdb add {} dev port1 master static", stranger.mac_text());
            network.node().run(&behind_same_port).unwrap();
        }
        let report = diagnose(&network.all(), || send(&network.pods[0], stranger.at(9000), 25));
        assert_eq!(background(&report, Cause::BRIDGE_DROP), 25);
    }
}

#[test]
fn a_blocked_port_on_the_way_out_is_named_and_its_fix_works() {
    needs_root!();
    let network = Bridged::new(2);
    let [from, to] = &network.pods[..] else { unreachable!() };
    let receiver = traffic::listen_udp(&to.netns, to.at(9000)).unwrap();
    network.node().run("bridge link set dev port2 state 1").unwrap();
    let report = diagnose(&network.all(), || send(from, to.at(9000), 25));
    let finding = loss(&report, Cause::BRIDGE_DROP);
    assert_eq!((finding.packets, traffic::drain(&receiver).unwrap()), (Some(25), 0));
    run_fix(finding);
    send(from, to.at(9000), 25);
    assert_eq!(traffic::drain(&receiver).unwrap(), 25);
}

#[test]
fn flooded_unicast_is_loss_only_if_nobody_takes_it() {
    needs_root!();
    let network = Bridged::new(4);
    let [from, silent, ..] = &network.pods[..] else { unreachable!() };
    let receiver = traffic::listen_udp(&silent.netns, silent.at(9000)).unwrap();
    let without_receiver: Vec<_> =
        network.all().into_iter().filter(|it| it.id() != silent.netns.id()).collect();
    for watched in [network.all(), without_receiver] {
        let report = diagnose(&watched, || send(from, silent.at(9000), 50));
        assert_eq!(traffic::drain(&receiver).unwrap(), 50);
        assert!(!report.has_loss(), "{:#?}", report.findings);
    }

    let gone = network.stranger();
    let report = diagnose(&network.all(), || send(from, gone.at(9000), 50));
    let finding = loss(&report, Cause::BRIDGE_DROP);
    assert_eq!((finding.packets, finding.place.device.as_deref()), (Some(50), Some("br0")));
}

#[test]
fn the_way_names_the_sender_of_the_dropped_packets_and_not_the_busiest_pod() {
    needs_root!();
    let network = Bridged::new(2);
    let ([blocked, busy], node) = (&network.pods[..], &network.gateway) else { unreachable!() };
    node.netns
        .nft("table ip t { chain c { type filter hook input priority 0; udp dport 9001 drop; }; }")
        .unwrap();
    let _receiver = traffic::listen_udp(&node.netns, node.at(9000)).unwrap();
    let report = diagnose(&network.all(), || {
        send(busy, node.at(9000), 500);
        send(blocked, node.at(9001), 3);
    });
    let expected = format!("{}:eth0 > port1 > br0 > firewall", blocked.netns.name());
    assert_eq!(way(loss(&report, Cause::FIREWALL_DROP)), expected);

    let report = diagnose(&network.all(), || {
        [blocked, busy].iter().for_each(|pod| send(pod, node.at(9001), 3))
    });
    assert_eq!(way(loss(&report, Cause::FIREWALL_DROP)), "br0 > firewall");
}

#[test]
fn a_packet_that_is_dropped_on_its_way_out_has_not_come_from_its_destination() {
    needs_root!();
    let network = Bridged::new(1);
    let pod = &network.pods[0];
    pod.netns.nft("table ip t { chain c { type filter hook postrouting priority 0; udp dport 9001 drop; }; }").unwrap();
    let to = network.gateway.at(9001);
    let socket = traffic::udp_sender(&pod.netns, to).unwrap();
    let report = diagnose(&network.all(), || drop(socket.send_to(b"refused", to).unwrap_err()));
    let expected = format!("firewall > eth0 > {}:port1", network.node().name());
    assert_eq!(way(loss(&report, Cause::FIREWALL_DROP)), expected);
}
