//! Frames at a port that is down and has never carried a packet.

use super::prelude::*;

rule! {
    UNUSED_PORT = "unused-port",
    title: "frames at an unused port",
    signatures: &[SIGNATURE],
    outranks: &[Cause::UNHANDLED_PROTOCOL],
}

const DOC: &str = "\
A switch floods broadcasts to all of its ports, also to those that nobody uses. Open vSwitch's \
bridges each have such a port of their own, which is normally left down. It counts every \
flooded frame as dropped.

The sign is a device that is down, with drops, and without one packet received or sent. \
Nothing needs to change, unless the device was meant to be up.";

const SIGNATURE: Signature =
    Signature { hints: &[Link("rx_dropped"), Link("tx_dropped")], ..Signature::NONE };

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (spot, device) in view.devices() {
        let is_zero = |name| device.stats.get(name).is_some_and(|packets| packets.latest == 0);
        let is_down = device.facts.up.map_or(device.is_kind("openvswitch"), |up| !up);
        // What a veth refuses, its peer has sent to it alone.
        if !is_down || !is_zero("rx_packets") || !is_zero("tx_packets") || device.is_kind("veth") {
            continue;
        }
        let Some(loss) = ledger.claim(spot, &SIGNATURE) else { continue };
        let summary = format!(
            "{} is not in use: it has never carried a packet. It counts the {} flooded to it as dropped.",
            view.the_device(spot),
            count(loss.packets, "frame"),
        );
        background::book(ledger, RULE.cause, &loss, "flooded frame", summary);
    }
}

#[cfg(test)]
fn cases() -> Cases {
    let port = |up, packets| {
        let scene = Scene::pasted().device("br-int", Some("openvswitch"));
        let scene = scene.with(|device| device.up = Some(up)).link("rx_dropped", 1500);
        scene.link("rx_packets", packets).link("tx_packets", 0)
    };
    Cases {
        fire: vec![(port(false, 0), Some(1500))],
        near_miss: vec![port(true, 0), port(false, 7)],
    }
}
